# @package _global_
defaults:
  - /env/mpe/_twin
  - _self_

env:
  name: mpe/crypto
  id: mpe/simple_crypto
  teams:
    friends: [alice_*, bob_*]
    eve: [eve_*]
