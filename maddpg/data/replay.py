"""A ring of joint observations, each stored once with the step that was taken from it.

An episode's last observation takes a row too. Rows link to their successors, which gives the next
observation, n-step returns that stop at an episode's end, and stacks of frames.
"""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.core.errors import MaddpgError
from maddpg.core.spaces.layout import Layout
from maddpg.data import neighbours, packed, sequences
from maddpg.data.batch import Batch
from maddpg.data.packed import TYPICAL_RATIO, PackedRows
from maddpg.data.priorities import Priorities
from maddpg.data.returns import ACTING, TRUNCATED, WAITING, Links, Outcomes
from maddpg.data.trajectory import Log, Trajectory
from maddpg.envs.protocol import Observation
from maddpg.envs.tensors import to_numpy
from maddpg.networks.devices import free_memory
from maddpg.networks.observations import History, Observations

Spec = dict[str, tuple[int, Any]]  # table -> width and dtype
LINK_BYTES, AGENT_BYTES = 9, 5  # what `Links` holds for a row, and for each agent in it
EVEN_LENGTH, SPARE_ROWS = 8, 3
FEWEST_CELLS = 500  # in a row that is worth packing
EXPERT_ACTIONS = "advice"  # the name of their table, as checkpoints store it
NO_EXPERT_ACTIONS = np.full(1, np.nan, np.float32)


