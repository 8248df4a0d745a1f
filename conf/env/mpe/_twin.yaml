# @package _global_
# The paper's six tasks train on batched twins. env.twin=false trains on mpe2 itself.
defaults:
  - /env/mpe/_base
  - _self_

env:
  twin: true
  num_envs: 64
train:
  eval_episodes: 256
