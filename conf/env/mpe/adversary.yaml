# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/adversary
  id: mpe/simple_adversary
  entities:
    goal: {width: 2, agents: agent_*}
    landmarks: {rows: n, width: 2, position: [0, 1]}
    adversary: {rows: 1, width: 2, position: [0, 1], agents: agent_*}
    teammates: {rows: n-1, width: 2, position: [0, 1], agents: agent_*}
    agents: {rows: n, width: 2, position: [0, 1], agents: adversary_*}
  teams:
    agents: [agent_*]
    adversary: [adversary_*]
tuning:
  maddpg:
    batch_size: 128  # the other keys were tuned for it, and not for self-play's 256
