# @package _global_
# What the mpe2 tasks have in common. env.kwargs.continuous_actions chooses the kind of action.
env:
  kwargs:
    continuous_actions: false
tuning:
  maddpg dqn:
    hidden: [64, 64]
    activation: silu
    reward_scale: 1.0  # standardised values blur the last small distance to a target
    discrete_penalty: 2.0e-3
    gumbel_temperature: 1.0
    n_step: 3
    tau: 0.1
    actor_lr: 3.0e-3
    critic_lr: 5.0e-3
    update_every: 16
    warmup_steps: 4000
    forget: auto
  maddpg:
    twin_critics: false
    policy_delay: 1
    patient_actors: true
    choice_entropy: null  # beside the penalty, it keeps a speaker from settling on its words
train:
  steps: 250000
  log_every: 5000
  eval_every: 25000
  eval_episodes: 50
