# @package _global_
env:
  name: pendulum
  id: Pendulum-v1
  solved_score: -200.0
train:
  steps: 40000
  eval_every: 4000
  eval_episodes: 20
