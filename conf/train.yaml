# Hydra picks the files, in this order. maddpg/settings/resolve.py lays them over each other.
defaults:
  - schema
  - env: null  # tennis, or custom once anything names its own env.id
  - agent: null  # maddpg, unless a rule of maddpg/core/automatic.py picks another
  - logger: local
  - experiment: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${hydra.runtime.cwd}/runs/multirun-${now:%Y%m%d-%H%M%S-%f}
    subdir: .  # jobs name their own folders
