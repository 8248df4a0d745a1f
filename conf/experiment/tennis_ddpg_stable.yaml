# @package _global_
# tennis_ddpg with the updates and noise resets of its source's code.
defaults:
  - /experiment/tennis_ddpg
  - _self_

name: tennis_ddpg_stable
agent:
  updates: 20
  update_clock: episode
  noise: {reset: update, decay: null, duration: 20000, unit: updates}
