"""The range of the features that an actor saw, and what it makes of values outside it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.core.spaces.entities import Part

MARGIN = 1.0  # on each side of a range, in its widths, within which a value is still familiar
RELATIVE_MARGIN, CONSTANT_MARGIN = 0.01, 1e-3  # so that rounding leaves a constant familiar
FAR = 10.0  # widths from the usual value. Beside such a change, an input was all but constant
ERROR_CODE = 90.0  # sensors report faults with larger numbers, such as -99, -9999 and 65535
LARGEST = 1e15  # of any input, so that float32 holds its square


class InputRange(nn.Module):
    """`values` is (agents or 1, 4, slots): the lowest, highest and usual value, and the width.

    The width is 0 for an input that did not vary. A slot is a feature, or a column of all the rows
    of one kind of entity, so other `parts` may give other numbers of rows.
    """

    values: Tensor

    def __init__(self, parts: Sequence[Part], sets: int) -> None:
        super().__init__()
        self.parts = parts
        slots = sum(part.width for part in parts if part.role != "ignored")
        self.register_buffer("values", torch.zeros(sets, 4, slots))

    def forward(self, features: Tensor, parts: Sequence[Part] | None = None) -> Tensor:
        """(agents, B, features), with the usual value in place of any that is far from it."""
        pieces = []
        for part, x, slots in self._divide(features, parts):
            if part.role != "ignored":
                _, _, usual, width = self.values[:, :, None, None, slots].unbind(1)
                keep = (x - usual).abs() <= FAR * width
                x = torch.where(keep if part.role == "own" else keep | _is_blank(x), x, usual)
            pieces.append(x.flatten(2))
        return torch.cat(pieces, 2)

    def familiar(self, features: Tensor, row: int, parts: Sequence[Part] | None = None) -> Tensor:
        """(B, features) of the agent number `row` -> (B,) bool. Padding need only be finite."""
        low, high = self.of_agent(row)[:2]
        margin = MARGIN * (high - low) + RELATIVE_MARGIN * torch.maximum(low.abs(), high.abs())
        margin = margin + CONSTANT_MARGIN * (low == high)
        # In large units, the margin under an input that is never negative would hold error codes.
        low = torch.where(low < 0, low - margin, (low - margin).clamp(min=-ERROR_CODE))
        high, pieces = high + margin, [*self._divide(features, parts)]
        masks = {part.name: x for part, x, _ in pieces if part.role == "mask"}
        familiar = all_of(features.abs() < torch.inf)
        for part, x, slots in (piece for piece in pieces if piece[0].role != "ignored"):
            near = (x >= low[slots]) & (x <= high[slots])
            if part.role != "own":
                near = near | _is_blank(masks.get(part.name, x))
            familiar = familiar & all_of(near)
        return familiar

    def of_agent(self, row: int) -> Tensor:
        return self.values[row % len(self.values)]

    def slots(self) -> np.ndarray:
        """Each feature's slot, or -1 if it is ignored."""
        every = np.arange(self.values.shape[2])
        slots = [
            np.tile(np.full(part.width, -1) if part.role == "ignored" else every[own], part.rows)
            for part, _, own in self._spans(self.parts)
        ]
        return np.concatenate(slots)

    def _divide(
        self, features: Tensor, parts: Sequence[Part] | None
    ) -> Iterator[tuple[Part, Tensor, slice]]:
        for part, span, slots in self._spans(parts or self.parts):
            yield part, features[..., span].unflatten(-1, (part.rows, part.width)), slots

    @staticmethod
    def _spans(parts: Sequence[Part]) -> Iterator[tuple[Part, slice, slice]]:
        start = slot = 0
        for part in parts:
            span = slice(start, start := start + part.rows * part.width)
            yield part, span, slice(slot, slot := slot + part.width * (part.role != "ignored"))


def all_of(flags: Tensor) -> Tensor:
    """(B, ...) -> (B,). By a sum, which ONNX defines for an empty axis too."""
    return (~flags).float().sum([*range(1, flags.ndim)]) == 0


def _is_blank(rows: Tensor) -> Tensor:
    return rows.abs().sum(-1, keepdim=True) == 0
