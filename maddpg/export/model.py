"""One agent's actor between its raw observation and its action, as a module that torch exports.

The two ends restate `ObservationCodec.encode` and `ActionCodec.decode` for a batch of tensors.
"""

import copy
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from maddpg.acting.behaviour import chances
from maddpg.acting.familiarity import bounds_of, range_of
from maddpg.core.spaces.entities import can_grow, divide
from maddpg.core.spaces.masks import Mask
from maddpg.core.spaces.observations import ImageFormat, Leaf
from maddpg.core.spaces.simplex import Simplex
from maddpg.core.spaces.tree import Path, assemble, leaves
from maddpg.export.noise import Noise
from maddpg.networks.actor import MEMORY, Actor
from maddpg.networks.distribution import REACH
from maddpg.networks.head import FORBIDDEN
from maddpg.networks.input_range import all_of
from maddpg.networks.observations import Observations

MASK, MEMBER, NEXT_MEMORY, PROBABILITIES = "action_mask", "member", "next_memory", "probabilities"
FAMILIAR = "familiar"
LARGEST_LOGIT = 1e6  # far below what a mask sets


class Port(NamedTuple):
    """An input or an output. `path` leads to its leaf of the observation or the action."""

    name: str
    dtype: str
    shape: list[int | str]
    path: Path | None = None
    optional: bool = False
    grows: bool = False  # its second axis may be of any length, with the number of entities

    def entry(self) -> dict[str, Any]:
        """As the manifest lists it."""
        entry = self._asdict()
        if entry.pop("grows"):
            entry["shape"] = [self.shape[0], "any", *self.shape[2:]]
        return entry

    def ones(self, batch: int) -> np.ndarray:
        return np.ones([batch, *map(int, self.shape[1:])], self.dtype)


