# @package _global_
# Eight junctions of Cologne in a morning hour. The score is minus the seconds lost before them.
env:
  name: sumo/cologne8
  id: sumo/cologne8
  score: sum
