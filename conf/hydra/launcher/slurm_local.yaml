# A rehearsal of `slurm` on this machine. It starts every job at once.
defaults:
  - submitit_local

name: maddpg
timeout_min: 240
