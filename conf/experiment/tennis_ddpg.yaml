# @package _global_
# A public DDPG solution of Unity's Tennis, reported solved in under 2,000 episodes.
# Where its report and its code differ, this follows the report. Three keys, marked below, are ours.
defaults:
  - /agent/_plain
  - override /env: tennis
  - override /agent: ddpg
  - _self_

name: tennis_ddpg
env:
  kwargs: {ball_velocity: false}
  num_envs: 1
  score: mean
agent:
  share_parameters: true
  batch_of: agents
  hidden: [400, 300]
  actor_norm: batch
  action_layer: 1
  actor_lr: 1.0e-3
  critic_lr: 1.0e-3
  critic_first: true
  gamma: 0.99
  tau: 1.0e-3
  grad_clip: 1.0
  grad_clip_of: critics
  buffer_size: 1000000
  batch_size: 128
  warmup_steps: 128
  update_every: 20
  updates: 10
  noise: {kind: ou, theta: 0.05, sigma: 0.15, start: 1.0, end: 0.0, decay: 0.99, unit: episodes}
  normalize_observations: true  # ours: raw ones reach 30
  logit_penalty: 1.0e-3  # ours: without it the actor saturates at once
  n_step: 5  # ours: so slow a target does not bring a hit's reward back in time
train:
  steps: 2000000
  episodes: 2500
  stop_when_solved: true
  eval_every: 20000
