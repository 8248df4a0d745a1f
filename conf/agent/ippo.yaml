# @package _global_
# MAPPO in which each critic sees only its own agent.
defaults:
  - /agent/mappo
  - _self_

agent:
  name: ippo
  critic_scope: own
