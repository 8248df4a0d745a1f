# @package _global_
# The base of the reference recipes: no env preset's tuning, and none of our own additions.
untuned: true
agent:
  normalize_observations: false
  reward_scale: 1.0
  critic: mlp
  critic_norm: none
  actor_norm: none
  atoms: null
  twin_critics: false
  policy_delay: 1
  choice_entropy: null
  tau: 0.05
  target_actor: true
  lr_scale: {end: 1.0}
  patient_actors: false
  adam_decay: 0.999
  huber: true
  forget: 0.0
  rare_share: 0.0
  overlap: false
  update_every: 4
  teammate_actions: played
  n_step: 1
  logit_penalty: 0.0
  discrete_penalty: 0.0
  gumbel_temperature: 1.0
  grad_clip: null
  share_parameters: false
  agent_id: false
  random_warmup: false
  noise: {kind: gaussian, unit: steps}
  epsilon: {start: 0.0, end: 0.0}
