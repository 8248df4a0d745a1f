"""Play saved teams against each other, or as partners, on the same episodes.

Opposed teams get a payoff matrix and ratings on the Elo scale. A cooperative task gets the gap
between playing with one's own partners and with those of another run.

Examples
  maddpg crossplay "runs=[runs/a,runs/b,runs/c,random]" out=crossplay
  maddpg crossplay runs=runs/versus episodes=200
  maddpg crossplay "runs=[runs/versus/policies,random]"

Keys
  runs=          run folders, policy folders or random. One run alone stands for its
                 snapshots, and so does RUN/policies in a list.
  episodes=100   seed=0   Every pairing plays the same episodes.
  out=DIR        the folder for crossplay.png, crossplay.csv and crossplay.json
  sample=        true plays stochastically, and false greedily. Unset: as saved
  max_steps=     cut off longer episodes (10000, or env.max_steps if that is more)
  env.*          change the environment. If it is your own code, confirm it with env.id=
                 Runs that trained on a vectorized task play on it, unless env.vectorized=false.
  agent.actor_network=   the module of your own that a policy was trained with
"""

from collections.abc import Sequence


def main(arguments: Sequence[str]) -> None:
    from maddpg.commands.overrides import settings
    from maddpg.evaluation.crossplay_config import CrossplayConfig

    config = settings(CrossplayConfig, arguments)

    from maddpg.evaluation.crossplay import crossplay

    crossplay(config)
