# wandb sweep conf/sweep/spread.yaml, then the `wandb agent` line that it prints.
# Write 1.0e-4 and not 1e-4, which W&B takes for text.
name: spread
project: maddpg
program: scripts/train.py
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - env=mpe/spread
  - train.steps=1000000
  - train.eval_every=125000
  - seeds=[0,1,2]
  - logger=wandb
  - logger.video=false
  - ${args_no_hyphens}
method: bayes
run_cap: 60
metric:
  name: sweep_score
  goal: maximize
parameters:
  agent:
    values: [maddpg, matd3]
  agent.actor_lr:
    distribution: log_uniform_values
    min: 1.0e-4
    max: 1.0e-2
  agent.critic_lr:
    distribution: log_uniform_values
    min: 3.0e-4
    max: 1.0e-2
  agent.tau:
    distribution: log_uniform_values
    min: 3.0e-3
    max: 1.0e-1
  agent.gamma:
    values: [0.85, 0.9, 0.95]
  agent.n_step:
    values: [3, 6, 10]
  agent.hidden:
    values: [[64, 64], [128, 128]]
  agent.grad_clip:
    values: [null, 1.0, 10.0]
