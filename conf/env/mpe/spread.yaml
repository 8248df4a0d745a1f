# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/spread
  id: mpe/simple_spread
  kwargs:
    continuous_actions: true
agent:
  share_parameters: true
  agent_id: false
  hidden: [128, 128]
  reward_scale: auto
  teammate_actions: current
  gamma: 0.85
  n_step: 6
  critic_lr: 3.0e-3
  lr_scale: {end: 0.03, decay: 0.9999997}
  noise: {end: 0.15, duration: 10000000}
train:
  steps: 12000000
