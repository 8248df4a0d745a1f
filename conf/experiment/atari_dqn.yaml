# @package _global_
# DQN as in Mnih et al., Nature 2015, whose frames are counted here as steps.
defaults:
  - /agent/_plain
  - override /env: atari/pong
  - override /agent: dqn
  - _self_

name: atari_dqn
env:
  num_envs: 1
agent:
  encoder: nature
  hidden: [512]
  reward_clip: 1.0
  gamma: 0.99
  optimizer: rmsprop
  rmsprop_decay: 0.95
  rmsprop_epsilon: 9.765625e-6  # its 0.01, over 32 squared: it sums a batch's gradients, and we average
  critic_lr: 2.5e-4
  tau: 1.0
  target_every: 2500  # 10,000 steps, at one update in four
  update_every: 4
  batch_size: 32
  buffer_size: 1000000
  warmup_steps: 50000
  random_warmup: true
  epsilon: {start: 1.0, end: 0.1, duration: 1000000}
train:
  steps: 10000000
  log_every: 10000
  eval_every: 250000
