# @package _global_
# On-policy: a step costs far less than MADDPG's does, and many more are needed.
agent:
  name: mappo
  algorithm: mappo
train:
  steps: 2000000
