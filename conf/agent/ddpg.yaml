# @package _global_
# Each critic sees only its own agent.
agent:
  name: ddpg
  critic_scope: own
  mixer: none
