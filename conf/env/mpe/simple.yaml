# @package _global_
defaults:
  - /env/mpe/_base
  - _self_

env:
  name: mpe/simple
  id: mpe/simple
