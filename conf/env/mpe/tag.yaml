# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/tag
  id: mpe/simple_tag
  entities:
    own: {width: 4}
    obstacles: {rows: 2, width: 2, position: [0, 1]}
    predators: {rows: n, width: 2, position: [0, 1]}
    prey: {width: 4, agents: adversary_*}  # one prey's offset and velocity
  teams:
    predators: [adversary_*]
    prey: [agent_*]
tuning:
  maddpg:
    batch_size: 128  # the other keys were tuned for it, and not for self-play's 256
