# @package _global_
# MATD3 whose agents update their actors one after another.
defaults:
  - /agent/matd3
  - _self_

agent:
  name: hatd3
  algorithm: haddpg
  share_parameters: false
  team_reward: true
