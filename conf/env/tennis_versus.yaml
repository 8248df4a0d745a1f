# @package _global_
# Zero-sum tennis. The left player learns against past snapshots of itself, and the saved policy
# plays on both sides.
env:
  name: tennis_versus
  id: tennis_versus
  num_envs: 32
  teams:
    left: [player_0]
    right: [player_1]
teams:
  right:
    pool: left
    pool_random: 0.75  # wild shots that no snapshot would play
tuning:
  maddpg:
    hidden: [128, 64]
    gamma: 0.99
    reward_scale: 1.0
    teammate_actions: played
    n_step: 20  # a shot is paid only when it lands
    logit_penalty: 3.0e-3
    actor_lr: 1.5e-3
    critic_lr: 3.0e-3
    update_every: 16
    warmup_steps: 4000
    buffer_size: 300000
    # It stays high, so that shots need a safety margin.
    noise: {kind: gaussian, end: 0.12, duration: 400000, unit: steps}
    # These steady it against its own snapshots.
    target_actor: true
    twin_critics: false
    policy_delay: 1
    tau: 0.05
    actor_norm: layer
    critic_norm: layer
    adam_decay: 0.999
train:
  steps: 640000
  log_every: 4000
  eval_every: 64000
  eval_episodes: 100
