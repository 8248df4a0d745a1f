# @package _global_
# Any environment: pass env.id=...
env:
  name: custom
