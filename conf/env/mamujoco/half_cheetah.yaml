# @package _global_
env:
  name: mamujoco/half_cheetah
  id: mamujoco/HalfCheetah
  kwargs:
    agent_conf: 2x3
train:
  steps: 200000
  log_every: 4000
  eval_every: 20000
  eval_episodes: 5