def table_spec(layout: Layout, example: Observation, frame_stack: int, ensembles: bool) -> Spec:
    actions = layout.width("actions")
    spec = {
        "features": (layout.width("features"), np.float32),
        "pixels": (layout.width("pixels") // frame_stack, np.uint8),
        "masks": (0 if example.masks is None else actions, bool),
        "member_draws": (layout.width("agents") if ensembles else 0, np.int32),
        "state": (0 if example.state is None else example.state.shape[1], np.float32),
        "actions": (actions, np.float32),
    }
    return {name: entry for name, entry in spec.items() if entry[0] or name == "features"}


def row_bytes(layout: Layout) -> int:
    """About what a step takes, before an example has shown which tables there are."""
    features = 4 * layout.width("features") // (TYPICAL_RATIO if _has_planes(layout) else 1)
    return features + layout.width("pixels") + 5 * layout.width("actions")


def bytes_needed(layout: Layout, spec: Spec, capacity: int) -> int:
    tables = sum(width * np.dtype(dtype).itemsize for width, dtype in spec.values())
    if _packs(layout, capacity):
        tables -= 4 * layout.width("features") * (TYPICAL_RATIO - 1) // TYPICAL_RATIO
    return capacity * (LINK_BYTES + AGENT_BYTES * len(layout.names) + tables)


def _has_planes(layout: Layout) -> bool:
    cells = sum(prod(shape) for agent in layout.agents for shape in agent.observation.planes)
    return cells > max(layout.width("features") // 2, FEWEST_CELLS)


def _packs(layout: Layout, capacity: int) -> bool:
    return _has_planes(layout) and 4 * layout.width("features") * capacity > packed.LEAST_BYTES


class Replay:
    def __init__(
        self,
        layout: Layout,
        spec: Spec,
        capacity: int,
        num_envs: int,
        frame_stack: int,
        device: torch.device,
        limits: int = 0,
    ) -> None:
        _check_memory(bytes_needed(layout, spec, capacity), capacity, device)
        self.capacity, self.frame_stack, self.device = capacity, frame_stack, device
        self.row_bytes = bytes_needed(layout, spec, 1) * (frame_stack if "pixels" in spec else 1)
        self.packed = None
        if _packs(layout, capacity):
            self.packed = PackedRows(capacity + 1, layout.width("features"))
            spec = {name: entry for name, entry in spec.items() if name != "features"}
        # NumPy's zeros take memory only once written. The extra row stays blank, to pad stacks.
        self.tables = {
            name: torch.from_numpy(np.zeros((capacity + 1, width), dtype)).to(device)
            for name, (width, dtype) in spec.items()
        }
        # Writing through NumPy is several times faster than torch's indexing.
        self._arrays = {name: t.numpy() for name, t in self.tables.items() if t.is_cpu}
        self.links = Links(capacity, len(layout.names), limits)
        self.written = np.zeros(1, np.int64)
        self.latest = np.zeros(num_envs, np.int64)  # the row that each environment has reached
        self.with_acting = False  # whether `read` says who acts: team policies ask for it
        self.neighbours: np.ndarray | None = None  # packed, and kept on the host
        self._agents, self._has_slots = len(layout.names), layout.has_slots
        self.priorities: list[Priorities] = []
        self._frame_widths = [agent.observation.pixels // frame_stack for agent in layout.agents]

    def __len__(self) -> int:
        return min(int(self.written[0]), self.capacity)

    def keep_neighbours(self) -> None:
        """Some agents exchange messages."""
        shape = self.capacity + 1, neighbours.packed_width(self._agents)
        self.neighbours, self.with_acting = np.zeros(shape, np.uint8), True

    def add(self, trajectory: Trajectory) -> None:
        links, rows = self.links, self.latest
        for observation, age, members, actions, step, costs, expert_actions in trajectory:
            if len(first := (age == 0).nonzero()[0]):
                begun = {k: a[first] for k, a in vars(observation).items() if a is not None}
                own_members = None if members is None else members[first]
                rows[first] = self._add(Observation(**begun), own_members)
            expert = NO_EXPERT_ACTIONS if expert_actions is None else expert_actions
            self._write(rows, {"actions": actions, EXPERT_ACTIONS: expert})
            following = self._add(step.observation, members)
            links.rewards[rows], links.forward[rows] = step.rewards, following
            links.back[following] = rows
            if costs is not None and costs.size:
                links.costs[rows] = costs
            if np.count_nonzero(done := step.done):
                links.halts[following] = done.any(1)
                cut_off = step.truncated & ~step.terminated & ~step.observation.in_world
                links.status[following] += np.int8(TRUNCATED) * cut_off
                links.shorten_waits(rows, step.terminated)
            for priorities in self.priorities:
                priorities.set(rows, priorities.highest[0])
            rows[:] = following

    def load(self, log: Log, members: np.ndarray | None) -> None:
        """Take in logged episodes, before any that are played. They are the demonstrations."""
        seen = log.observation
        if seen.masks is None:  # a BatchedEnv may give them for Boxes too
            seen = replace(seen, masks=np.ones(1, bool))
        links, rows = self.links, self._add(seen, members)
        self._write(rows, {"actions": log.actions, EXPERT_ACTIONS: log.expert_actions})
        links.status[rows], links.rewards[rows] = log.status, log.rewards
        links.costs[rows] = log.costs
        steps = rows[~log.last]
        links.forward[steps], links.back[steps + 1] = steps + 1, steps
        here = np.isin(log.status, (ACTING, WAITING))
        links.halts[steps + 1] = (here[steps] & ~here[steps + 1]).any(1)
        for priorities in self.priorities:
            priorities.set(steps, priorities.highest[0])

    def expert_actions(self, rows: np.ndarray) -> Tensor:
        """Those of a rule or a log; NaN where there are none."""
        return self.tables[EXPERT_ACTIONS].index_select(0, self.send(rows.ravel()))

    def uniform(
        self,
        count: int,
        rng: np.random.Generator,
        latest: int | None = None,
        actors: np.ndarray | None = None,
    ) -> np.ndarray:
        """Rows with a step, sampled from all of them or from the `latest` written.

        With `actors`, rows in which one of those agents acts come first.
        """
        span, rows = min(latest or self.capacity, len(self)), np.empty(0, np.int64)
        wanted = count if actors is None else SPARE_ROWS * count
        while len(rows) < wanted:
            ages = rng.integers(span, size=wanted + wanted // 4)
            sampled = (self.written[0] - 1 - ages) % self.capacity
            rows = np.concatenate([rows, sampled[self.links.forward[sampled] != self.links.none]])
        if actors is not None:
            idle = (self.links.status[rows][:, actors] != ACTING).all(1)
            rows = rows[idle.argsort(kind="stable")]
        return rows[:count]

    def older_than(self, latest: int) -> np.ndarray:
        """The rows that are not among the `latest` written."""
        return (self.written[0] - 1 - np.arange(latest, len(self))) % self.capacity

    def gather(
        self, rows: np.ndarray, outcomes: Outcomes, burn_in: int | None = None, even: bool = False
    ) -> Batch:
        """`outcomes` is what `links.look_ahead` found for `rows`. The rest is as for `read`."""
        o = outcomes
        numbers = np.array([o.returns, o.discounts, o.weights, o.continues, o.acts_next], "f4")
        (before, after), actions = self.read([rows, o.ends.reshape(rows.shape)], burn_in, even)
        return Batch(before, actions, after, self.send(numbers), o.uneven)

    def read(
        self, wanted: list[np.ndarray], burn_in: int | None, even: bool = False
    ) -> tuple[list[Observations], Tensor]:
        """The observations in each array of rows, and the actions taken from the first.

        With a `burn_in` they get a history, and rows are (L, S): S sequences. Histories that are
        `even` come in few lengths.
        """
        stacks = [self.send(self._stack(rows.ravel())) for rows in wanted]
        found = [self._observations(stack) for stack in stacks]
        if self.with_acting:  # an agent that is cut off is valued as if it played on
            acting = (np.isin(self.links.status[r.ravel()], (ACTING, TRUNCATED)) for r in wanted)
            found = [x._replace(acting=self.send(a)) for x, a in zip(found, acting, strict=True)]
        if self.neighbours is not None:  # together, so that their lists have one length
            bits = self.neighbours[np.concatenate([rows.ravel() for rows in wanted])]
            lists = self.send(neighbours.sender_lists(bits, self._agents)).chunk(len(wanted))
            found = [x._replace(neighbours=own) for x, own in zip(found, lists, strict=True)]
        if burn_in is not None:
            every = np.vstack(wanted)
            ages = (self.written[0] - 1 - every) % self.capacity
            tape, at = sequences.tape(self.links, every, ages, burn_in, EVEN_LENGTH if even else 1)
            steps = self._observations(self.send(self._stack(tape.ravel())))
            status = self.links.status[tape.ravel()]
            vacant = self.send(~np.isin(status, (ACTING, WAITING))) if self._has_slots else None
            steps = steps._replace(acting=self.send(status == ACTING), vacant=vacant)
            places = self.send(at.reshape(len(wanted), -1))
            found = [
                x._replace(history=History(steps, tape.shape[1], own))
                for x, own in zip(found, places, strict=True)
            ]
        return found, self.tables["actions"].index_select(0, stacks[0][:, -1])

    def state(self) -> dict:
        """Views of what has been written. Restore `written` first, then ask again."""
        arrays = self.tables | {k: a for k, a in vars(self.links).items() if k != "none"}
        arrays |= {} if self.neighbours is None else {"neighbours": self.neighbours}
        return {name: x[: len(self)] for name, x in arrays.items()} | {"latest": self.latest}

    def packed_state(self) -> dict:
        """What `state` lacks, since its size is not known before it is read."""
        return self.packed.dump(len(self)) if self.packed else {}

    def restore_packed(self, stored: Callable[[str], Tensor], was_packed: bool) -> None:
        if self.packed and was_packed:
            self.packed.load(*(stored(f"packed/{name}").numpy() for name in ("content", "ends")))
        elif self.packed:
            self.packed[np.arange(len(self))] = stored("replay/features").numpy()

    def _add(self, observation: Observation, members: np.ndarray | None) -> np.ndarray:
        links = self.links
        start, count = int(self.written[0]) % self.capacity, len(observation.features)
        rows = np.arange(start, start + count) % self.capacity
        at = slice(start, start + count) if start + count <= self.capacity else rows
        self.written[0] += count
        links.back[links.forward[at]] = links.none  # what is overwritten has no successor
        links.forward[at] = links.back[at] = links.none
        links.halts[at] = False
        links.status[at] = (
            observation.acting  # which as a number is ACTING or GONE
            if observation.present is None
            else np.where(observation.acting, ACTING, WAITING * observation.present)
        )
        for priorities in self.priorities:
            priorities.set(rows, 0)
        if self.neighbours is not None:
            everyone = np.ones((1, self._agents, self._agents), bool)  # a log names no neighbours
            hears = everyone if observation.neighbours is None else observation.neighbours
            self.neighbours[at] = neighbours.packed(hears)
        columns = vars(observation) | {"member_draws": members}
        if observation.pixels is not None and self.frame_stack > 1:
            ends = np.cumsum(self._frame_widths) * self.frame_stack
            newest = zip(ends - self._frame_widths, ends, strict=True)
            columns["pixels"] = np.hstack([observation.pixels[:, a:b] for a, b in newest])
        self._write(rows if self.packed else at, columns)
        return rows

    def _write(self, rows: Any, columns: dict[str, Any]) -> None:
        for name, values in columns.items():
            if name == "features" and self.packed:
                self.packed[rows] = to_numpy(values)
            elif name in self._arrays and isinstance(values, np.ndarray):
                self._arrays[name][rows] = values
            elif (table := self.tables.get(name)) is not None:
                at, sent = (self.send(x) if type(x) is np.ndarray else x for x in (rows, values))
                table[at] = sent.to(table)

    def send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self._arrays else tensor.pin_memory().to(self.device, non_blocking=True)

    def _stack(self, rows: np.ndarray) -> np.ndarray:
        stack = np.empty((len(rows), self.frame_stack), np.int64)
        stack[:, -1] = rows
        for position in reversed(range(self.frame_stack - 1)):
            stack[:, position] = self.links.back[stack[:, position + 1]]
        return stack

    def _observations(self, stack: Tensor) -> Observations:
        rows = stack[:, -1]
        fields: dict[str, Any] = {
            name: table.index_select(0, rows)
            for name, table in self.tables.items()
            if name not in ("pixels", "actions", EXPERT_ACTIONS)
        }
        if self.packed:
            fields["features"] = self.send(self.packed[rows.cpu().numpy()])
        if "pixels" in self.tables:
            frames = self.tables["pixels"].index_select(0, stack.flatten()).view(*stack.shape, -1)
            parts = frames.split(self._frame_widths, 2)
            fields["pixels"] = torch.cat([part.flatten(1) for part in parts], 1)
        return Observations(**fields)


def _check_memory(needed: int, capacity: int, device: torch.device) -> None:
    free = free_memory(device)
    if needed > free or capacity >= 2**31:
        raise MaddpgError(
            f"agent.buffer_size={capacity} needs {needed / 1e9:.1f} GB, but {device.type} has "
            f"{free / 1e9:.1f} GB free. Keep it under {min(capacity * free // needed, 2**31):,}."
        )
