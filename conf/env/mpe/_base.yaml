# @package _global_
# What the mpe2 tasks have in common. env.kwargs.continuous_actions chooses the kind of action.
env:
  kwargs:
    continuous_actions: false
agent:
  gamma: 0.95
  batch_size: 256
  update_every: 32
  warmup_steps: 4000
  buffer_size: 500000
  epsilon: {start: 0.1, end: 0.02, duration: 100000}
train:
  steps: 500000
  log_every: 10000
  eval_every: 50000
  eval_episodes: 50
