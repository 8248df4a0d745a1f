"""Who hears whom, as the bits that a replay keeps and as the lists that networks read.

With lists, an update's work grows with the number of links, and not with the square of the agents.
"""

import numpy as np

FEW_AGENTS = 9  # up to which every list has room for all the others, so that shapes never change


def packed(hears: np.ndarray) -> np.ndarray:
    """(B, N, N) bool -> (B, bytes)."""
    return np.packbits(hears.reshape(len(hears), -1), axis=1)


def packed_width(agents: int) -> int:
    return -(-(agents**2) // 8)


def sender_lists(bits: np.ndarray, agents: int) -> np.ndarray:
    """(B, bytes) -> (B, N, K): the numbers of those that each agent hears, padded with its own.

    K is a power of two or N - 1, so that few updates are compiled.
    """
    samples, columns = bits.nonzero()
    entries, offsets = np.unpackbits(bits[samples, columns][:, None], axis=1).nonzero()
    hearers, senders = np.divmod(8 * columns[entries] + offsets, agents)
    others = hearers != senders
    rows, senders = (samples[entries] * agents + hearers)[others], senders[others]
    counts = np.bincount(rows, minlength=len(bits) * agents)
    room = max(FEW_AGENTS - 1, 1 << int(counts.max() - 1).bit_length())
    lists = np.tile(np.arange(agents)[:, None], (len(bits), max(min(room, agents - 1), 1)))
    lists[rows, np.arange(len(rows)) - (counts.cumsum() - counts)[rows]] = senders
    return lists.reshape(len(bits), agents, -1)
