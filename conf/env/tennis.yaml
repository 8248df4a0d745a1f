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
  hidden: [128, 64]
  actor_norm: layer
  team_reward: true
  gamma: 0.98
tuning:
  maddpg:
    reward_scale: 10.0
    n_step: 6
    teammate_actions: played
    tau: 0.03
    actor_lr: 3.0e-4  # a hasty actor settles for one hard shot that cannot be returned
    critic_lr: 3.0e-3
    lr_scale: {end: 0.1, duration: 112000}
    # Counting episodes spends most updates while rallies are short, when there is most to learn.
    update_every_episodes: 1
    update_every: 600
    updates: 24
    priority: {enabled: true}  # serves are rare once rallies are long
    noise: {end: 0.12}
train:
  steps: 112000
  eval_every: 16000
  eval_episodes: 32
