# @package _global_
defaults:
  - /env/mpe/_base
  - _self_

env:
  name: mpe/world_comm
  id: mpe/simple_world_comm
  num_envs: 32
  teams:
    predators: [leadadversary_*, adversary_*]
    prey: [agent_*]
agent:
  share_parameters: true
tuning:
  maddpg:
    batch_size: 128  # the other keys were tuned for it, and not for self-play's 256
