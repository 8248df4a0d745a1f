# @package _global_
# MADDPG, whose twin critics and delayed actors are TD3's, with its target actors and smoothing.
agent:
  name: matd3
  twin_critics: true
  policy_delay: 2
  target_actor: true
  target_noise: 0.1
