# @package _global_
# DQN whose team value is the sum of its agents' values.
defaults:
  - /agent/dqn
  - _self_

agent:
  name: vdn
  mixer: sum
  double_dqn: true
