# @package _global_
# DQN whose team value is the sum of its agents' values.
defaults:
  - /agent/dqn
  - _self_

agent:
  name: vdn
  mixer: sum
  double_dqn: true
  n_step: 3  # a sum cannot value what agents achieve only together, so real rewards must show it
