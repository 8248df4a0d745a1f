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
  tau: 0.05
  actor_lr: 2.0e-3
  critic_lr: 4.0e-3
  lr_scale: {start: 1.0, end: 0.1, duration: 100000}
  logit_penalty: 0.01
  # Counting in episodes spends updates while rallies are short, when there is most to learn.
  update_every_episodes: 1
  update_every: 320
  updates: 16
  noise: {start: 0.3, end: 0.1, duration: 8000}
train:
  steps: 100000
  eval_every: 25000
  eval_episodes: 30
