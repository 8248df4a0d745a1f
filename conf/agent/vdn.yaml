# @package _global_
# DQN whose team value is the sum of its agents' values.
defaults:
  - /agent/dqn
  - _self_

agent:
  name: vdn
  mixer: sum
  double_dqn: true
  n_step: 1  # longer returns would blame a choice for the exploration that followed it
