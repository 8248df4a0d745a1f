# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/crypto
  id: mpe/simple_crypto
  teams:
    friends: [alice_*, bob_*]
    eve: [eve_*]
tuning:
  maddpg:
    discrete_penalty: 0.05  # with less, Alice settles on sending the message in the clear
