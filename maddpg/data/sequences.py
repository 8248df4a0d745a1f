"""Runs of consecutive rows in the replay, for networks with a memory."""

import numpy as np

from maddpg.data.returns import Links


def around(links: Links, rows: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """(S,) -> (length, S): a window of steps, placed at random, around each of `rows`.

    One that overhangs its episode repeats the steps that it has, and every step is then as likely
    as any other, at an episode's ends too.
    """
    back, size = rng.integers(length, size=len(rows)), np.ones(len(rows), int)
    first = rows
    for distance in range(length - 1):
        moves = (distance < back) & (links.back[first] != links.none)
        first, size = np.where(moves, links.back[first], first), size + moves
    last = rows
    for distance in range(length - 1):
        last = links.forward[last]
        size += (distance < length - 1 - back) & (links.forward[last] != links.none)
    window = [first]
    for _ in range(length - 1):
        window.append(links.forward[window[-1]])
    turns = (np.arange(length)[:, None] + rng.integers(size)) % size
    return np.take_along_axis(np.array(window), turns, 0)


def tape(
    links: Links, wanted: np.ndarray, ages: np.ndarray, burn_in: int, multiple: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Each column of `wanted`, (K, S), holds rows of one episode, of these `ages`.

    Returns (T, S) consecutive rows that hold them and up to `burn_in` before, padded with
    `links.none` to a `multiple`; and for each of `wanted`, its place among those T * S.
    """
    columns = np.arange(wanted.shape[1])
    first = wanted[ages.argmax(0), columns]
    for _ in range(burn_in):
        if not (moves := (earlier := links.back[first]) != links.none).any():
            break
        first = np.where(moves, earlier, first)
    last, rows = wanted[ages.argmin(0), columns], [first]
    while (going := (rows[-1] != last) & (rows[-1] != links.none)).any() or len(rows) % multiple:
        rows.append(np.where(going, links.forward[rows[-1]], links.none))
    found = np.array(rows, np.int64)
    return found, (found[:, None] == wanted).argmax(0) * len(columns) + columns
