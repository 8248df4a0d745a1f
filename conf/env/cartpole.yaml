# @package _global_
env:
  name: cartpole
  id: CartPole-v1
  solved_score: 475.0
agent:
  gamma: 0.99
  n_step: 5
  critic_lr: 1.0e-3
  lr_scale: {end: 0.1, duration: 60000}
train:
  steps: 60000
  eval_every: 4000
