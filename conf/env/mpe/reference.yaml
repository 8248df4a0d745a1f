# @package _global_
defaults:
  - /env/mpe/_base
  - _self_

env:
  name: mpe/reference
  id: mpe/simple_reference
agent:
  share_parameters: true
