# @package _global_
# MASAC whose agents update their actors one after another.
defaults:
  - /agent/masac
  - _self_

agent:
  name: hasac
  algorithm: hasac
  share_parameters: false
  team_reward: true
