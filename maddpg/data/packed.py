"""Rows of float32 that are kept compressed. Planes of features are mostly zeros."""

import zlib

import numpy as np

TYPICAL_RATIO = 8  # a cautious guess, for sizing a replay
LEAST_BYTES = 256 * 10**6  # a smaller table stays as it is, which is faster


class PackedRows:
    def __init__(self, count: int, width: int) -> None:
        self._width = width
        self._rows = [zlib.compress(bytes(4 * width))] * count

    def __setitem__(self, rows: np.ndarray, values: np.ndarray) -> None:
        for row, own in zip(rows, np.ascontiguousarray(values, np.float32), strict=True):
            self._rows[row] = zlib.compress(own, 1)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), self._width), np.float32)
        for own, row in zip(values, rows, strict=True):
            own[:] = np.frombuffer(zlib.decompress(self._rows[row], bufsize=own.nbytes), np.float32)
        return values

    def dump(self, count: int) -> dict[str, np.ndarray]:
        """The first `count` rows, for a checkpoint."""
        rows = self._rows[:count]
        content = np.frombuffer(bytearray().join(rows), np.uint8)
        return {"content": content, "ends": np.cumsum([*map(len, rows)], dtype=np.int64)}

    def load(self, content: np.ndarray, ends: np.ndarray) -> None:
        self._rows[: len(ends)] = [part.tobytes() for part in np.split(content, ends)[:-1]]
