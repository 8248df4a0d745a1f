# @package _global_
agent:
  name: masvg
  algorithm: masvg
