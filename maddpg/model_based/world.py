"""A model with what keeps it honest: its fitting, its tests, and the horizon that they allow."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.learning.optimizer import Optimizer
from maddpg.learning.settings import Settings
from maddpg.model_based import windows
from maddpg.model_based.dynamics import Dynamics, Rows
from maddpg.model_based.exogenous import Experiments, with_driven
from maddpg.model_based.regressor import MEMBERS
from maddpg.model_based.support import LoggedBands, Range
from maddpg.model_based.unroll import Unrolled

RATE, BATCH, BATCHES_AT_ONCE = 4e-3, 128, 16
FIRST_FITS, LATER_FITS = 1000, 200  # updates, once the units have been measured
MOST_FITS_A_STEP = 4
MEASURED_STEPS, RECENT_SHARE, FEWEST_RECENT = 8192, 0.3, 1000
HELD_OUT_EVERY, HELD_OUT_STEPS = 10, 16  # one such stretch in so many is never fitted
LEAST_EFFECT = 0.08  # a correlation with the noise, from which a feature is controlled
MISSED_EFFECT = 0.35  # one of the model's later errors, from which it is no use
SHORTEST, LONGEST = 16, 96  # horizons. A shorter one would not pay for the model
# The members' variance, as a share of a feature's own. A model must do better to come into use.
MOST_DISAGREEMENT, FIRST_DISAGREEMENT = 0.1, 0.02
TEST_WINDOWS, TEST_NOISE = 64, 0.1


class World:
    def __init__(self, learner: Any) -> None:
        context, own = learner.context, learner.agent_groups.names
        self.learner, self.replay = learner, learner.replay
        self.seed = context.rng.bit_generator.seed_seq.entropy
        names = [*own, *(name for name in context.layout.names if name not in own)]
        generator = torch.Generator().manual_seed(int(self.rng().integers(2**62)))
        self.model = Dynamics(context.layout, names, len(context.limits), generator, learner.device)
        paid = learner.rule.team if learner.as_team else learner.rule.learners
        self.model.counted[:, 0] = torch.isin(self.model.agents, self.replay.send(paid))
        self.optimizer = Optimizer(self.model, Settings(adam_decay=0.99), "model", RATE)
        self.experiments, self.range = Experiments(self.replay, self.model), Range(self.model)
        self.measured = np.zeros(1, np.int64)  # the rows that had been written then
        self.responds = np.zeros(1, bool)  # something follows the noise, and the model has it all
        self.errors = np.full(2, np.nan)  # of held-out features and rewards
        self._bands: LoggedBands | None = None

    def rng(self) -> np.random.Generator:
        """Its own, so that a run whose horizon stays 0 is MADDPG's to the bit."""
        return np.random.default_rng([self.seed, self.learner.updates[0]])

    def review(self, rng: np.random.Generator, fits: int) -> int:
        """Bring the model up to date, with at least so many `fits`. Returns the horizon."""
        self.experiments.note(self.learner.nets.actor)
        is_new = self.replay.written[0] >= 2 * self.measured[0]
        steps = self._read(self.replay.uniform(MEASURED_STEPS, rng))
        if is_new:
            fits = max(fits, LATER_FITS if self.measured[0] else FIRST_FITS)
            self.measured[0] = self.replay.written[0]
            self.model.measure(steps)
            tested = self.model.read(self._read(self.experiments.steps()))
            self.responds[0] = self._find_controlled(tested)
        self.range.measure(self.model.read(steps))
        self.fit(min(fits, MOST_FITS_A_STEP * len(self.replay)), 1, rng)
        if is_new and self.responds[0]:
            self.responds[0] = not self._misses_an_effect(tested)
        return min(self._trusted_steps(rng), self._longest()) if self.responds[0] else 0

    def fit(self, updates: int, rate_scale: float, rng: np.random.Generator) -> None:
        """Each member gets batches of its own, half of them from recent steps."""
        model, optimizer = self.model, self.optimizer
        rate = model.flat.new_tensor(RATE * rate_scale)
        recent = self.learner.context.progress.steps and self.recent_rows()
        for done in range(0, updates, BATCHES_AT_ONCE):
            count = min(BATCHES_AT_ONCE, updates - done)
            halves = (self._sample(count * MEMBERS * BATCH // 2, rng, x) for x in (0, recent))
            rows = model.read(self._read(np.column_stack([*halves])))
            for batch in map(Rows, *(x.chunk(count, 1) for x in rows)):
                weights = [*model.trainable.values()]
                gradients = torch.autograd.grad(model.loss(batch), weights, materialize_grads=True)
                after = optimizer.step(optimizer.weights, model.join(iter(gradients)), rate)
                torch._foreach_copy_(optimizer.weights, after)

    def recent_rows(self) -> int:
        """How many of the latest rows count as recent. The very last have no step yet."""
        return max(int(RECENT_SHARE * len(self.replay)), FEWEST_RECENT, 4 * len(self.replay.latest))

    def unroll(self, stretches: windows.Windows) -> Unrolled:
        return Unrolled(self.model, self.replay, stretches, self.learner.rule)

    def excess(self, imagined: Rows) -> Tensor:
        """(N, R): how far beyond the data these steps are."""
        if self.learner.context.progress.steps:
            return self.range.excess(self.model.of_moving(imagined.next_features))
        if self._bands is None:  # they follow from the log alone, so a checkpoint needs none
            rows = self.replay.uniform(MEASURED_STEPS, np.random.default_rng(self.seed))
            self._bands = LoggedBands(self.model, self.model.read(self._read(rows)))
        return self._bands.excess(imagined)

    def state(self) -> dict:
        own = {name: getattr(self, name) for name in ("measured", "responds", "errors")}
        model = {"live": self.model.state(), "optimizer": self.optimizer.state()}
        return own | model | self.experiments.state() | {"range": self.range.all}

    def _longest(self) -> int:
        """Short windows give more gradients, which actors that start from nothing need."""
        context, progress = self.learner.context, self.learner.context.progress
        share = 1 if context.warm_start else max(1 / 4, progress.share**2)
        episode = progress.time_limit or (not progress.lengths_vary and progress.first_length)
        return min(round(LONGEST * share), episode or LONGEST)

    def _read(self, rows: np.ndarray) -> windows.Steps:
        return self.model.filled(windows.read_steps(self.replay, rows, self.learner.rule))

    def _sample(
        self, count: int, rng: np.random.Generator, latest: int = 0, held_out: bool = False
    ) -> np.ndarray:
        latest = latest and max(latest, 4 * len(self.replay.latest))  # the last have no step yet
        rows = self.replay.uniform((HELD_OUT_EVERY if held_out else 2) * count, rng, latest)
        stretch = rows // (HELD_OUT_STEPS * len(self.replay.latest))
        wanted = rows[(stretch % HELD_OUT_EVERY == 1) == held_out]
        return np.resize(wanted if len(wanted) else rows, count)

    @torch.no_grad()
    def _find_controlled(self, rows: Rows) -> bool:
        """Returns whether anything follows the actions, if only a reward."""
        model = self.model
        rewards = (rows.rewards - model.reward_mean) / model.reward_std
        results = torch.cat([rows.next_features, rewards[..., None]], 2)
        effects = self.experiments.effects(rows.features, rows.acting, results)
        follows = effects.amax(1, keepdim=True) > LEAST_EFFECT
        model.controlled[follows[..., :-1]] = 1
        each = zip(model.controlled, rows.features, rows.next_features, strict=True)
        for controlled, now, after in each:
            controlled[0] = with_driven(controlled[0] > 0, now, after)
        return bool(follows.any() or model.controlled.any())

    @torch.no_grad()
    def _misses_an_effect(self, rows: Rows) -> bool:
        """As when an order is under way, and no observation shows it."""
        count = rows.acting.shape[1]
        rows = Rows(*(torch.cat([x, x[:, : -count % MEMBERS]], 1) for x in rows))
        features, rewards, *_ = self.model.errors(rows)
        errors = torch.cat([features, rewards[..., None]], 2)
        effects = self.experiments.effects(rows.features, rows.acting, errors)[:, 1:]
        # With no controlled feature to carry it, the model has none of a late effect.
        least = MISSED_EFFECT if self.model.controlled.any() else LEAST_EFFECT
        # An error that is tiny is of no harm, however well it correlates.
        return bool(((effects > least) & (errors.std(1, keepdim=True) > 0.1)).any())

    @torch.no_grad()
    def _trusted_steps(self, rng: np.random.Generator) -> int:
        """For how long the members agree on what other actions would do, from held-out steps."""
        model, replay = self.model, self.replay
        starts = self._sample(TEST_WINDOWS * MEMBERS * 4, rng, len(replay) // 2, held_out=True)
        features, rewards, *_ = model.errors(model.read(self._read(starts)))
        counted = model.controlled.sum().clamp(min=1)
        self.errors[:] = (
            (features.square().mean(1).sum() / counted).item(),
            rewards.square().mean().item(),
        )
        run = self.unroll(
            windows.following(replay, np.tile(starts[:TEST_WINDOWS], MEMBERS), LONGEST)
        )
        agents, width = model.actions.shape
        noise = TEST_NOISE * rng.standard_normal((run.length, agents, TEST_WINDOWS, width), "f4")
        run.play(self.learner.nets.actor, replay.send(np.tile(noise, (MEMBERS, 1))), self.range)
        variances = run.shifts.unflatten(2, (MEMBERS, -1)).var(2).sum((1, 3)) / counted
        counts = run.counts[:, 0, :TEST_WINDOWS]
        disagreement = (variances.clamp(max=1) * counts).sum(1) / counts.sum(1)
        failed = (~(disagreement < MOST_DISAGREEMENT)).nonzero()
        steps = int(failed[0]) if len(failed) else LONGEST
        proven = self.learner.horizon or disagreement[:SHORTEST].max() < FIRST_DISAGREEMENT
        if steps < SHORTEST or not proven:
            return 0
        # A longer horizon than such short episodes would only leave fewer windows in a batch.
        return run.length if run.length < SHORTEST else steps
