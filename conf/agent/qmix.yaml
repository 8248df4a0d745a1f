# @package _global_
# DQN whose team value is a monotonic function of its agents' values.
defaults:
  - /agent/vdn
  - _self_

agent:
  name: qmix
  mixer: monotonic
  n_step: shortest
