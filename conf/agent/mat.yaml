# @package _global_
# MAPPO with one transformer that decides for the whole team. It is not decentralised.
defaults:
  - /agent/mappo
  - _self_

agent:
  name: mat
  algorithm: mat
  share_parameters: true
  hidden: [64]
