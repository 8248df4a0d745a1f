"""Stepping the environments, and bringing them back to where a checkpoint left them."""

from collections.abc import Sequence

import numpy as np

from maddpg.acting.behaviour import LineUp
from maddpg.acting.exploration import Slips
from maddpg.acting.script import Rule, Scripted
from maddpg.core.errors import EnvError
from maddpg.core.schedules import Progress
from maddpg.core.spaces.layout import Layout
from maddpg.core.text import printable
from maddpg.data.trajectory import Trajectory, Transition
from maddpg.envs import episodes
from maddpg.envs.config import Scenarios
from maddpg.envs.contract import TWO_MASKS
from maddpg.envs.costs import Meter
from maddpg.envs.factory import blame_env
from maddpg.envs.protocol import BatchedEnv, Observation, Severity, Step
from maddpg.envs.scenarios import episode_ids
from maddpg.evaluation.repeats import Starts


class Collector:
    """If the environment raises, the state here is still whole and can be saved."""

    def __init__(
        self,
        env: BatchedEnv,
        line_up: LineUp,
        example: Observation,
        progress: Progress,
        seed: int,
        scenarios: Scenarios,
        ensembles: bool,
        meter: Meter,
        rule: Rule | None,
    ) -> None:
        self.meter, self.rule = meter, rule
        self.lesson: Slips | None = None  # while the rule plays for the learners
        self.env, self.line_up, self.progress, self.seed = env, line_up, progress, seed
        self.layout = layout = Layout.of(env)
        copies, agents = env.num_envs, len(layout.names)
        self.current = episodes.copy_of(example)
        self._abandon(np.ones(copies, bool))
        self.started = np.zeros(1, np.int64)
        self.log = log = episodes.EpisodeLog(layout, copies)
        self.lengths, self.history = log.lengths, log.history
        self.member_draws = np.zeros((copies, agents), np.int32) if ensembles else None
        # Actions that were chosen for a step that then failed are played when the run resumes.
        self.actions = np.zeros((copies, layout.width("actions")), np.float32)
        self.played = np.full_like(self.actions, np.nan)  # those in the environment's units
        self.chosen = np.zeros(1, bool)
        self.scenarios, self.starts, self.logged_starts = scenarios, Starts(), Starts()
        self._owners = layout.owners("actions")
        seen = {n for each in line_up.behaviours if each.predictable for n in each.names}
        self.seen_actions = np.array([name in seen for name in layout.names])[self._owners]
        self.with_mask, self.without_mask = np.zeros((2, agents), bool)  # was ever asked to act so
        self.two_masks = np.zeros(1, bool)  # infos have forbidden more than observations
        self.findings: dict[str, str] = {}  # kind -> what the user should know
        # False in a run from an older checkpoint, which goes on reading its environment as it did.
        self.strict = np.zeros(1, bool)

    @property
    def masked(self) -> np.ndarray:
        """(agents,) bool: who has been given a mask whenever it had to act."""
        discrete = [not agent.action.continuous.all() for agent in self.layout.agents]
        return self.with_mask & ~self.without_mask & discrete

    def collect(self, steps: int = 1) -> tuple[Trajectory, np.ndarray]:
        """`steps` in every copy, and the (episodes, agents) returns of the episodes that ended."""
        trajectory, finished = zip(*(self._step() for _ in range(steps)), strict=True)
        return list(trajectory), np.concatenate(finished)

    def restore_episodes(self, history: Sequence[np.ndarray]) -> int:
        """Bring the environments back to `current` by replaying each episode from its seed.

        Returns how many episodes came out differently. Those start afresh, as do any too long.
        """
        self.log.load(history)
        unfinished, kept = ~self.current.over, self.log.kept
        if too_long := (unfinished & ~kept).sum():
            self.findings["long episodes"] = (
                f"{too_long} unfinished episodes were too long for their actions to be kept "
                f"({self.history.maxlen:,} steps at most), so they start afresh on resuming."
            )
        seated = [each.rule for each in self.line_up.behaviours if isinstance(each, Scripted)]
        rules = [rule for rule in (*seated, self.rule) if rule and rule.remembers]

        def remind(started: np.ndarray, seen: Observation, is_last: bool) -> None:
            for rule in rules:  # an instance is not saved, so it lives its episode again
                rule.start_episodes(started)
                if not is_last or (self.chosen[0] and rule in seated):
                    rule.advise(seen)

        try:
            with blame_env("while episodes were restored"):
                restored = self.log.replay(self.env, self.current, remind)
        except EnvError:  # such as an action that is no longer legal
            restored = np.zeros_like(kept)
        self._abandon(~restored)
        self.chosen &= (restored == unfinished).all()
        return int((unfinished & kept & ~restored).sum())

    def state(self) -> dict:
        own = ("started", "member_draws", "actions", "chosen", "with_mask", "without_mask")
        arrays = {name: getattr(self, name) for name in (*own, "strict", "two_masks", "played")}
        arrays |= {"starts": self.starts.sums, "logged_starts": self.logged_starts.sums}
        arrays |= {name: getattr(self.log, name) for name in ("seeds", "lengths", "returns")}
        arrays |= self.meter.state()
        return arrays | {"progress": self.progress, "current": vars(self.current)}

    def _step(self) -> tuple[Transition, np.ndarray]:
        current, progress = self.current, self.progress
        self.strict |= progress.steps == 0
        if len(idle := np.flatnonzero(current.over)):
            self._start_episodes(idle)
        expert_actions = self.rule.advise(current) if self.rule else None
        if not self.chosen[0]:
            self.actions[:] = self.line_up.act(current, self.member_draws)
            if self.lesson and expert_actions is not None:
                self.lesson.apply(expert_actions, current.masks, self.actions)
            self.chosen[0], self.played[:] = True, np.nan
        played = np.where(
            np.isnan(self.played), self.line_up.in_env_units(self.actions), self.played
        )
        self.played[:] = played
        with blame_env(f"in step() at step {progress.steps + 1}"):
            step = self.env.step(played.copy())
        episodes.check_step(self.layout, step, f"at step {progress.steps + 1}")
        costs = self.meter.read(step)
        for kind, (message, severity) in step.findings.items():
            if severity == Severity.FATAL and self.strict[0]:
                raise EnvError(printable(message))
            if severity > Severity.HARMLESS and kind not in self.findings:
                self.findings[kind] = printable(message)
        self.note_masks(step.observation)
        self.two_masks |= TWO_MASKS in step.findings

        # An environment may reuse its arrays, and the next reset changes `self.current`.
        self.current, self.chosen[0] = episodes.copy_of(step.observation), False
        rewards, terminated, truncated = map(
            np.array, (step.rewards, step.terminated, step.truncated)
        )
        step = Step(episodes.copy_of(step.observation), rewards, terminated, truncated)
        actions = self.actions * (current.acting[:, self._owners] & self.seen_actions)
        draws = None if self.member_draws is None else self.member_draws.copy()
        transition = Transition(
            current, self.lengths.copy(), draws, actions, step, costs, expert_actions
        )
        self.log.add(played, step.rewards)
        finished = self.log.returns[over := self.current.over]
        for length, was_cut in zip(self.lengths[over], truncated.any(1)[over], strict=True):
            progress.count_episode(int(length), bool(was_cut))
        progress.steps += self.env.num_envs
        return transition, finished

    def note_masks(self, seen: Observation) -> None:
        lacking = seen.masks is None if seen.unmasked is None else seen.unmasked
        self.with_mask |= (seen.acting & np.logical_not(lacking)).any(0)
        self.without_mask |= (seen.acting & lacking).any(0)

    def _abandon(self, copies: np.ndarray) -> None:
        """Copies where nobody is present are reset before the next step."""
        self.current.acting[copies] = False
        for flags in (x for x in (self.current.present, self.current.paused) if x is not None):
            flags[copies] = False

    def _start_episodes(self, copies: np.ndarray) -> None:
        numbers = self.started[0] + np.arange(len(copies))
        seeds = episode_ids(self.scenarios, self.seed, "train", numbers)
        with blame_env(f"in reset() at step {self.progress.steps}"):
            first = self.env.reset(copies, seeds)
        episodes.check_finite(self.layout, first, None, f"at step {self.progress.steps}")
        self.note_masks(first)
        self.starts.add(first)
        episodes.splice(self.current, copies, first)
        if self.member_draws is not None:
            self.member_draws[copies] = episodes.member_draws(seeds, len(self.layout.names))
        self.log.start(copies, seeds)
        self.started += len(copies)
        self.line_up.start_episodes(copies)
        if self.rule:
            self.rule.start_episodes(copies)
