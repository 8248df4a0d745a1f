# @package _global_
defaults:
  - /env/mpe/_vectorized
  - _self_

env:
  name: mpe/spread
  id: mpe/simple_spread
  kwargs:
    continuous_actions: true
  entities:
    own: {width: 4}
    landmarks: {rows: n, width: 2, position: [0, 1]}
    others: {rows: n-1, width: 2, position: [0, 1], hears: []}
    silence: {rows: n-1, width: 2, ignore: true}
  num_envs: 128
agent:
  share_parameters: true
  agent_id: false
  encoder: entities
  nearest: 5
tuning:
  maddpg:
    mixer: sum
    actor_norm: none
    critic_norm: none  # a normalised critic blurs the last small distance to a landmark
    reward_scale: auto
    gamma: 0.8
    patient_actors: false
    update_every: 64
    actor_lr: 5.0e-3
    critic_lr: 1.0e-2
  agent/facmac:
    actor_norm: layers
    critic_norm: layers
unless:
  mixer:  # it gives each agent a critic of its own
    - agent.critic=invariant
    - agent.critic=options
    - agent.critic_scope=*
    - agent.critic_network=*
    - agent.infer_policies=*
    - agent.batch_of=agents
  encoder:  # the entities above divide this task's own observation
    - agent.*_network=*
    - env.id=*
    - env.wrappers=*
    - env.kwargs.num_*_neighbors=*
train:
  steps: 6000000
  eval_episodes: 128
