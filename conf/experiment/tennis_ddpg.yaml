# @package _global_
# A public DDPG solution of Unity's Tennis, reported solved in under 2,000 episodes.
defaults:
  - /agent/_plain
  - override /env: tennis
  - override /agent: ddpg
  - _self_

name: tennis_ddpg
env:
  kwargs: {ball_velocity: false}
  num_envs: 1
agent:
  name: ddpg
  critic_scope: own
  share_parameters: true  # the source does not say; both players see the court alike
  batch_of: agents
  hidden: [400, 300]
  # Its options: actor_norm=batch, critic_norm=batch, and dropout.
  actor_lr: 1.0e-3
  critic_lr: 1.0e-3
  gamma: 0.99
  tau: 1.0e-3
  grad_clip: 1.0
  buffer_size: 1000000
  batch_size: 128
  warmup_steps: 128
  update_every: 20
  updates: 10
  noise: {kind: ou, theta: 0.05, sigma: 0.15, start: 1.0, end: 0.0, decay: 0.99, unit: episodes}
train:
  steps: 2000000
  episodes: 2000
  stop_when_solved: true
  eval_every: 20000
