# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/speaker_listener
  id: mpe/simple_speaker_listener
tuning:
  maddpg:
    discrete_variety: 0.015  # or two targets may come to share a word for good
