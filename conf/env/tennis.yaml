# @package _global_
env:
  name: tennis
  id: tennis
  kwargs:
    ball_velocity: true
  score: max
  solved_score: 0.5
agent:
  team_reward: true  # they keep the ball in play together
  share_parameters: true
  agent_id: false  # each player sees itself on the left
train:
  steps: 60000
  eval_episodes: 16
