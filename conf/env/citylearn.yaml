# @package _global_
# Five homes' batteries, on a year of measured data. The score is minus their bill for a week.
env:
  name: citylearn
  id: citylearn
  score: sum
  scenarios:
    train: [
      {week: 0}, {week: 1}, {week: 4}, {week: 5}, {week: 8}, {week: 9}, {week: 12},
      {week: 13}, {week: 16}, {week: 17}, {week: 20}, {week: 21}, {week: 24}, {week: 25},
      {week: 28}, {week: 29}, {week: 32}, {week: 33}, {week: 36}, {week: 37}, {week: 40},
      {week: 41}, {week: 44}, {week: 45}, {week: 48}, {week: 49},
    ]
    validation: [
      {week: 2}, {week: 6}, {week: 10}, {week: 14}, {week: 18}, {week: 22}, {week: 26},
      {week: 30}, {week: 34}, {week: 38}, {week: 42}, {week: 46}, {week: 50},
    ]
    test: [
      {week: 3}, {week: 7}, {week: 11}, {week: 15}, {week: 19}, {week: 23}, {week: 27},
      {week: 31}, {week: 35}, {week: 39}, {week: 43}, {week: 47}, {week: 51},
    ]
train:
  steps: 15000
  baseline: maddpg.envs.tasks.citylearn:rule
