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
    batch_size: 128  # the other keys were tuned for it, and not for self-play's 256
    discrete_penalty: 0.05  # keeps Alice exploring, so that she finds a use for the key
