# @package _global_
# The paper's six tasks train on vectorized versions, whose steps cost far less than updates do.
# env.vectorized=false trains on mpe2 itself.
defaults:
  - /env/mpe/_base
  - _self_

env:
  vectorized: true
  num_envs: 256
tuning:
  maddpg dqn:
    update_every: 128
train:
  steps: 1600000
  log_every: 16000
  eval_every: 64000
  eval_episodes: 256
