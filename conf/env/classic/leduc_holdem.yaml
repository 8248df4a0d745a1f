# @package _global_
defaults:
  - /env/classic/_self_play
  - _self_

env:
  name: classic/leduc_holdem
  id: classic/leduc_holdem
  teams:
    first: [player_0]
    second: [player_1]
