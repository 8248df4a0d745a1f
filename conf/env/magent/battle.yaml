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
tuning:
  dqn:
    update_every: 16
train:
  eval_opponent: random
  log_every: 100
  eval_episodes: 2
  eval_share: 0.1
