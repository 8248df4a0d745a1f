# @package _global_
defaults:
  - /env/mpe/_twin
  - _self_

env:
  name: mpe/spread
  id: mpe/simple_spread
  kwargs:
    continuous_actions: true
agent:
  share_parameters: true
  agent_id: false
