"""Batches of imagined steps, each with the gradient of the return by its actions."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from maddpg.data.batch import Batch, Extras
from maddpg.learning.sources import BatchSource
from maddpg.learning.value_scale import ValueScale
from maddpg.model_based import windows
from maddpg.model_based.regressor import MEMBERS
from maddpg.model_based.unroll import Unrolled, team_actions
from maddpg.model_based.world import World
from maddpg.networks.observations import Observations

GRADIENTS = "action_gradients"  # (B, A) in `extras`, in the critic's units. It marks such a batch
DISTRUST = 3.0  # deviations of a reward, that are paid for going one beyond the data
LONGEST_GRADIENT = 20  # times the median window's: a chaotic one must not drown them
FEWEST_WINDOWS, FADING, OVERFLOW = 8, 24, 1e6


class ModelSource(BatchSource):
    """Its extras also hold "gradient_sizes", which inputs are "exogenous", and "real_features"."""

    def __init__(self, learner: Any) -> None:
        super().__init__(learner)
        self.world, self.horizon = World(learner), np.zeros(1, np.int64)
        self.next_review = np.zeros(1, np.int64)  # the update at which the horizon is chosen again
        self.learners = len(learner.names)  # they come first among the model's agents
        self.gradient_sizes = torch.zeros_like(self.world.experiments.noise[:, :1])

    def sample(self, size: int, rng: np.random.Generator) -> Batch:
        """Of `size` steps, from windows that hold about so many."""
        model, replay, horizon = self.world.model, self.replay, int(self.horizon[0])
        count = MEMBERS * max(size // horizon // MEMBERS, FEWEST_WINDOWS)
        # Random play leaves states that will never come again.
        latest_rows = None if self.learner.context.warm_start else self.world.recent_rows()
        rows = replay.uniform(count, rng, latest_rows)
        run = self.world.unroll(windows.around(replay, rows, horizon, rng))
        nudges = torch.zeros_like(run.by_time(run.real.actions), requires_grad=True)
        run.play(self.learner.nets.actor, nudges, self.world.range)
        gradients = run.by_row(self._tamed(self._gradients(run, nudges, rng), run))

        real = np.flatnonzero(run.by_row(run.counts)[0].cpu().numpy())
        chosen = np.resize(rng.permutation(real), size)
        batch = self.learner.source.batch_at(run.rows[chosen], self.learner.rule, rng)
        index = replay.send(chosen)
        gradients, sizes = gradients[:, index], self.gradient_sizes
        latest = gradients.square().mean(1, keepdim=True).sqrt()
        sizes[:] = torch.where(sizes > 0, sizes.lerp(latest, 0.05), latest)
        extras = {
            GRADIENTS: model.joint(gradients, model.actions),
            "gradient_sizes": model.joint(sizes, model.actions).expand(size, -1),
            "exogenous": model.joint(1 - model.controlled, model.features).expand(size, -1),
            "real_features": batch.observations.features,
        }
        features = run.by_row(run.features.detach()[:, None])[0, index]
        return batch._replace(
            observations=batch.observations._replace(features=features),
            actions=model.joint(run.imagined.actions.detach()[:, index], model.actions),
            extras=Extras(batch.extras | extras),
        )

    def state(self) -> dict:
        own = {name: getattr(self, name) for name in ("horizon", "next_review", "gradient_sizes")}
        return own | self.world.state()

    def _gradients(self, run: Unrolled, nudges: Tensor, rng: np.random.Generator) -> Tensor:
        """(T, N, B, A): of each learner's return by its own actions."""
        learner, model, learners = self.learner, self.world.model, self.learners
        rewards, costs, ending = run.outcomes()
        excess = run.by_time(self.world.excess(run.imagined))
        rewards = rewards - DISTRUST * model.reward_std * excess
        # The score is not discounted. gamma=auto only keeps a critic's targets short.
        gamma = 1 if self.settings.gamma == "auto" else self.settings.gamma
        goes_on = torch.where(run.counts > 0, gamma * (-ending).sigmoid(), 1).cumprod(0)
        weights = torch.cat([torch.ones_like(goes_on[:1]), goes_on[:-1]]) * run.counts * run.acting
        returns, last = (weights * rewards).sum(0), (goes_on[-1] * run.acting)[:learners]
        end = run.last_features()
        played = run.by_time(run.real.actions)[-1]
        actions = team_actions(learner.nets.actor, end, played) * run.acting[..., None]
        reached = Observations(end), model.joint(actions, model.actions)
        values = self._value(learner.nets.critic, learner.scale, *reached)
        # A team's value stays whole while any of its learners plays on.
        shares = last / last.sum(0).clamp(min=1e-6) * last.amax(0)

        signs = torch.ones_like(returns)
        if learner.as_team:
            total = (returns * model.counted).sum(0) + (shares * values).sum(0)
        elif model.shared:
            acting = run.acting[:learners].sum(0).clamp(min=1)
            total = (returns[:learners] + last * values).sum(0) / acting
        else:
            # One backward pass serves all: under random signs, others' returns cancel on average.
            signs = self.replay.send(rng.choice([-1, 1], returns.shape).astype("f4"))
            total = (signs[:learners] * (returns[:learners] + last * values)).sum(0)
        limits = learner.active_add_ons.get("limits")
        (gradients,) = torch.autograd.grad(total.sum(), nudges, retain_graph=limits is not None)
        gradients = gradients * signs[..., None]
        if limits:
            spent = (weights[:, :learners].amax(1, keepdim=True) * costs).sum(0)
            # One window that runs wild, far from the data, must not set the level.
            known = run.counts * (excess.amax(1, keepdim=True) < 1)
            known = known if known.any() else run.counts
            seen = np.nan_to_num(self.replay.links.costs[: len(self.replay)])
            ends = (self.replay.send(end)[:, None] for end in (seen.min(0), seen.max(0)))
            rates = (costs.clamp(*ends) * known).sum((0, 2)) / known.sum()
            multipliers = limits.steer(rates.detach().cpu().numpy(), model)
            penalty = total.new_zeros(())
            for index, name in enumerate(limits.parts):
                value = self._value(getattr(learner.nets, name), learner.scales[index], *reached)
                penalty += multipliers[index] * (spent[index] + (shares * value).sum(0)).sum()
            gradients -= torch.autograd.grad(penalty, nudges)[0]
        return gradients / self._units(learner.scale)[..., None]

    def _tamed(self, gradients: Tensor, run: Unrolled) -> Tensor:
        """A window's last steps lean on the critic, which is coarse, so they count for less."""
        left = run.counts.flip(0).cumsum(0).flip(0)
        gradients = (
            gradients.nan_to_num().clamp(-OVERFLOW, OVERFLOW)
            * (left / min(run.length / 2, FADING)).clamp(max=1)[..., None]
        )
        norms = gradients.norm(dim=(0, 3), keepdim=True)
        usual = torch.where(norms > 0, norms, torch.nan).nanmedian(2, keepdim=True).values
        return gradients * (LONGEST_GRADIENT * usual / norms).nan_to_num(0).clamp(max=1)

    def _value(self, critic: nn.Module, scale: ValueScale, seen: Any, actions: Tensor) -> Tensor:
        """(learners, B), in the environment's units."""
        mean = self.replay.send(scale.mean.astype("f4"))[self.world.model.agents, None]
        if scale is self.learner.scale and self.settings.reward_scale != "auto":
            mean = 0 * mean
        own = slice(self.learners)
        return mean[own] + self._units(scale)[own] * critic(seen, actions).twins[0]

    def _units(self, scale: ValueScale) -> Tensor:
        """(N, 1): what one of a critic's units is in the environment's."""
        units = scale.unit()
        if scale is self.learner.scale and self.settings.reward_scale != "auto":
            units = np.full_like(units, 1 / self.settings.reward_scale)
        return self.replay.send(units.astype("f4"))[self.world.model.agents, None]
