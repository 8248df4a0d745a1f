# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/adversary
  id: mpe/simple_adversary
  teams:
    agents: [agent_*]
    adversary: [adversary_*]
