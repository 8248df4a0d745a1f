# @package _global_
defaults:
  - /env/mpe/_base
  - _self_

env:
  name: mpe/collect_treasure
  id: mpe/collect_treasure
agent:
  share_parameters: true
