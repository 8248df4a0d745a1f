# @package _global_
defaults:
  - /env/classic/_self_play
  - _self_

env:
  name: classic/connect_four
  id: classic/connect_four
  teams:
    first: [player_0]
    second: [player_1]
