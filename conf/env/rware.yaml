# @package _global_
# Random play almost never delivers a shelf. Use agent=mappo.
env:
  name: rware
  id: rware-tiny-2ag-v2
  score: sum  # shelves delivered
train:
  steps: 500000
  eval_every: 50000
