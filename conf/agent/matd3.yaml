# @package _global_
# MADDPG with TD3's twin critics, target smoothing and delayed actors.
agent:
  name: matd3
  twin_critics: true
  target_actor: true
  target_noise: 0.1
  policy_delay: 2
