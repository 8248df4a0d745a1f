# @package _global_
# What the mpe2 tasks have in common. env.kwargs.continuous_actions chooses the kind of action.
env:
  kwargs:
    continuous_actions: false
tuning:
  maddpg dqn:
    hidden: [64, 64]
    critic_norm: none
    reward_scale: 1.0  # with auto, the listener ends near its target but not on it
    teammate_actions: played
    n_step: 5
    actor_lr: 3.0e-3
    critic_lr: 5.0e-3
    discrete_penalty: 2.0e-3
    gumbel_temperature: 1.0
    update_every: 16
    warmup_steps: 4000
    buffer_size: 100000
    noise: {end: 0.3}
    epsilon: {start: 0.1, end: 0.05, duration: 100000}
train:
  steps: 250000
  log_every: 5000
  eval_every: 25000
  eval_episodes: 50
