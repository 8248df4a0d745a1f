# @package _global_
# Single-player Atari through ale-py, tuned for a short run of agent=dqn on a CPU.
env:
  name: atari/pong
  id: ALE/Pong-v5
  kwargs:
    repeat_action_probability: 0.0  # no sticky actions, as in the DQN paper
  frame_stack: 4
  num_envs: 4
agent:
  normalize_observations: false
  reward_clip: 1.0
tuning:
  dqn:
    hidden: [512]
    reward_scale: 1.0
    gamma: 0.99
    double_dqn: true
    n_step: 5
    priority: {enabled: true, beta_steps: 400000}
    update_every: 4
    critic_lr: 2.0e-4
    tau: 1.0
    target_every: 250
    batch_size: 32
    buffer_size: 100000
    warmup_steps: 10000
train:
  steps: 400000
  log_every: 5000
  eval_every: 50000
  eval_episodes: 4
