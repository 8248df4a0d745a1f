# @package _global_
# Each seat is a team that learns against the other. The first is scored against random play.
env:
  num_envs: 128
agent:
  critic_scope: team  # the player who waits sees nothing and does nothing
tuning:
  dqn:
    n_step: 1  # and on through the opponent's turn; further moves would count exploration's blunders
    update_every: 32
    epsilon: {start: 0.3, end: 0.3}  # or it meets only the positions of good play
train:
  steps: 300000
  log_every: 5000
  eval_every: 50000
  eval_episodes: 200
  eval_opponent: random
