# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/push
  id: mpe/simple_push
  entities:
    velocity: {width: 2}
    goal: {width: 5, agents: agent_*}
    landmarks: {rows: 2, width: 2, position: [0, 1]}
    colours: {width: 6, ignore: true, agents: agent_*}
    rival: {rows: 1, width: 2, position: [0, 1]}
  teams:
    agent: [agent_*]
    adversary: [adversary_*]
tuning:
  maddpg:
    batch_size: 128  # the other keys were tuned for it, and not for self-play's 256
