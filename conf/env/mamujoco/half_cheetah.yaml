# @package _global_
env:
  name: mamujoco/half_cheetah
  id: mamujoco/HalfCheetah
  kwargs:
    agent_conf: 2x3
agent:
  hidden: [128, 128]
  critic_norm: layer
  gamma: 0.99
  update_every: 8
  warmup_steps: 8000
  noise: {duration: 100000}
train:
  steps: 200000
  log_every: 4000
  eval_every: 20000
  eval_episodes: 5
