# @package _global_
# One scalar critic values the end of an unrolling: with categorical twins it gained less.
agent:
  name: masvg
  algorithm: masvg
  atoms: null
  twin_critics: false
  policy_delay: 1
  tau: 0.05
