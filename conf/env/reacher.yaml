# @package _global_
env:
  name: reacher
  id: reacher
  kwargs:
    arms: 20
  num_envs: 1
  solved_score: 30.0
agent:
  share_parameters: true
  agent_id: false
  gamma: 0.95
tuning:
  maddpg:
    batch_of: agents  # the arms are independent, so each is a sample of its own
    batch_size: 256
    warmup_steps: 300
    buffer_size: 20000
train:
  steps: 105000
  eval_every: 15000
  eval_episodes: 2
