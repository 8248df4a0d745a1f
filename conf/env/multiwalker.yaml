# @package _global_
env:
  name: multiwalker
  id: sisl/multiwalker
train:
  steps: 500000
  eval_every: 25000
