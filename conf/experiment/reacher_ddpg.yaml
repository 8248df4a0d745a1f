# @package _global_
# A public DDPG solution of Unity's Reacher with twenty arms, reported solved in 114 episodes.
defaults:
  - /agent/_plain
  - override /env: reacher
  - override /agent: ddpg
  - _self_

name: reacher_ddpg
agent:
  share_parameters: true
  batch_of: agents
  hidden: [128, 128]
  action_layer: 1
  actor_lr: 1.0e-3
  critic_lr: 1.0e-3
  weight_decay: 0.0
  gamma: 0.99
  tau: 1.0e-3
  buffer_size: 5000  # joint steps of twenty arms: 1e5 transitions
  batch_size: 128
  warmup_steps: 7
  update_every: 1
  critic_first: true
  noise: {kind: ou, start: 1.0, end: 1.0}
  normalize_observations: true  # ours: on raw ones, the actor of some seeds saturates for good
train:
  steps: 150000
  stop_when_solved: true
  eval_every: 25000
  eval_episodes: 2
