# @package _global_
env:
  name: cartpole
  id: CartPole-v1
  solved_score: 475.0
train:
  steps: 60000
  eval_every: 4000
