# @package _global_
# A public MADDPG solution of Unity's Tennis, reported solved in 926 episodes.
# Where its report and its code differ, this follows the code. Two keys, marked below, are ours.
defaults:
  - /agent/_plain
  - override /env: tennis
  - override /agent: maddpg
  - _self_

name: tennis_maddpg
env:
  kwargs: {ball_velocity: false}
  num_envs: 1
agent:
  hidden: [128, 64]
  critic_hidden: [256, 64]
  actor_lr: 1.0e-3
  critic_lr: 1.0e-3
  weight_init: fan_out
  same_start: true
  gamma: 0.95
  time_limits: terminal
  teammate_actions: current
  critic_first: true
  tau: 0.01
  buffer_size: 1000000
  batch_size: 512
  warmup_steps: 512
  update_every: 2
  noise: {kind: ou, start: 2.0, end: 0.0, decay: 0.998, unit: episodes, stored: unclipped}
  logit_penalty: 1.0e-3  # ours: on raw observations the actors saturate
  n_step: 5  # ours: a hit is paid several steps after it
train:
  steps: 20000000
  episodes: 20000
  stop_when_solved: true
  eval_every: 20000
