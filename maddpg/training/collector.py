"""Stepping the environments, and bringing them back to where a checkpoint left them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from maddpg.acting.behaviour import JointBehaviour
from maddpg.acting.exploration import NoisyExpert
from maddpg.acting.script import Rule, Scripted
from maddpg.core.errors import EnvError
from maddpg.core.text import printable
from maddpg.data.trajectory import Trajectory, Transition
from maddpg.envs import episodes
from maddpg.envs.config import Scenarios
from maddpg.envs.contract import TWO_MASKS
from maddpg.envs.costs import Meter
from maddpg.envs.factory import blame_env
from maddpg.envs.messages import Channel
from maddpg.envs.protocol import CONSECUTIVE, BatchedEnv, Observation, Severity, Step
from maddpg.envs.scenarios import training_ids
from maddpg.envs.tensors import WIDE, OnHost, clone, is_tensor, like, on_host, to_numpy
from maddpg.evaluation.repeats import Starts
from maddpg.learning.context import Context
from maddpg.settings.config import Config


class Collector:
    """If the environment raises, the state here is still whole and can be saved."""

    def __init__(
        self,
        env: BatchedEnv,
        config: Config,
        context: Context,
        example: Observation,
        payers: np.ndarray,
        rule: Rule | None,
    ) -> None:
        """`payers` are the agents whose costs count, and `rule` gives the expert's actions."""
        self.meter, self.rule, layout = Meter(config.env.limits, payers), rule, context.layout
        self.demonstration: NoisyExpert | None = None  # while the rule plays for the learners
        self.layout, self.progress, self.seed = layout, context.progress, config.seed
        self.joint_behaviour = JointBehaviour(
            context.behaviours, layout, env.num_envs, context.device
        )
        num_envs, agents = env.num_envs, len(layout.names)
        self.env, self.current = env, episodes.copy_of(on_host(example, but=WIDE))
        self.has_neighbours = np.zeros(1, bool)  # some agent could not hear some teammate
        self.salts: np.ndarray | None = None  # of the lost messages
        if losses := self.joint_behaviour.message_losses:
            channel: Any = Channel(env, losses)
            self.env, self.has_neighbours = channel, channel.has_neighbours
            self.salts = channel.salts
            self.current.neighbours = np.zeros((num_envs, agents, agents), bool)
            context.replay.keep_neighbours()
        self._simulator = OnHost(self.env, but=WIDE, example=example)
        self._abandon(np.ones(num_envs, bool))
        self.started = np.zeros(1, np.int64)
        self.log = log = episodes.EpisodeLog(layout, num_envs, is_tensor(example.features))
        self.lengths, self.history = log.lengths, log.history
        ensembles = "member_draws" in context.replay.tables
        self.member_draws = np.zeros((num_envs, agents), np.int32) if ensembles else None
        # Actions that were chosen before a save are played when the run resumes.
        blank = np.zeros((num_envs, layout.width("actions")), np.float32)
        self.actions = like(blank, example.features)
        self.played = self.actions * np.nan  # those in the environment's units
        self.chosen = np.zeros(1, bool)
        self.scenarios, self.starts, self.logged_starts = config.env.scenarios, Starts(), Starts()
        self._owners = layout.owners("actions")
        seen = {n for each in context.behaviours if each.predictable for n in each.names}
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
        """`steps` in each environment, and the (episodes, agents) returns of those that ended."""
        if steps == 1:
            transition, ended = self._step()
            return [transition], ended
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
        scripts = [
            each.rule for each in self.joint_behaviour.behaviours if isinstance(each, Scripted)
        ]
        rules = [rule for rule in (*scripts, self.rule) if rule and rule.remembers]

        def remind(started: np.ndarray, seen: Observation, is_last: bool) -> None:
            for rule in rules:  # an instance is not saved, so it lives its episode again
                rule.start_episodes(started)
                if not is_last or (self.chosen[0] and rule in scripts):
                    rule.expert_actions(seen)

        try:
            with blame_env("while episodes were restored"):
                restored = self.log.replay(OnHost(self.env), self.current, remind)
        except EnvError:  # such as an action that is no longer legal
            restored = np.zeros_like(kept)
        self._abandon(~restored)
        self.chosen &= (restored == unfinished).all()
        if self.chosen[0] and np.isnan(to_numpy(self.played)).all():  # older checkpoints lack them
            self.played[:] = self.joint_behaviour.in_env_units(self.actions)
        return int((unfinished & kept & ~restored).sum())

    def state(self) -> dict:
        own = ("started", "member_draws", "actions", "chosen", "with_mask", "without_mask")
        arrays = {name: getattr(self, name) for name in (*own, "strict", "two_masks", "played")}
        arrays |= {"starts": self.starts.sums, "logged_starts": self.logged_starts.sums}
        arrays |= {name: getattr(self.log, name) for name in ("seeds", "lengths", "returns")}
        arrays |= self.meter.state() | {"has_neighbours": self.has_neighbours, "salts": self.salts}
        return arrays | {"progress": self.progress, "current": vars(self.current)}

    def _step(self) -> tuple[Transition, np.ndarray]:
        self.start_episodes()
        current, progress = self.current, self.progress
        expert_actions = self.rule.expert_actions(on_host(current)) if self.rule else None
        self.choose(expert_actions)
        when = f"at step {progress.steps + 1}"
        with blame_env(f"in step() {when}"):
            step = self._simulator.step(clone(self.played))
        episodes.check_step(self.layout, step, when)
        costs = self.meter.read(step)
        self._note_findings(step)
        self.note_masks(step.observation)

        # An environment may reuse its arrays.
        self.current, self.chosen[0] = episodes.copy_of(step.observation), False
        rewards, terminated = np.array(step.rewards), np.array(step.terminated)
        step = Step(self.current, rewards, terminated, np.array(step.truncated))
        counted = current.acting.take(self._owners, 1) & self.seen_actions
        actions = self.actions * like(counted, self.actions)
        members = None if self.member_draws is None else self.member_draws.copy()
        transition = Transition(
            current, self.lengths.copy(), members, actions, step, costs, expert_actions
        )
        self.log.add(self.played, step.rewards)
        if len(ended := self.current.over.nonzero()[0]):
            cut_off = np.asarray(step.truncated[ended].any(1))
            for episode in zip(self.lengths[ended].tolist(), cut_off.tolist(), strict=True):
                progress.count_episode(*episode)
        progress.steps += self.env.num_envs
        return transition, self.log.returns.take(ended, 0)

    def start_episodes(self) -> None:
        """In the environments whose episodes are over."""
        if not self.progress.steps:
            self.strict[0] = True
        if len(idle := self.current.over.nonzero()[0]):
            self._start_episodes(idle)

    def choose(self, expert_actions: np.ndarray | None = None) -> None:
        """The actions of the next step, unless those are chosen already."""
        if self.chosen[0]:
            return
        actions = self.joint_behaviour.act(self.current, self.member_draws)
        if self.demonstration and expert_actions is not None:
            actions = to_numpy(actions)
            self.demonstration.apply(expert_actions, to_numpy(self.current.masks), actions)
        self.actions[:] = like(actions, self.actions)
        self.played[:], self.chosen[0] = self.joint_behaviour.in_env_units(self.actions), True

    def _note_findings(self, step: Step) -> None:
        for kind, (message, severity) in step.findings.items():
            if severity == Severity.FATAL and self.strict[0]:
                raise EnvError(printable(message))
            if severity > Severity.HARMLESS and kind not in self.findings:
                self.findings[kind] = printable(message)
            self.two_masks |= kind == TWO_MASKS

    def note_masks(self, seen: Observation) -> None:
        if seen.unmasked is None:
            noted = self.without_mask if seen.masks is None else self.with_mask
            noted |= seen.acting.any(0)
        else:
            self.with_mask |= (seen.acting > seen.unmasked).any(0)
            self.without_mask |= (seen.acting & seen.unmasked).any(0)

    def _abandon(self, envs: np.ndarray) -> None:
        """Environments where nobody is present are reset before the next step."""
        self.current.acting[envs] = False
        for flags in (x for x in (self.current.present, self.current.paused) if x is not None):
            flags[envs] = False

    def _start_episodes(self, envs: np.ndarray) -> None:
        numbers = self.started[0] + np.arange(len(envs))
        # A run from an older checkpoint goes on with the kind of seeds that it began with.
        consecutive = self.env.consecutive_seeds and (
            not self.started[0] or self.log.seeds[0] >= CONSECUTIVE
        )
        seeds = training_ids(self.scenarios, self.seed, numbers, consecutive)
        if self.salts is not None and self.scenarios.train:
            self.salts[envs] = training_ids(Scenarios(), self.seed, numbers, False)
        with blame_env(f"in reset() at step {self.progress.steps}"):
            first = self._simulator.reset(envs, seeds)
        episodes.check_finite(self.layout, first, None, f"at step {self.progress.steps}")
        self.note_masks(first)
        self.starts.add(first)
        self.current = episodes.copy_of(self.current)  # the latest transition holds it too
        episodes.splice(self.current, envs, first)
        if self.member_draws is not None:
            self.member_draws[envs] = episodes.member_draws(seeds, len(self.layout.names))
        self.log.start(envs, seeds)
        self.started += len(envs)
        self.joint_behaviour.start_episodes(envs)
        if self.rule:
            self.rule.start_episodes(envs)
