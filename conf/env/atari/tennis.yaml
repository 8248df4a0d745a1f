# @package _global_
# Two-player Atari tennis from pixels. It needs far more steps than these to play well.
env:
  name: atari/tennis
  id: atari/tennis
  kwargs:
    obs_type: grayscale_image
  wrappers:
    - MaxObservationParallelV1: {memory: 2}
    - FrameSkipParallelV1: {num_frames: 4}
    - resize_v1: {x_size: 84, y_size: 84}
  frame_stack: 4
  max_steps: 2000  # a player can refuse to serve
  num_envs: 2
  teams:
    first: [first_0]
    second: [second_0]
tuning:
  maddpg dqn:
    hidden: [256]
    actor_lr: 1.0e-4
    critic_lr: 3.0e-4
    tau: 0.05
    update_every: 8
    batch_size: 32
    buffer_size: 50000
train:
  eval_every: 25000
  eval_episodes: 2
