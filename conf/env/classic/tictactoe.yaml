# @package _global_
defaults:
  - /env/classic/_self_play
  - _self_

env:
  name: classic/tictactoe
  id: classic/tictactoe
  teams:
    first: [player_1]
    second: [player_2]
