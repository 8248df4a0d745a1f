# @package _global_
# MADDPG whose team value is mixed from a critic for each agent.
agent:
  name: facmac
  mixer: monotonic
  # Defaults, which stand here because a task's tuning for MADDPG may drop them.
  actor_norm: layers
  critic_norm: layers
