# @package _global_
defaults:
  - /env/mpe/_base
  - _self_

env:
  name: mpe/formation
  id: mpe/simple_formation
agent:
  share_parameters: true
