# @package _global_
agent:
  name: masac
  algorithm: masac
  epsilon: {start: 0.0, end: 0.0}
