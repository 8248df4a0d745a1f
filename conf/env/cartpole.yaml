# @package _global_
env:
  name: cartpole
  id: CartPole-v1
  solved_score: 475.0
tuning:
  maddpg dqn:
    lr_scale: {end: 0.1, duration: 60000}
train:
  steps: 60000
  eval_every: 4000
