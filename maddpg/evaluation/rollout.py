"""Playing episodes without exploration."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maddpg.acting.behaviour import JointBehaviour
from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import Seats, behaviours_of
from maddpg.acting.script import Rule
from maddpg.core.spaces.layout import Layout
from maddpg.envs.episodes import check_finite, copy_of, member_draws, splice
from maddpg.envs.factory import blame_env
from maddpg.envs.messages import Channel
from maddpg.envs.protocol import BatchedEnv, Finding, Observation, Severity
from maddpg.envs.tensors import OnHost
from maddpg.evaluation.config import MAX_STEPS
from maddpg.evaluation.record import Recorder
from maddpg.evaluation.repeats import Courses
from maddpg.networks.network import CPU


class Enough(Exception):
    """What an `on_step` raises to get out of `play`."""


@dataclass
class Episodes:
    """Every array has a row for each episode."""

    returns: np.ndarray  # (episodes, agents), undiscounted
    lengths: np.ndarray
    cut: np.ndarray  # bool: it had not ended by `max_steps`
    starts: np.ndarray  # as `repeats.summed` gives the first observation
    units: np.ndarray  # equal for episodes that count once
    moves: np.ndarray  # (episodes, 2): those of saved policies, and how many were unfamiliar
    metrics: dict[str, np.ndarray] = field(default_factory=dict)  # NaN where one gave none
    costs: dict[str, np.ndarray] = field(default_factory=dict)  # (episodes, agents) each
    warnings: dict[str, str] = field(default_factory=dict)  # the environment's faults, by kind

    @property
    def cut_off(self) -> int:
        return int(self.cut.sum())

    @property
    def distinct(self) -> int:
        return len(np.unique(self.units))

    def spent(self, members: Sequence[int], limits: Iterable[str]) -> dict[str, np.ndarray]:
        """(episodes,) for each of a team's costs, and for each metric among the `limits`."""
        spent = {name: self.metrics[name] for name in limits if name in self.metrics}
        return spent | {name: costs[:, members].sum(1) for name, costs in self.costs.items()}

    @staticmethod
    def joined(parts: Sequence["Episodes"]) -> "Episodes":
        """One after another, with each part as one unit."""
        own: dict[str, Any] = {
            key: np.concatenate([getattr(part, key) for part in parts])
            for key in ("returns", "lengths", "cut", "starts", "moves")
        }
        own["units"] = np.repeat(np.arange(len(parts)), [len(part.cut) for part in parts])
        for key, blank in (
            ("metrics", lambda p: p.lengths * np.nan),
            ("costs", lambda p: 0 * p.returns),
        ):
            names = dict.fromkeys(name for part in parts for name in getattr(part, key))
            own[key] = {
                name: np.concatenate([getattr(p, key).get(name, blank(p)) for p in parts])
                for name in names
            }
        return Episodes(**own)


@dataclass
class Takeover:
    """A rule that plays for `names` in place of their seats, wherever it gives an action."""

    rule: Rule
    names: Sequence[str]
    only_unfamiliar: bool = False