class Deployed(nn.Module):
    """Takes a tensor for each of `inputs`, and gives one for each of `outputs`."""

    def __init__(self, actor: Actor, draws: bool, needs_mask: bool, two_masks: bool) -> None:
        super().__init__()
        self.actor, (self.agent,) = actor, actor.agents
        weights = b"".join(x.numpy().tobytes() for x in actor.state_dict().values())
        self.noise = Noise(ascii(self.agent.name).encode() + weights) if draws else None
        self.range = copy.deepcopy(range_of(actor))  # the exporter would merge shared buffers
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        observation, action = self.agent.observation, self.agent.action
        growing = can_grow(observation, actor.architecture.entities)
        for leaf, grows in zip(observation.leaves, growing, strict=True):
            port = self._port("observation", leaf.path, leaf.space)
            self.inputs.append(port._replace(grows=grows and actor.entities is not None))
        if (members := actor.architecture.ensemble) > 1:
            self.inputs.append(self._port(MEMBER, None, spaces.Discrete(members)))
        self.memory_input = len(self.inputs)
        memory = spaces.Box(-1, 1, (members * actor.architecture.memory,))
        if actor.gru is not None:
            self.inputs.append(self._port(MEMORY, None, memory))

        # Where an input has a value, the logits of the action columns that it governs are set.
        self.rules: list[tuple[int, int, np.ndarray, float]] = []
        path = self.agent.mask.path
        if len(discrete := np.flatnonzero(~action.continuous)):
            for index, leaf in enumerate(observation.leaves):
                if path and leaf.path[: len(path)] == path:
                    governed = np.flatnonzero(~self._mask_by(leaf, 0).allowed)
                    self.rules.append((index, 0, governed, FORBIDDEN))
                    if (fixed_on := self._mask_by(leaf, 1).fixed_on) is not None and fixed_on.any():
                        self.rules.append((index, 1, np.flatnonzero(fixed_on), -FORBIDDEN))
            if two_masks or not self.rules:  # these go first, so that the observation's win
                self.rules.insert(0, (len(self.inputs), 0, discrete, FORBIDDEN))
                if any(segment.kind == "bits" for segment in action.segments):
                    self.rules.insert(0, (len(self.inputs), -1, discrete, -FORBIDDEN))
                port = self._port(MASK, None, spaces.MultiBinary(len(discrete)))
                self.inputs.append(port._replace(optional=not needs_mask))
        for path, space in leaves(action.space):
            self.outputs.append(self._port("action", path, space))
        if actor.gru is not None:
            self.outputs.append(self._port(NEXT_MEMORY, None, memory))
        if draws and len(discrete):
            self.outputs.append(self._port(PROBABILITIES, None, spaces.Box(0, 1, discrete.shape)))
        self.outputs.append(Port(FAMILIAR, "bool", ["batch"]))

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        codec, batch = self.agent.observation, inputs[0].shape[0]
        given = list(zip(codec.leaves, inputs, strict=False))
        features = [_features(x, leaf.space) for leaf, x in given if not leaf.image]
        pixels = [_pixels(x, leaf.image) for leaf, x in given if leaf.image]
        ensemble = self.actor.architecture.ensemble > 1
        own = Observations(
            torch.cat(features, 1)[None] if features else torch.zeros(1, batch, 0),
            torch.cat(pixels, 1)[None] if pixels else None,
            member_draws=inputs[len(given)].view(1, -1, 1) if ensemble else None,
        )
        if self.actor.entities is not None:
            shapes = [x.shape[1:] for leaf, x in given if not leaf.image]
            own = own._replace(parts=divide(codec, self.actor.architecture.entities, shapes))
        checks = [_is_within(x, *bounds) for leaf, x in given if (bounds := bounds_of(leaf))]
        if features:
            checks.append(self.range.familiar(own.features[0], 0, own.parts))
            own = own._replace(features=self.range(own.features, own.parts))
        carry, size = {}, self.actor.architecture.memory
        if size:
            checks.append(all_of((memory := inputs[self.memory_input]).abs() < torch.inf))
            carry[MEMORY] = _bounded(memory, 1).reshape(batch, -1, size).transpose(0, 1)
        logits, carry = self.actor(own, carry)
        logits = _bounded(logits, LARGEST_LOGIT)
        others = [_bounded(x, 1).transpose(0, 1).flatten(1) for x in carry.values()]
        for index, value, columns, logit in self.rules:
            marks = (inputs[index].flatten(1).float() == value).float()
            marks = marks @ torch.eye(logits.shape[2])[columns.tolist()]
            logits = torch.where(marks > 0, logit, logits)
        logits = self.actor.head.pruned(logits, None, self.actor.architecture.cutoff)
        if self.noise is not None:
            if len(discrete := np.flatnonzero(~self.agent.action.continuous)):
                odds = chances(self.actor, logits, own, sample=True)[0]
                others.append(odds.index_select(1, _row(discrete, np.int64)))
            logits = self._drawn(logits, own, self.noise)
        actions = (self._action(logits[0], *leaf) for leaf in self.agent.action.leaves)
        return *actions, *others, reduce(torch.logical_and, checks)

    def _drawn(self, logits: Tensor, own: Observations, noise: Noise) -> Tensor:
        """Logits whose greedy action is a draw. No noise is large enough to undo a mask."""
        u, v = noise(logits.repeat(2, 1, 1)).split(1)
        by_kind = {"choice": logits - (-u.log()).log(), "bits": logits + u.log() - (1 - u).log()}
        if (log_std := self.actor.distribution(logits, own).log_std) is not None:
            normal = (-2 * u.log()).sqrt() * (2 * np.pi * v).cos()  # Box and Muller's
            by_kind["box"] = (logits + log_std.exp() * normal).clamp(-REACH, REACH)
        segments = self.agent.action.segments
        return torch.cat([by_kind.get(kind, logits)[..., a:b] for kind, a, b in segments], -1)

    def _action(self, logits: Tensor, space: Any, span: slice) -> Tensor:
        """One leaf of the greedy action, in the environment's units."""
        codec = self.agent.action
        parts = [logits[:, a:b] for _, a, b in codec.segments if span.start <= a < span.stop]
        if isinstance(space, spaces.MultiBinary):
            x = parts[0] > 0
        elif not isinstance(space, spaces.Box):
            x = torch.stack([part.argmax(1) for part in parts], 1) + _row(space.start, np.int64)
        else:
            x = parts[0].tanh() * _row(codec.scale[span]) + _row(codec.offset[span])
            real = np.result_type(space.dtype, np.float32)
            low, high = _row(space.low, real), _row(space.high, real)
            x = (x if space.dtype.kind == "f" else x.round()).to(low.dtype).clamp(low, high)
        if isinstance(space, Simplex):  # as `normalise` does
            x = x.reshape(-1, space.shape[-1])
            x = x + (x.sum(1, keepdim=True) == 0).to(x.dtype)
            x = x / x.sum(1, keepdim=True)
        return x.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))

    def _mask_by(self, part: Leaf, value: int) -> Mask:
        """The reader knows how masks nest, so ask it what `value` in this leaf alone does."""
        codec = self.agent.observation
        values = (
            np.full(leaf.shape, value, leaf.space.dtype)
            if leaf is part
            else np.ones(leaf.shape, bool)
            for leaf in codec.leaves
        )
        mask = self.agent.mask(assemble(codec.space, values), None)
        assert mask is not None
        return mask

    def _port(self, root: str, path: Path | None, space: Any) -> Port:
        name = ".".join(map(str, (root, *(path or ()))))
        while any(port.name == name for port in self.inputs + self.outputs):  # keys with dots
            name += "_"
        return Port(name, str(space.dtype), ["batch", *map(int, space.shape)], path)


def _features(x: Tensor, space: Any) -> Tensor:
    x = x.reshape(x.shape[0], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):  # one-hot
        counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        starts = np.ravel(space.start).tolist()
        options = [start + k for start, n in zip(starts, counts, strict=True) for k in range(n)]
        owners = np.repeat(range(len(counts)), counts)
        x = x.long().index_select(1, _row(owners, np.int64)) == _row(options, np.int64)
    return x.float()


def _pixels(x: Tensor, image: ImageFormat) -> Tensor:
    """Channels first and flat, at the 256 levels that training saw."""
    if x.dtype != torch.uint8 or image.scale != 1:
        x = x if x.dtype == torch.float64 else x.float()
        x = _bounded(x * float(image.scale), 255).round().clamp(min=0)
    return (x.permute(0, 3, 1, 2) if image.channels_last else x).float().flatten(1)


def _is_within(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x.reshape(x.shape[0], -1).float()
    return all_of((x >= _row(low)) & (x <= _row(high)))


def _bounded(x: Tensor, bound: float) -> Tensor:
    """Runtimes differ in what their Clip makes of NaN."""
    return torch.where(x.isnan(), 0, x).clamp(-bound, bound)


def _row(values: Any, dtype: Any = np.float32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype).ravel())
