# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/push
  id: mpe/simple_push
  teams:
    agent: [agent_*]
    adversary: [adversary_*]
