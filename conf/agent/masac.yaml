# @package _global_
agent:
  name: masac
  algorithm: masac
  twin_critics: true
  choice_entropy: 0.5
  epsilon: {start: 0.0, end: 0.0}
