# @package _global_
env:
  name: tennis
  id: tennis
  kwargs:
    ball_velocity: true
  score: max
  solved_score: 0.5
agent:
  share_parameters: true
  agent_id: false  # each player sees itself on the left
  team_reward: true
  reward_scale: 10.0
  n_step: 5
  logit_penalty: 0.01
train:
  steps: 50000
  eval_every: 10000
