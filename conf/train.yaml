# Later entries win, and the command line wins over all. `schema` holds the defaults, from
# maddpg/settings/config.py.
defaults:
  - schema
  - env: ${default_env}  # tennis, or custom once anything names its own env.id
  - agent: maddpg
  - logger: local
  - experiment: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

resume: null
seeds: null  # a list: train each, and score by their mean

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${hydra.runtime.cwd}/runs/multirun-${now:%Y%m%d-%H%M%S-%f}
    subdir: .  # jobs name their own folders
