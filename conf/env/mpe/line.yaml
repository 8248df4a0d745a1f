# @package _global_
defaults:
  - /env/mpe/_base
  - _self_

env:
  name: mpe/line
  id: mpe/simple_line
agent:
  share_parameters: true
