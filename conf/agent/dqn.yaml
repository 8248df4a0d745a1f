# @package _global_
# Independent Q-learning, for Discrete actions.
agent:
  name: dqn
  algorithm: dqn
  epsilon: {start: 1.0, end: 0.02, duration: 10000}
