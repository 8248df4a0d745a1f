# @package _global_
logger:
  name: local
