"""An actor between raw observations and actions, as a module that torch exports.

The two ends restate `ObservationCodec.encode` and `ActionCodec.decode` for a batch of tensors.
"""

import copy
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from maddpg.acting.familiarity import bounds_of, range_of
from maddpg.core.spaces.entities import can_grow, divide
from maddpg.core.spaces.masks import Mask
from maddpg.core.spaces.observations import ImageFormat, Leaf
from maddpg.core.spaces.simplex import Simplex
from maddpg.core.spaces.tree import Path, assemble, leaves
from maddpg.export.noise import Noise
from maddpg.networks.actor import MEMORY, Actor, Choose
from maddpg.networks.distribution import REACH, Distribution
from maddpg.networks.head import FORBIDDEN
from maddpg.networks.input_range import all_of
from maddpg.networks.network import Carry
from maddpg.networks.observations import Observations

MASK, MEMBER, NEXT_MEMORY, PROBABILITIES = "action_mask", "member", "next_memory", "probabilities"
FAMILIAR, ACTING = "familiar", "acting"
LARGEST_LOGIT = 1e6  # far below what a mask sets


class Port(NamedTuple):
    """An input or an output. `path` leads to its leaf of the observation or the action."""

    name: str
    dtype: str
    shape: list[int | str]
    path: Path | None = None
    optional: bool = False
    grows: int = 0  # an axis that may be of any length, with the number of entities

    def entry(self) -> dict[str, Any]:
        """As the manifest lists it."""
        entry = self._asdict()
        if axis := entry.pop("grows"):
            entry["shape"] = [*self.shape[:axis], "any", *self.shape[axis + 1 :]]
        return entry

    def ones(self, batch: int) -> np.ndarray:
        return np.ones([batch, *map(int, self.shape[1:])], self.dtype)


