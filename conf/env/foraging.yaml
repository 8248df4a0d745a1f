# @package _global_
env:
  name: foraging
  id: Foraging-8x8-2p-2f-v3
  score: sum  # as published; collecting all the food earns 1
train:
  steps: 300000
  eval_every: 25000
  eval_episodes: 50