def play(
    env: BatchedEnv,
    seats: Seats,
    ids: np.ndarray,
    max_steps: int = MAX_STEPS,
    on_step: Callable[[], None] = lambda: None,
    takeover: Takeover | None = None,
    recorder: Recorder | None = None,
    count_unfamiliar: bool = False,
) -> Episodes:
    """One episode for each id, every one to its end, so that short ones are not favoured."""
    layout, count = Layout.of(env), len(ids)
    joint_behaviour = JointBehaviour(behaviours_of(seats, layout), layout, env.num_envs, CPU)
    losses = joint_behaviour.message_losses
    simulator = OnHost(Channel(env, losses) if losses else env)  # type: ignore[arg-type]
    draws, owners = member_draws(ids, len(layout.names)), layout.owners("actions")
    falls_back = bool(takeover and takeover.only_unfamiliar)
    taken = np.isin(layout.names, takeover.names if takeover else [])
    trained = np.array([isinstance(seats[name], Policy) for name in layout.names])
    # Environments with nothing left to play write to a spare last entry.
    returns, lengths = np.zeros((count + 1, len(layout.names))), np.zeros(count + 1, int)
    cut, moves, courses = np.zeros(count + 1, bool), np.zeros((count + 1, 2)), Courses(count + 1)
    metrics: dict[str, np.ndarray] = {}
    costs: dict[str, np.ndarray] = {}
    findings: dict[str, Finding] = {}
    playing, started = np.arange(env.num_envs).clip(max=count), env.num_envs
    begun: np.ndarray = np.arange(env.num_envs)
    with blame_env("in reset()"):
        current = copy_of(simulator.reset(begun, ids[playing % count]))
    courses.start(playing, current)
    while True:
        on_step()
        unfamiliar = np.zeros_like(current.acting)
        if count_unfamiliar or falls_back:
            unfamiliar = _unfamiliar(seats, current, layout)
            moves[playing] += np.stack([current.acting & trained, unfamiliar], 1).sum(2)
        shown = copy_of(current) if falls_back else current
        if falls_back:  # the rule answers for a broken sensor
            shown.features[~np.isfinite(shown.features)] = 0
        if falls_back and losses:  # and that agent sends nothing
            shown.neighbours &= ~(unfamiliar & taken)[:, None]
        check_finite(layout, shown, None, "in evaluation")
        actions = joint_behaviour.in_env_units(joint_behaviour.act(shown, draws[playing % count]))
        if takeover:
            takeover.rule.start_episodes(begun)
            answered = ~np.isnan(takeover.rule.expert_actions(current))
            replaced = (taken & (unfamiliar | (not falls_back)))[:, owners] & answered
            actions = np.where(replaced, takeover.rule.exact, actions)
        with blame_env("in step()"):
            step = simulator.step(actions.copy())
        after = shown if falls_back else step.observation
        check_finite(layout, after, step.rewards, "in evaluation")
        findings |= step.findings
        if recorder:
            episodes, times = np.where(playing < count, playing, -1), lengths[playing]
            recorder.add(episodes, times, current, actions, step, times + 1 >= max_steps)
        for name, values in step.costs.items():
            if name not in costs:
                costs[name] = np.zeros_like(returns)
            costs[name][playing] += values
        courses.add(playing, lengths[playing], step)
        current = copy_of(step.observation)
        returns[playing] += step.rewards
        lengths[playing] += 1
        lengths[count] = 0
        begun = np.flatnonzero(current.over | (lengths[playing] >= max_steps))
        if not len(begun):
            continue
        cut[playing[begun]] = ~current.over[begun]
        for name, values in step.metrics.items():
            metrics.setdefault(name, np.full(count + 1, np.nan))[playing[begun]] = values[begun]
        playing[begun] = np.arange(started, started + len(begun)).clip(max=count)
        started += len(begun)
        if (playing == count).all():
            break
        joint_behaviour.start_episodes(begun)
        with blame_env("in reset()"):
            first = simulator.reset(begun, ids[playing[begun] % count])
        splice(current, begun, first)
        courses.start(playing[begun], first)
    units = courses.units(np.column_stack([returns, lengths, *costs.values()])[:-1])
    metrics, costs = ({name: x[:-1] for name, x in each.items()} for each in (metrics, costs))
    rows: Any = [x[:count] for x in (returns, lengths, cut, courses.starts, units, moves)]
    warnings = {kind: x.message for kind, x in findings.items() if x.severity >= Severity.WARNING}
    return Episodes(*rows, metrics=metrics, costs=costs, warnings=warnings)  # type: ignore[misc]


def _unfamiliar(seats: Seats, seen: Observation, layout: Layout) -> np.ndarray:
    """(E, N) bool: who must act on inputs unlike those that its policy was trained on."""
    found = np.zeros_like(seen.acting)
    for policy in {id(p): p for p in seats.values() if isinstance(p, Policy)}.values():
        own = [seats[name] is policy for name in layout.names]
        found |= ~policy._familiar_rows(seen, layout) & own
    return found & seen.acting
