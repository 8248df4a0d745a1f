# @package _global_
# The base of the reference recipes: no env preset's tuning, and none of our own additions.
untuned: true
agent:
  normalize_observations: false
  reward_scale: 1.0
  critic_norm: none
  teammate_actions: played
  n_step: 1
  logit_penalty: 0.0
  discrete_penalty: 0.0
  gumbel_temperature: 1.0
  grad_clip: null
  agent_id: false
  random_warmup: false
  epsilon: {start: 0.0, end: 0.0}
