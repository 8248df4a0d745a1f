# @package _global_
# MADDPG whose team value is mixed from a critic for each agent.
agent:
  name: facmac
  mixer: monotonic
