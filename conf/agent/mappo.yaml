# @package _global_
# On-policy: a step costs far less than MADDPG's does, and many more are needed.
agent:
  name: mappo
  algorithm: mappo
  mixer: none
  # In place of an env preset's rates, which are for updates from a replay.
  actor_lr: 1.0e-3
  critic_lr: 1.0e-3
  lr_scale: {start: 1.0, end: 1.0, decay: null, unit: steps}
train:
  steps: 2000000
  log_every: 10000
  eval_every: 50000
