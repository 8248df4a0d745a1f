"""A ring of joint observations, each stored once with the step that was taken from it.

An episode's last observation takes a row too. Rows link to their successors, which gives the next
observation, n-step returns that stop at an episode's end, and stacks of frames.
"""

from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from maddpg.core.errors import MaddpgError
from maddpg.core.spaces.layout import Layout
from maddpg.data.batch import Batch, Draw
from maddpg.data.priorities import Priorities
from maddpg.envs.protocol import Observation, Step
from maddpg.networks.frames import Frames

Spec = dict[str, tuple[int, Any]]  # table -> width and dtype
LINK_BYTES = 9  # a row's `forward`, `back` and `halts`


def table_spec(layout: Layout, example: Observation, frame_stack: int, tickets: bool) -> Spec:
    agents, actions = layout.width("agents"), layout.width("actions")
    spec = {
        "features": (layout.width("features"), np.float32),
        "pixels": (layout.width("pixels") // frame_stack, np.uint8),
        "masks": (0 if example.masks is None else actions, bool),
        "tickets": (agents if tickets else 0, np.int32),
        "state": (0 if example.state is None else example.state.shape[1], np.float32),
        "actions": (actions, np.float32),
        "rewards": (agents, np.float32),
        "alive": (agents, bool),
        "present": (agents, bool),  # alive, or truncated on arriving here
    }
    return {name: entry for name, entry in spec.items() if entry[0] or name == "features"}


def bytes_needed(spec: Spec, capacity: int) -> int:
    return capacity * (LINK_BYTES + sum(w * np.dtype(dtype).itemsize for w, dtype in spec.values()))


class Replay:
    def __init__(
        self, layout: Layout, spec: Spec, capacity: int, frame_stack: int, device: torch.device
    ) -> None:
        _check_memory(bytes_needed(spec, capacity), capacity, device)
        self.capacity, self.frame_stack, self.device = capacity, frame_stack, device
        # NumPy's zeros take memory only once written. The extra row stays blank, to pad stacks.
        self.tables = {
            name: torch.from_numpy(np.zeros((capacity + 1, width), dtype)).to(device)
            for name, (width, dtype) in spec.items()
        }
        # Writing through NumPy is several times faster than torch's indexing.
        self._arrays = {name: t.numpy() for name, t in self.tables.items() if t.is_cpu}
        self.forward = np.full(capacity + 1, capacity, np.int32)  # `capacity` stands for no link
        self.back = self.forward.copy()
        self.halts = np.zeros(capacity + 1, bool)  # an agent left here, so n-step returns stop
        self.written = np.zeros(1, np.int64)
        self.priorities: list[Priorities] = []
        self._frame_widths = [agent.observation.pixels // frame_stack for agent in layout.agents]

    def __len__(self) -> int:
        return min(int(self.written[0]), self.capacity)

    def add(self, observation: Observation, tickets: np.ndarray | None) -> np.ndarray:
        """Store the first observations of episodes, and return their rows."""
        return self._add(observation, observation.alive, tickets)

    def extend(
        self,
        rows: np.ndarray,
        actions: np.ndarray,
        step: Step,
        tickets: np.ndarray | None,
    ) -> np.ndarray:
        """Store the step taken from each of `rows`, and return the rows that it led to."""
        self._write(rows, actions=actions, rewards=step.rewards)
        present = step.observation.alive | (step.truncated & ~step.terminated)
        following = self._add(step.observation, present, tickets)
        self.forward[rows], self.back[following] = following, rows
        self.halts[following] = (step.terminated | step.truncated).any(1)
        for priorities in self.priorities:
            priorities.set(rows, priorities.highest[0])
        return following

    def uniform(
        self, count: int, rng: np.random.Generator, latest: int | None = None
    ) -> np.ndarray:
        """Rows with a step, drawn from all of them or from the `latest` written."""
        span, rows = min(latest or self.capacity, len(self)), np.empty(0, np.int64)
        while len(rows) < count:
            ages = rng.integers(span, size=count + count // 4)
            drawn = (self.written[0] - 1 - ages) % self.capacity
            rows = np.concatenate([rows, drawn[self.forward[drawn] != self.capacity]])
        return rows[:count]

    def plan(
        self, rows: np.ndarray, n_step: int, gamma: float, weights: np.ndarray | None = None
    ) -> Draw:
        """Follow the links from `rows` for up to `n_step` steps."""
        path = np.empty((n_step, len(rows)), np.int64)
        going = np.ones((n_step + 1, len(rows)), bool)
        path[0], end = rows, self.forward[rows]
        for k in range(1, n_step):
            following = self.forward[end]
            going[k] = (following != self.capacity) & ~self.halts[end]
            path[k], end = np.where(going[k], end, path[k - 1]), np.where(going[k], following, end)
        powers = (gamma ** np.arange(n_step + 1)).astype(np.float32)
        factors = going * powers[:, None]
        factors[-1] = powers[going[:-1].sum(0)]
        weights = np.ones(len(rows), np.float32) if weights is None else weights
        arrays: tuple[np.ndarray, ...] = (
            path,
            factors,
            self._stack(rows),
            self._stack(end),
            weights,
        )
        return Draw(*map(self._send, arrays))

    def gather(self, draw: Draw, reward_clip: float | None = None) -> Batch:
        rows, end = draw.path[0], draw.after[:, -1]
        rewards = self._read("rewards", draw.path.flatten()).view(*draw.path.shape, -1)
        if reward_clip is not None:
            rewards = rewards.clamp_(-reward_clip, reward_clip)
        present = self._read("present", end).float()
        return Batch(
            before=self._frames(draw.before),
            actions=self._read("actions", rows),
            returns=(rewards * draw.factors[:-1, :, None]).sum(0),
            discounts=present * draw.factors[-1, :, None],
            after=self._frames(draw.after),
            weights=self._read("alive", rows) * draw.weights[:, None],
            present=present,
        )

    def state(self) -> dict:
        """Views of what has been written. Restore `written` first, then ask again."""
        arrays = self.tables | {"forward": self.forward, "back": self.back, "halts": self.halts}
        return {name: array[: len(self)] for name, array in arrays.items()}

    def _add(
        self, observation: Observation, present: np.ndarray, tickets: np.ndarray | None
    ) -> np.ndarray:
        rows = (self.written[0] + np.arange(len(present))) % self.capacity
        self.written += len(rows)
        self.back[self.forward[rows]] = self.capacity  # what is overwritten has no successor
        self.forward[rows] = self.back[rows] = self.capacity
        self.halts[rows] = False
        for priorities in self.priorities:
            priorities.set(rows, 0)
        columns = vars(observation) | {"present": present, "tickets": tickets}
        if observation.pixels is not None and self.frame_stack > 1:
            ends = np.cumsum(self._frame_widths) * self.frame_stack
            newest = zip(ends - self._frame_widths, ends, strict=True)
            columns["pixels"] = np.hstack([observation.pixels[:, a:b] for a, b in newest])
        self._write(rows, **columns)
        return rows

    def _write(self, rows: np.ndarray, **columns: Any) -> None:
        for name, values in columns.items():
            if name in self._arrays:
                self._arrays[name][rows] = values
            elif name in self.tables:
                self.tables[name][self._send(rows)] = self._send(values).to(self.tables[name].dtype)

    def _send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._arrays else tensor.pin_memory().to(self.device, non_blocking=True)

    def _stack(self, rows: np.ndarray) -> np.ndarray:
        stack = np.empty((len(rows), self.frame_stack), np.int64)
        stack[:, -1] = rows
        for position in reversed(range(self.frame_stack - 1)):
            stack[:, position] = self.back[stack[:, position + 1]]
        return stack

    def _read(self, name: str, rows: Tensor) -> Tensor:
        return self.tables[name].index_select(0, rows)

    def _frames(self, stack: Tensor) -> Frames:
        rows = stack[:, -1]
        fields = {
            n: self._read(n, rows) for n in Frames._fields if n in self.tables and n != "pixels"
        }
        if "pixels" in self.tables:
            frames = self._read("pixels", stack.flatten()).view(*stack.shape, -1)
            fields["pixels"] = torch.cat(
                [f.flatten(1) for f in frames.split(self._frame_widths, 2)], 1
            )
        return Frames(**fields)


def _check_memory(needed: int, capacity: int, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    if needed > free or capacity >= 2**31:
        raise MaddpgError(
            f"agent.buffer_size={capacity} needs {needed / 1e9:.1f} GB, but {device.type} has "
            f"{free / 1e9:.1f} GB free. Keep it under {min(capacity * free // needed, 2**31):,}."
        )
