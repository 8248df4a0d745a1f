# @package _global_
agent:
  name: maddpg
