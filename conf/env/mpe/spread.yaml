# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/spread
  id: mpe/simple_spread
  kwargs:
    continuous_actions: true
  entities:
    own: {width: 4}
    landmarks: {rows: n, width: 2, position: [0, 1]}
    others: {rows: n-1, width: 2, position: [0, 1], hears: []}
    silence: {rows: n-1, width: 2, ignore: true}
  num_envs: 64
agent:
  share_parameters: true
  agent_id: false
  encoder: entities
  nearest: 5
  mixer: sum
  reward_scale: auto
  teammate_actions: current
  gamma: 0.85
  n_step: 6
  tau: 0.1
  batch_size: 64
  update_every: 64
  lr_scale: {end: 0.03, unit: run}
  noise: {end: 0.15, unit: run}
train:
  steps: 6000000
  eval_episodes: 128
