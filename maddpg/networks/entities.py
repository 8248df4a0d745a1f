"""An encoder for any number of entities, in no order.

Rows send each other messages, pass through two layers, and are pooled by kind. Inside, tensors are
(sets, columns, rows, B): with the batch last, a maximum over a few rows is several times faster.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maddpg.core.spaces.entities import Block, Blocks, Part, checked_parts
from maddpg.core.spaces.observations import ObservationCodec
from maddpg.networks.linear import Linear
from maddpg.networks.network import uniform
from maddpg.networks.normalization import Standardizer, Statistics, standardize

MESSAGE = 8  # numbers
ABSENT = -1e4  # added to what comes from a padded row, so that it is never the largest


class Rows(NamedTuple):
    """One kind's."""

    values: Tensor  # standardised, with the length of the position if there is one
    position: Tensor | None
    absent: Tensor  # (sets, 1, rows, B): ABSENT or 0


class Messages(nn.Module):
    """To each receiver: the largest, over senders, of a linear map of sender and distance."""

    def __init__(self, sets: int, inputs: int, generator: torch.Generator | None) -> None:
        super().__init__()
        self.content = Linear(sets, inputs, MESSAGE, inputs**-0.5, generator)
        self.distance = uniform((sets, MESSAGE, 1, 1, 1), 1.0, generator)

    def forward(self, senders: Rows, receivers: Rows) -> Tensor:
        sent = _apply(self.content, senders.values.flatten(2)).add_(senders.absent.flatten(2))
        sent = sent.unflatten(2, senders.absent.shape[2:])[:, :, :, None]
        if senders.position is not None and receivers.position is not None:
            distances = _length(senders.position[:, :, :, None] - receivers.position[:, :, None])
            sent = torch.addcmul(sent, self.distance, distances)
            if senders is receivers:
                numbers = torch.arange(sent.shape[2], device=sent.device)
                sent = sent + ABSENT * (numbers[:, None] == numbers)[..., None]
        heard = _largest(sent)
        heard = heard * (heard.detach() - ABSENT / 2).sign().relu()  # 0 if nobody is there
        return heard.expand(-1, -1, receivers.values.shape[2], -1)


class Kind(nn.Module):
    def __init__(
        self, sets: int, inputs: int, heard: Sequence[int], width: int, generator: Any
    ) -> None:
        super().__init__()
        self.messages = nn.ModuleList(Messages(sets, size, generator) for size in heard)
        inputs += MESSAGE * len(heard)
        self.first = Linear(sets, inputs, width, (3 / inputs) ** 0.5, generator)
        self.second = Linear(sets, width, width, (3 / width) ** 0.5, generator)

    def forward(self, rows: Rows, senders: Sequence[Rows]) -> Tensor:
        heard = (each(sender, rows) for each, sender in zip(self.messages, senders, strict=True))
        x = _apply(self.first, torch.cat([rows.values, *heard], 1).flatten(2)).relu_()
        x = _apply(self.second, x).add_(rows.absent.flatten(2))
        return _largest(x.unflatten(2, rows.absent.shape[2:])).relu()


