"""Stretches of real episodes, read from the replay."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from maddpg.data.replay import Replay
from maddpg.data.returns import ACTING, GONE, TRUNCATED, ReturnRule


class Steps(NamedTuple):
    """Real steps, as joint rows."""

    features: Tensor
    actions: Tensor
    next_features: Tensor
    rewards: Tensor  # each agent's own
    costs: Tensor  # for each limit; NaN where a log lacks it
    acting: Tensor  # for each agent
    ends: Tensor  # 1 for an agent to whom nothing after this step counts


class Windows(NamedTuple):
    """(T, B) each. A window that stops early repeats its last row."""

    rows: np.ndarray
    real: np.ndarray


def read_steps(replay: Replay, rows: np.ndarray, rule: ReturnRule) -> Steps:
    links, rows = replay.links, rows.ravel()
    following = links.forward[rows].astype(np.int64)
    (now, after), actions = replay.read([rows, following], None)
    acting, status = links.status[rows] == ACTING, links.status[following]
    ends = acting & ((status == GONE) | ((status == TRUNCATED) & (not rule.past_limits)))
    numbers = links.paid(rows, rule._replace(team=None)), links.costs[rows], acting, ends
    sent = (replay.send(x.astype(np.float32)) for x in numbers)
    return Steps(now.features, actions, after.features, *sent)


def following(replay: Replay, starts: np.ndarray, length: int) -> Windows:
    """From each of `starts`. A window stops where an agent comes or goes, or the record ends."""
    links, rows, real = replay.links, [starts], [np.ones(len(starts), bool)]
    while len(rows) < length:
        later = links.forward[rows[-1]]
        same = (links.status[later] == links.status[starts]).all(1)
        if not (goes_on := real[-1] & same & (links.forward[later] != links.none)).any():
            break
        real.append(goes_on)
        rows.append(np.where(goes_on, later, rows[-1]))
    return Windows(np.array(rows, np.int64), np.array(real))


def around(replay: Replay, rows: np.ndarray, length: int, rng: np.random.Generator) -> Windows:
    """With each of `rows` anywhere in its window, or an episode's first steps would be rare."""
    links, back = replay.links, rng.integers(length, size=len(rows))
    for step in range(length):
        earlier = links.back[rows]
        same = (links.status[earlier] == links.status[rows]).all(1)
        rows = np.where((step < back) & (earlier != links.none) & same, earlier, rows)
    return following(replay, rows, length)
