# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/tag
  id: mpe/simple_tag
  teams:
    predators: [adversary_*]
    prey: [agent_*]
