"""The batched protocol for adapted parallel environments. Dicts stop here."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import compress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from maddpg.core import memory
from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.envs.adapters.base import UNLISTED
from maddpg.envs.adapters.layers import layers
from maddpg.envs.adapters.sketch import sketch
from maddpg.envs.contract import Watch
from maddpg.envs.costs import COST, cost_of, named
from maddpg.envs.episodes import blank_rows
from maddpg.envs.messages import NEIGHBOURS, named_neighbours
from maddpg.envs.protocol import BatchedEnv, Observation, Step

HELD_STEPS = 4  # how many steps' rows are in memory at once
SAME_OBJECT = (
    "The callable must build a new environment each time it is called, but it gave the same "
    "object again, so one episode would reset another. Pass its class, or `lambda: MyEnv()`."
)
_last_to_reset: WeakValueDictionary[int, BatchedEnv] = WeakValueDictionary()  # by instance's id


class _Columns(NamedTuple):
    number: int
    agent: Agent
    features: slice
    pixels: slice
    actions: slice


class PettingZooBatch(BatchedEnv):
    def __init__(
        self,
        copies: Sequence[ParallelEnv],
        state: bool = False,
        watch: Watch | None = None,
        example_id: int = 0,
        has_slots: bool = False,
    ) -> None:
        self.copies, self.num_envs, self._watch = copies, len(copies), watch or Watch()
        first, self.has_slots = copies[0], has_slots
        self._instances = [id(env.unwrapped) for env in copies]
        if len(set(self._instances)) < len(copies):
            raise EnvError(SAME_OBJECT)
        keys = {str(key): key for key in first.possible_agents}
        self.agents = list(keys)
        self.observation_spaces = {name: first.observation_space(key) for name, key in keys.items()}
        self.action_spaces = {name: first.action_space(key) for name, key in keys.items()}
        self.render_fps = getattr(first, "metadata", {}).get("render_fps") or self.render_fps
        self.layout = layout = Layout.of(self)
        row_bytes = 4 * layout.width("features") + layout.width("pixels")
        row_bytes += 5 * layout.width("actions")
        if (size := HELD_STEPS * self.num_envs * row_bytes) > memory.available():
            raise EnvError(
                f"Stepping {self.num_envs} environments takes {size / 1e9:,.1f} GB, "
                "which is more than is free. Lower env.num_envs, or use smaller spaces."
            )
        self._columns = {
            key: _Columns(
                number, layout[name], *(layout.span(kind, name) for kind in _Columns._fields[2:])
            )
            for number, (name, key) in enumerate(keys.items())
        }
        self._discrete = layout.has_discrete
        self._playing: list[dict[Any, np.ndarray | None]] = [{} for _ in copies]
        self._waiting: list[list[Any]] = [[] for _ in copies]
        self._lingering: list[list[Any]] = [[] for _ in copies]  # have just ended, and are listed
        self._seen: list[set[Any]] = [set() for _ in copies]  # have acted in this episode
        # For each environment: every metric's latest value, by the agent that reported it.
        self._reported: list[dict[str, dict[Any, float]]] = [{} for _ in copies]
        self._numeric = {COST}  # costs that are unknown, and no mere note, if they come as text
        self._state_width, self._unchecked, self._gives_neighbours = 0, True, False
        self.own_state = getattr(first, "own_state", False) is True
        self._in_doubt = getattr(first, "is_guess", False) is True  # until a step has been read
        if state:
            first.reset(seed=example_id)
            self._state_width = len(_state(first))
            self.state_space = spaces.Box(-np.inf, np.inf, (self._state_width,), np.float32)

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        rows = self._blank_rows(len(indices))
        for row, (index, seed) in enumerate(zip(indices, seeds, strict=True)):
            env, _last_to_reset[self._instances[index]] = self.copies[index], self
            self._reported[index], self._waiting[index], self._lingering[index] = {}, [], []
            self._seen[index].clear()
            try:
                seen, infos = env.reset(seed=int(seed))
                self._playing[index] = self._write(rows, row, env, env.agents, [], seen, infos)
            except EnvError as error:
                raise self._explained(error) from error.__cause__
        if self._unchecked and rows.unmasked is not None:
            self._unchecked = False
            if rows.unmasked.all():
                for layer in layers(self.copies[indices[0]].unwrapped, held_too=True):
                    self._watch.members(layer, self.agents[0])
        return rows

    def step(self, actions: np.ndarray) -> Step:
        if any(_last_to_reset.get(x) is not self for x in compress(self._instances, self._playing)):
            raise EnvError(SAME_OBJECT)
        shape = (self.num_envs, len(self.agents))
        rows = self._blank_rows(self.num_envs)
        step = Step(rows, np.zeros(shape), np.zeros(shape, bool), np.zeros(shape, bool))
        try:
            for row in range(self.num_envs):
                self._step_one(row, actions[row], step)
        except EnvError as error:
            raise self._explained(error) from error.__cause__
        step.findings, self._in_doubt = self._watch.end_step(), False
        return step

    def give_neighbours(self) -> None:
        self._gives_neighbours = True

    def render(self) -> np.ndarray | None:
        try:
            frame = self.copies[0].render()
        except NotImplementedError:
            return None
        return frame if isinstance(frame, np.ndarray) else None

    def close(self) -> None:
        for env in self.copies:
            with suppress(SystemExit):  # its status would replace the command's
                env.close()

    def _blank_rows(self, count: int) -> Observation:
        rows = blank_rows(self.layout, count, self._state_width)
        if self._gives_neighbours:
            rows.neighbours = np.ones((count, len(self.agents), len(self.agents)), bool)
        return rows

    def _write_neighbours(self, hears: np.ndarray, key: Any, info: Any) -> None:
        if (names := named_neighbours(key, info)) is not None:
            for name in (name for name in names if name not in self.layout.index):
                raise EnvError(f"infos[{key!r}]['{NEIGHBOURS}'] has '{name}', who is no agent.")
            hears[:] = False
            hears[[self.layout.index[name] for name in names]] = True

    def _explained(self, error: EnvError) -> EnvError:
        """It may follow a convention that we do not know."""
        return EnvError(f"{error} {sketch(self.copies[0].unwrapped)}") if self._in_doubt else error

    def _step_one(self, row: int, action: np.ndarray, step: Step) -> None:
        env, acted, columns = self.copies[row], self._playing[row], self._columns
        chosen = {
            key: columns[key].agent.action.decode(action[columns[key].actions], fixed_on)
            for key, fixed_on in acted.items()
        }
        observations, rewards, terminated, truncated, infos = env.step(chosen)
        listed = env.agents
        playing = [k for k in listed if not (terminated.get(k) or truncated.get(k))]
        present, self._waiting[row], cut_off = [*acted, *self._waiting[row]], [], []
        self._seen[row].update(acted)
        for key, info in infos.items():
            if (cost := cost_of(info)) is not None and key in columns:
                has_left = key in self._seen[row] and key not in present and key not in playing
                if rewards.get(key) or not has_left:  # else its info may only be left over
                    self._charge(step, row, key, cost)
        for key in present:
            if key not in rewards and key in acted:
                self._watch.note("no reward", key)
            if key in playing:
                continue
            ended, cut = terminated.get(key), truncated.get(key)
            if playing and not (ended or cut):
                self._waiting[row].append(key)
                step.observation.present[row, columns[key].number] = True  # type: ignore[index]
            elif cut and not ended and key in observations:  # else nothing to bootstrap from
                step.truncated[row, columns[key].number] = True
                cut_off.append(key)
            else:
                step.terminated[row, columns[key].number] = True
                if not ended and (cut or key in acted):
                    self._watch.note("no last observation" if cut else "no flag", key)
            if (ended or cut) and key in listed:
                self._watch.note("stays", key)
            if info := infos.get(key):
                for name, value in _metrics(info).items():
                    self._reported[row].setdefault(name, {})[key] = value
        for key, reward in rewards.items():
            step.rewards[row, columns[key].number] = reward
            if reward and key in self._seen[row] and key not in present and key not in playing:
                self._watch.note("late reward", key)
        for key in self._lingering[row]:
            if key in playing:
                self._watch.note("back at once", key)
        self._lingering[row] = (
            [key for key in listed if key in acted and key not in playing]
            if len(playing) < len(listed)
            else []
        )
        self._playing[row] = self._write(
            step.observation, row, env, playing, cut_off, observations, infos
        )
        if not playing and getattr(env, "goes_on", False) is True:
            step.observation.paused[row] = True  # type: ignore[index]
        elif not playing:
            for name, values in self._reported[row].items():
                column = step.metrics.setdefault(name, np.full(self.num_envs, np.nan))
                column[row] = sum(values.values()) / len(values)

    def _charge(self, step: Step, row: int, key: Any, cost: Any) -> None:
        for name, value in named(cost).items():
            if isinstance(value, str):
                self._watch.note("unread cost", key, what=name, value=value)
                if name not in self._numeric:
                    continue
                value = math.nan
            self._numeric.add(name)
            if name not in step.costs:
                step.costs[name] = np.zeros(step.rewards.shape)
            step.costs[name][row, self._columns[key].number] = value

    def _write(
        self,
        rows: Observation,
        row: int,
        env: ParallelEnv,
        playing: list,
        cut_off: list,
        observations: dict,
        infos: dict,
    ) -> dict[Any, np.ndarray | None]:
        """Returns, for each agent that acts next, the bits that its mask fixes at 1."""
        acting = dict.fromkeys(playing)
        for key in [*playing, *cut_off]:
            if key not in self._columns:
                raise EnvError(
                    f"'{key}' is in env.agents, so add it to possible_agents. {UNLISTED}"
                )
            if key not in observations:
                raise EnvError(f"'{key}' is in env.agents, so return an observation for it.")
            number, agent, features, pixels, actions = self._columns[key]
            image = None if rows.pixels is None else rows.pixels[row, pixels]
            agent.observation.encode(observations[key], rows.features[row, features], image)
            if agent.observation.lossy:
                self._watch.precision(agent.observation, observations[key], image)
            mask = agent.mask(observations[key], infos.get(key))
            if mask is not None and rows.masks is not None and rows.unmasked is not None:
                rows.masks[row, actions], rows.unmasked[row, number] = mask.allowed, False
            if rows.neighbours is not None:
                self._write_neighbours(rows.neighbours[row, number], key, infos.get(key))
            if key in acting:
                rows.acting[row, number], acting[key] = True, mask and mask.fixed_on
                if self._discrete:
                    self._watch.mask(agent, mask, observations[key], infos.get(key))
        if rows.state is not None:
            # Some have none once all have ended, and then no value is bootstrapped from it.
            with nullcontext() if playing or cut_off else suppress(Exception):
                rows.state[row] = _state(env)
        return acting


def _metrics(info: Any) -> dict[str, float]:
    """The numbers in an agent's `info["metrics"]`. None is NaN."""
    metrics = info.get("metrics")
    numbers = {}
    for name, value in metrics.items() if isinstance(metrics, Mapping) else ():
        # item() unwraps NumPy's and torch's numbers, and arrays of one.
        if hasattr(value, "item") and math.prod(value.shape) == 1:
            value = value.item()
        if isinstance(value, int | float | None):
            numbers[str(name)] = math.nan if value is None else float(value)
    return numbers


def _state(env: ParallelEnv) -> np.ndarray:
    try:
        return np.asarray(env.state(), np.float32).ravel()
    except (NotImplementedError, AttributeError, TypeError) as error:
        raise EnvError("agent.critic_state=true needs an environment with state().") from error
