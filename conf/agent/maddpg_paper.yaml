# @package _global_
# Lowe et al., 2017, with the clipping, logit penalty and run length of the authors' code.
defaults:
  - /agent/_plain
  - _self_

agent:
  name: maddpg_paper
  hidden: [64, 64]
  actor_lr: 0.01
  critic_lr: 0.01
  tau: 0.01
  gamma: 0.95
  buffer_size: 1000000
  batch_size: 1024
  update_every: 100
  warmup_steps: 25600
  grad_clip: 0.5
  logit_penalty: 1.0e-3
  discrete_penalty: 1.0e-3
  straight_through: false
  noise: {start: 0.1, end: 0.1}  # for Box actions, which the paper leaves open
train:
  steps: 1500000
  log_every: 10000
  eval_every: 100000
  eval_episodes: 100
