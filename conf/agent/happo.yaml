# @package _global_
# MAPPO whose agents have their own actors, and update them one after another.
defaults:
  - /agent/mappo
  - _self_

agent:
  name: happo
  algorithm: happo
  share_parameters: false
  team_reward: true
  critic: heads
