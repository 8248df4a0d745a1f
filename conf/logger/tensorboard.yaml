# @package _global_
logger:
  name: tensorboard