class Entities(nn.Module):
    """(sets, B, features) -> (sets, B, `width`): an agent's own features and each kind's code.

    With `nearest`, a kind that has a position keeps only so many rows.
    """

    def __init__(
        self,
        codec: ObservationCodec,
        blocks: Blocks,
        sets: int,
        width: int,
        nearest: int | None,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__()
        self.parts, self.nearest = checked_parts(codec, blocks), nearest
        kinds = {p.name: blocks.get(p.name, Block()) for p in self.parts if p.role == "rows"}
        self.positions = {name: block.position for name, block in kinds.items()}
        self.hears = {
            name: ([k for k in kinds if k != name] or [name]) if b.hears is None else b.hears
            for name, b in kinds.items()
        }
        sizes = {
            p.name: p.width + bool(kinds[p.name].position) for p in self.parts if p.role == "rows"
        }
        self.kinds = nn.ModuleList(
            Kind(sets, sizes[name], [sizes[sender] for sender in heard], width, generator)
            for name, heard in self.hears.items()
        )
        self.input = Standardizer(
            sets, sum(part.width for part, *_ in self._read(self.parts)), 1, 1
        )
        self.width = sum(p.width for p in self.parts if p.role == "own") + width * len(kinds)

    @property
    def messages(self) -> int:
        """How many pass between the rows of one observation."""
        rows = {
            part.name: min(part.rows, self.nearest or part.rows)
            if self.positions[part.name]
            else part.rows
            for part in self.parts
            if part.role == "rows"
        }
        placed = {name: rows[name] if position else 1 for name, position in self.positions.items()}
        return sum(rows[s] * placed[name] for name, heard in self.hears.items() for s in heard)

    def forward(self, features: Tensor, parts: Sequence[Part] | None = None) -> Tensor:
        """`parts` divide features that have other numbers of rows than it was built for."""
        parts, columns = parts or self.parts, features.mT.contiguous()
        masks = {p.name: columns[:, None, span] for p, span in _spans(parts) if p.role == "mask"}
        own, kinds = [], {}
        for part, span, measured in self._read(parts):
            x = columns[:, span].unflatten(1, (part.rows, part.width)).transpose(1, 2)
            statistics = self.input.mean[:, measured], self.input.scale[:, measured]
            if part.role == "own":
                own.append(standardize(x, *statistics)[:, :, 0])
            else:
                kinds[part.name] = self._rows(part.name, x, masks.get(part.name), *statistics)
        codes = [
            kind(kinds[name], [kinds[sender] for sender in heard])
            for kind, (name, heard) in zip(self.kinds, self.hears.items(), strict=True)
        ]
        return torch.cat([columns[:, :0], *own, *codes], 1).mT

    def measure(self, statistics: Statistics, columns: np.ndarray) -> None:
        """`columns` is (sets or fewer, agents, features): where each set's agents' features lie.

        A kind's rows are pooled. Positions keep their origin and share one scale, or distances
        would lose their meaning.
        """
        means, scales, placed = [], [], []
        for part, span, measured in self._read(self.parts):
            each = columns[..., span].reshape(len(columns), -1, part.width).transpose(1, 0, 2)
            mean, scale = statistics(each)
            means.append(mean)
            scales.append(scale)
            placed += [measured.start + column for column in self.positions.get(part.name, ())]
        if not means:
            return
        mean, scale = torch.cat(means, 1), torch.cat(scales, 1)
        scale[:, placed] = (mean**2 + scale**-2)[:, placed].mean(1, keepdim=True).rsqrt()
        mean[:, placed] = 0
        for buffer, value in ((self.input.mean, mean), (self.input.scale, scale)):
            buffer.copy_(value.repeat(len(buffer) // len(value), 1)[..., None, None])

    def statistics(self, index: int) -> tuple[Tensor, Tensor]:
        """One set's mean and scale, for each of the features."""
        size = sum(part.rows * part.width for part in self.parts)
        mean, scale = torch.zeros(size), torch.ones(size)
        for part, span, measured in self._read(self.parts):
            mean[span] = self.input.mean[index, measured].flatten().repeat(part.rows)
            scale[span] = self.input.scale[index, measured].flatten().repeat(part.rows)
        return mean, scale

    def _read(self, parts: Sequence[Part]) -> Iterator[tuple[Part, slice, slice]]:
        """The parts that it reads, with their places in the features and in the statistics."""
        start = 0
        for part, span in _spans(parts):
            if part.role in ("own", "rows"):
                yield part, span, slice(start, start := start + part.width)

    def _rows(self, name: str, x: Tensor, mask: Tensor | None, mean: Tensor, scale: Tensor) -> Rows:
        position, exporting = self.positions[name], torch.compiler.is_compiling()
        keeps = self.nearest if position else None
        real = (x.abs().amax(1, keepdim=True) if mask is None else mask.abs()).sign()
        if exporting or not x.shape[2]:  # there must be enough rows to choose from
            x, real = (F.pad(each, (0, 0, 0, keeps or 1)) for each in (x, real))
        if keeps and (exporting or x.shape[2] > keeps):
            far = sum((x[:, c : c + 1].square() for c in position), (1 - real) * 1e30)
            chosen = far.topk(keeps, 2, largest=False, sorted=exporting).indices
            x, real = x.gather(2, chosen.expand(-1, x.shape[1], -1, -1)), real.gather(2, chosen)
        x, absent = standardize(x, mean, scale), (1 - real) * ABSENT
        if not position:
            return Rows(x, None, absent)
        offsets = torch.stack([x[:, column] for column in position], 1)
        return Rows(torch.cat([x, _length(offsets)], 1), offsets, absent)


def _spans(parts: Sequence[Part]) -> Iterator[tuple[Part, slice]]:
    start = 0
    for part in parts:
        yield part, slice(start, start := start + part.rows * part.width)


def _length(x: Tensor) -> Tensor:
    return (x * x).sum(1, keepdim=True).sqrt()


def _apply(layer: Linear, x: Tensor) -> Tensor:
    """(sets, inputs, N) -> (sets, outputs, N)."""
    return torch.baddbmm(layer.bias.mT, layer.weight.mT, x)


def _largest(x: Tensor) -> Tensor:
    """Over axis 2. The gradient of `amax` goes through booleans, and is several times slower."""
    largest = x.detach().amax(2, keepdim=True)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return largest[:, :, 0]
    wins = (x.detach() - largest).sign_().add_(1)
    return (x * wins).sum(2) / wins.sum(2)
