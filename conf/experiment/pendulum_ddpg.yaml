# @package _global_
# Deep single-agent DDPG with no target actor. Its source names no task or result.
defaults:
  - /agent/_plain
  - override /env: pendulum
  - override /agent: ddpg
  - _self_

name: pendulum_ddpg
env:
  num_envs: 1
agent:
  hidden: [64, 64, 64, 64, 64, 64, 64]
  target_actor: false
  tau: 0.1
  actor_lr: 1.0e-3
  critic_lr: 1.0e-3
  gamma: 0.95
  grad_clip: 1.0
  grad_clip_by: value
  # Not stated by the source: the floor and unit of the noise, and all that follows it.
  noise: {start: 0.1, end: 0.01, decay: 0.95, unit: episodes}
  buffer_size: 100000
  batch_size: 128
  warmup_steps: 128
  update_every: 1
train:
  steps: 20000
  eval_every: 2000
  eval_episodes: 20