class Deployed(nn.Module):
    """Takes a tensor for each of `inputs`, and gives one for each of `outputs`.

    It holds one agent, or a whole team policy. A team's have a second axis of agents.
    """

    def __init__(self, actor: Actor, sample: bool, needs_mask: bool, two_masks: bool) -> None:
        super().__init__()
        self.actor, self.agent = actor, actor.agents[0]
        self.team_axis = [len(actor.agents)] if self.is_whole_team else []
        weights = b"".join(x.numpy().tobytes() for x in actor.state_dict().values())
        self.noise = Noise(ascii(self.agent.name).encode() + weights) if sample else None
        self.range = copy.deepcopy(range_of(actor))  # the exporter would merge shared buffers
        self.inputs: list[Port] = []
        self.outputs: list[Port] = []
        observation, action = self.agent.observation, self.agent.action
        growing = can_grow(observation, actor.architecture.entities)
        for leaf, grows in zip(observation.leaves, growing, strict=True):
            port = self._port("observation", leaf.path, leaf.space)
            axis = 1 + len(self.team_axis) if grows and actor.entities is not None else 0
            self.inputs.append(port._replace(grows=axis))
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
        if self.team_axis:
            self.inputs.append(Port(ACTING, "bool", ["batch", *self.team_axis]))
        for path, space in leaves(action.space):
            self.outputs.append(self._port("action", path, space))
        if actor.gru is not None:
            self.outputs.append(self._port(NEXT_MEMORY, None, memory))
        if sample and len(discrete):
            self.outputs.append(self._port(PROBABILITIES, None, spaces.Box(0, 1, discrete.shape)))
        self.outputs.append(Port(FAMILIAR, "bool", ["batch", *self.team_axis]))

    @property
    def is_whole_team(self) -> bool:
        return not self.actor.independent

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        actor, batch = self.actor, inputs[0].shape[0]
        rows = [x.flatten(0, len(self.team_axis)) for x in inputs]  # for each agent of each sample
        own, carry, familiar = self._read(rows, batch)
        shape = 2, *own.features.shape[:2], actor.head.width
        noise = None if self.noise is None else self.noise(torch.zeros(shape))

        def choose(logits: Tensor) -> Tensor:
            """What later agents see of an action. As in training, a fixed bit is 0 there."""
            logits = self._masked(logits, inputs)
            chosen = logits if noise is None else self._sampled(logits, own, noise)
            return actor.head.greedy(chosen, logits < -FORBIDDEN / 2)

        logits, carry = self._decide(own, carry, choose, inputs)
        logits = self._masked(logits, inputs)
        others = [
            bounded(x, 1).transpose(0, 1).reshape(familiar.shape[0], -1) for x in carry.values()
        ]
        if noise is not None:
            if len(discrete := np.flatnonzero(~self.agent.action.continuous)):
                probabilities = _rows(Distribution(actor.head, logits, None, None).chances())
                others.append(probabilities.index_select(1, _row(discrete, np.int64)))
            logits = self._sampled(logits, own, noise)
        actions = [self._action(_rows(logits), *leaf) for leaf in self.agent.action.leaves]
        if not self.team_axis:
            return *actions, *others, familiar
        together = all_of((familiar | ~rows[-1]).view(batch, -1))
        outputs = (x.unflatten(0, (batch, *self.team_axis)) for x in (*actions, *others))
        return *outputs, together[:, None].repeat(1, *self.team_axis)

    def _decide(
        self, own: Observations, carry: Carry, choose: Choose, inputs: tuple[Tensor, ...]
    ) -> tuple[Tensor, Carry]:
        return self.actor.act(own, carry, choose)[1:]

    def _read(self, inputs: list[Tensor], batch: int) -> tuple[Observations, Carry, Tensor]:
        """The actor's inputs and its memory, and whether each row is familiar."""
        codec, plan = self.agent.observation, self.actor.architecture
        given = list(zip(codec.leaves, inputs, strict=False))
        features = [_features(x, leaf.space) for leaf, x in given if not leaf.image]
        pixels = [_pixels(x, leaf.image) for leaf, x in given if leaf.image]
        own = Observations(
            self._by_agent(torch.cat(features or [torch.zeros(inputs[0].shape[0], 0)], 1)),
            self._by_agent(torch.cat(pixels, 1)) if pixels else None,
            member_draws=inputs[len(given)].view(1, -1, 1) if plan.ensemble > 1 else None,
            acting=self._by_agent(inputs[-1][:, None]) if self.team_axis else None,
        )
        if self.actor.entities is not None:
            shapes = [x.shape[1:] for leaf, x in given if not leaf.image]
            own = own._replace(parts=divide(codec, plan.entities, shapes))
        checks = [_is_within(x, *bounds) for leaf, x in given if (bounds := bounds_of(leaf))]
        if features:
            each = [self.range.familiar(x, row, own.parts) for row, x in enumerate(own.features)]
            checks.append(torch.stack(each, 1).flatten())
            own = own._replace(features=self.range(own.features, own.parts))
        carry = {}
        if plan.memory:
            checks.append(all_of((memory := inputs[self.memory_input]).abs() < torch.inf))
            carry[MEMORY] = bounded(memory, 1).reshape(batch, -1, plan.memory).transpose(0, 1)
        return own, carry, reduce(torch.logical_and, checks)

    def _by_agent(self, rows: Tensor) -> Tensor:
        """(B * agents, width) -> (agents, B, width)."""
        if not self.team_axis:
            return rows[None]
        return rows.unflatten(0, (-1, *self.team_axis)).transpose(0, 1)

    def _masked(self, logits: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        logits = bounded(logits, LARGEST_LOGIT)
        for index, value, columns, logit in self.rules:
            # Not from the rows: a mask that is left out has a batch of one.
            marks = inputs[index].transpose(0, 1) if self.team_axis else inputs[index][None]
            marks = (marks.flatten(2).float() == value).float()
            marks = marks @ torch.eye(logits.shape[2])[columns.tolist()]
            logits = torch.where(marks > 0, logit, logits)
        return self.actor.pruned(logits, None)

    def _sampled(self, logits: Tensor, own: Observations, noise: Tensor) -> Tensor:
        """Logits whose greedy action is a sample. No noise is large enough to undo a mask."""
        u, v = noise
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
        shape: list[int | str] = ["batch", *self.team_axis, *map(int, space.shape)]
        return Port(name, str(space.dtype), shape, path)


def _rows(x: Tensor) -> Tensor:
    """(agents, B, width) -> (B * agents, width)."""
    return x.transpose(0, 1).flatten(0, 1)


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
        x = bounded(x * float(image.scale), 255).round().clamp(min=0)
    return (x.permute(0, 3, 1, 2) if image.channels_last else x).float().flatten(1)


def _is_within(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x.reshape(x.shape[0], -1).float()
    return all_of((x >= _row(low)) & (x <= _row(high)))


def bounded(x: Tensor, bound: float) -> Tensor:
    """Runtimes differ in what their Clip makes of NaN."""
    return torch.where(x.isnan(), 0, x).clamp(-bound, bound)


def _row(values: Any, dtype: Any = np.float32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype).ravel())
