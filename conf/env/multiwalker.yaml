# @package _global_
env:
  name: multiwalker
  id: sisl/multiwalker
agent:
  share_parameters: true
  hidden: [128, 128]
  critic_norm: layer
  gamma: 0.99
  n_step: 5
  reward_scale: 0.1
  actor_lr: 3.0e-4
  critic_lr: 1.0e-3
  logit_penalty: 0.01
  update_every: 8
  warmup_steps: 3000
  noise: {start: 0.4, end: 0.2, duration: 100000}
train:
  steps: 150000
  eval_every: 15000
