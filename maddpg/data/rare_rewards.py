"""Importance sampling of the steps around a reward, where few steps have one.

Drawn uniformly, most batches would hold no reward, and the rest would jolt the optimiser. The
weights leave the expected loss as it was, so a lucky prize counts for no more than it should.
"""

import numpy as np

from maddpg.data.replay import Replay

LEAD_UP = 3  # the steps before a paid one that are drawn as often as it is
RARE = 1 / 8  # of the replay. With more such steps, a uniform batch holds several rewards
SURVEYED = 256  # rows, which are enough to show that rewards are common


def oversample(
    replay: Replay, uniform: np.ndarray, share: float, latest: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray | None]:
    """Swap a `share` of the rows that were drawn from the `latest`, and weigh them all.

    If rewards are not rare, the rows stay and get no weights.
    """
    links, size = replay.links, len(replay)
    rewards = links.rewards[:size]
    if rewards[:: size // SURVEYED | 1].any(1).mean() >= RARE / 2:
        return uniform, None
    usable = np.append(links.forward[:size] != links.none, False)
    usable[replay.older_than(latest)] = False
    paid = np.flatnonzero(rewards != 0) // rewards.shape[1]
    steps = [paid[usable[paid] & (np.diff(paid, prepend=-1) > 0)]]
    for _ in range(LEAD_UP):
        before = links.back[steps[-1]]
        steps.append(before[usable.take(before, mode="clip")])  # `none` lies past the last row
    rare, total = np.sort(np.concatenate(steps)), np.count_nonzero(usable)
    if not 0 < len(rare) < RARE * total:
        return uniform, None
    swapped = rng.random(len(uniform)) < share
    rows = np.where(swapped, rng.choice(rare, len(uniform)), uniform)
    entries = rare.searchsorted(rows, "right") - rare.searchsorted(rows)
    return rows, (1 / (1 - share + share * entries * total / len(rare))).astype(np.float32)
