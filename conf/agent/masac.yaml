# @package _global_
agent:
  name: masac
  algorithm: masac
  twin_critics: true
  target_actor: false
  epsilon: {start: 0.0, end: 0.0}
