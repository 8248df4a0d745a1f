# One Slurm job for each run. Add hydra.launcher.partition= and whatever else your cluster asks for.
defaults:
  - submitit_slurm

name: maddpg
cpus_per_task: 1
mem_gb: 4
timeout_min: 240
signal_delay_s: 120  # the time left for a checkpoint
max_num_timeout: 20  # how often a job that runs out of time is requeued
