# @package _global_
# Two armies of 81. env.kwargs.map_size=20 gives 12 a side.
env:
  name: magent/battle
  id: magent/battle
  kwargs:
    max_cycles: 200
  teams:
    red: [red_*]
    blue: [blue_*]
train:
  eval_opponent: random
