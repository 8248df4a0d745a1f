# @package _global_
# mpe/adversary with the physics of the MADDPG paper, in which an agent can stop on its goal.
defaults:
  - /env/mpe/adversary
  - _self_

env:
  name: deception
  id: deception
  vectorized: false  # it is batched as it is, and has no mpe2 original
agent:
  share_parameters: true
  agent_id: false
tuning:
  maddpg:
    gamma: 0.8  # with more foresight, feints pay better than staying on the goal
    tau: 0.2
    actor_lr: 5.0e-3
    critic_lr: 1.0e-2
train:
  steps: 512000
  eval_sample: false  # sampled moves jitter off the goal
