# Later entries win, and the command line wins over all. `schema` holds the defaults, from
# maddpg/config/schema.py.
defaults:
  - schema
  - env: tennis
  - agent: maddpg
  - logger: local
  - experiment: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

resume: null

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/multirun-${now:%Y%m%d-%H%M%S}
