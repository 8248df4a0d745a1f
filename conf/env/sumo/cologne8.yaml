# @package _global_
# Eight junctions of Cologne in a morning hour. The score is minus the seconds lost before them.
env:
  name: sumo/cologne8
  id: sumo/cologne8
  score: sum
tuning:
  maddpg dqn:
    update_every: 8  # about as much time for the updates as for the simulator
  mappo:
    rollout_steps: 1000
train:
  log_every: 100
  eval_episodes: 2
  eval_share: 0.1
