"""MADDPG whose actors climb the return of `horizon` steps through a learned model.

These are stochastic value gradients (Heess et al., 2015), with MADDPG's critics valuing what
follows. With a horizon of 0 it is MADDPG.
"""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from maddpg.algorithms.maddpg import Maddpg
from maddpg.core.errors import refuse_if
from maddpg.core.schedules import WhiteNoise
from maddpg.data.batch import Batch
from maddpg.data.returns import WAITING
from maddpg.learning.context import join
from maddpg.learning.effects import BOXES, OU
from maddpg.learning.step import Due, Metrics, Nets, Plan
from maddpg.model_based.add_ons import ModelImitation, ModelLimits
from maddpg.model_based.source import GRADIENTS, ModelSource
from maddpg.networks.actor import Actor
from maddpg.networks.mlp import Mlp
from maddpg.networks.random_generator import RandomGenerator

MOST_FEATURES, MOST_ACTIONS = 256, 32  # of one agent
ACTOR_BATCH, ACTOR_UPDATES = 256, 4  # from one unrolling, at the least
STEPS_AN_UPDATE = 6  # of a horizon, for each update that its unrolling serves
FITS = 1.5  # of the model, for each update of the actors
CATCH_UP_FITS = 500
EAGER_UPDATES = 4096  # after which a model needs half the work
RISE = 320  # updates, over which the actors' rate rises
CAUTION = 0.1  # of that rate, for actors that start from a rule and have only coarse critics
TRUST_RADIUS = 0.15  # how far a usual gradient moves an action, at most
LEAST_SLOPE, LARGEST_LOGIT = 0.3, 2.5  # of tanh, for a step back from a bound; and before tanh
INPUT_LASSO = 0.04


class Masvg(Maddpg):
    add_ons = (*Maddpg.add_ons, ModelLimits, ModelImitation)

    class Settings(Maddpg.Settings):
        # The steps for which the model is unrolled. 0 is MADDPG. auto: as far as it is right.
        horizon: Annotated[int, Field(ge=0, le=1000)] | Literal["auto"] = "auto"
        # It finds what actions change by their noise, which must be new at each step for that.
        noise: Annotated[WhiteNoise, BOXES, OU] = Field(default_factory=WhiteNoise)

    def build(self) -> None:
        super().build()
        wanted = self.settings.horizon and not self._obstacle()
        self.imagination = ModelSource(self) if wanted else None

    @property
    def horizon(self) -> int:
        return int(self.imagination.horizon[0]) if self.imagination else 0

    def update_round(self) -> None:
        if source := self.imagination:
            source.world.experiments.note(self.nets.actor, fewest=1 if self.horizon else 64)
            while self.clock.due() > self.updates[0]:
                if self.updates[0] >= source.next_review[0]:
                    self._review(source)
                if not self.horizon:
                    break
                self._follow_model(source)
        elif self.settings.horizon and not self.updates[0]:
            self.context.announce(f"Actors learn through their critics: {self._obstacle()}.")
        if self.clock.due() > self.updates[0]:
            super().update_round()

    def losses(self, nets: Nets, batch: Batch, noise: RandomGenerator, due: Due) -> Metrics:
        if GRADIENTS not in batch.extras:
            return super().losses(nets, batch, noise, due)
        policy, values, lassos = nets.live.actor(batch.observations), [], []
        each = zip(self.agent_groups.groups, nets.live.actor.each, policy.logits, strict=True)
        for place, actor, logits in each:
            known = batch.actions, batch.extras[GRADIENTS], batch.extras["gradient_sizes"]
            imagined, gradients, sizes = map(place.actions.take, known)
            values.append(local_value(logits, imagined, gradients, sizes))
            exogenous = place.features.take(batch.extras["exogenous"])[:, 0]
            lassos.append(INPUT_LASSO * sizes[:, 0].mean(1) * inputs_in_use(actor, exogenous))
        actions = policy.sample(noise)
        loss = self.by_group(self.actor_loss, batch, join(values), actions, policy.logits)
        return {"actor_loss": loss, "lasso_loss": join(lassos), "policy": policy}

    def logit_penalty(self, batch: Batch) -> Tensor | float:
        """The best action often lies at a bound, and a model can tell."""
        is_auto = self.settings.logit_penalty == "auto"
        return 0.0 if is_auto and GRADIENTS in batch.extras else super().logit_penalty(batch)

    def set_rates(self, actor_lr_factor: float = 1) -> None:
        only_boxes = not any(actor.head.has_discrete for actor in self.actors)
        is_cautious = self.context.imitates and self.settings.horizon and only_boxes
        super().set_rates(actor_lr_factor * (CAUTION if is_cautious else 1))

    def standardize_actors(self) -> None:
        """New statistics shift a policy a little, and late rates are too low to make up for it."""
        if not (self.horizon and self.updates[0] and self.context.progress.share > 0.5):
            super().standardize_actors()

    def metrics(self) -> dict[str, float]:
        record = super().metrics()
        if record and (source := self.imagination):
            errors = zip(("features", "rewards"), source.world.errors.tolist(), strict=True)
            record |= {f"model_error/{name}": x for name, x in errors if np.isfinite(x)}
        return record and record | {"horizon": self.horizon}

    def state(self) -> dict:
        return super().state() | {"model": self.imagination and self.imagination.state()}

    def _review(self, source: ModelSource) -> None:
        """Choose the horizon, and when to do so again."""
        world, updates, before = source.world, int(self.updates[0]), self.horizon
        if obstacle := self._obstacle(played=True):
            source.horizon[0] = 0
        else:
            # A model that is not in use is not fitted either, so it catches up here.
            trusted = world.review(world.rng(), 0 if before else CATCH_UP_FITS)
            is_auto = self.settings.horizon == "auto"
            source.horizon[0] = trusted if is_auto else self.settings.horizon
        pause = max(512, updates // 8) if self.horizon else max(1000, updates)
        source.next_review[0] = updates + pause
        if not updates or bool(before) != bool(self.horizon):
            why = obstacle or "the model cannot yet tell what actions do"
            how = f"a model, for {self.horizon} steps" if self.horizon else f"their critics: {why}"
            self.context.announce(f"Actors learn through {how}.")

    def _follow_model(self, source: ModelSource) -> None:
        """Fit the model, unroll it once, and move the critics and the actors a few times."""
        settings, context, rng = self.settings, self.context, source.world.rng()
        count = max(ACTOR_UPDATES, self.horizon // STEPS_AN_UPDATE)
        self.measure()
        self.set_rates()
        self.source.forget()
        scale = settings.lr_scale.value(context.progress, self.updates[0])
        rise = min(1, (self.updates[0] + 1) / RISE)
        for index, optimizer in enumerate(self.engine.step.optimizers):
            if optimizer.role == "actor":
                self.engine.step.rates[index] = optimizer.lr * scale * rise
        source.world.fit(round(FITS * count), scale, rng)
        imagined = self.prepare(source.sample(count * ACTOR_BATCH, rng)).split(count)
        stride = 4 if self.updates[0] < EAGER_UPDATES else 8
        at_once = 1 if self.source.one_at_a_time else count
        for index, batch in enumerate(imagined):
            if index % at_once == 0:
                sampled = self.source.sample(at_once * settings.batch_size, context.rng)
                real = self.prepare(sampled).split(at_once)
            follows = self.updates[0] // stride % settings.target_every == 0
            plan = Plan(self.objective, (("critic",),), settings.tau * bool(follows))
            self.source.learned(self.update(plan, real[index % at_once]))
            self.update(Plan(self.objective, (("actor",),)), batch)
            self.updates += stride - self.updates % stride
            self.after_update()
            if index < count - 1:
                self.measure()
        for add_on in self.each_add_on:
            add_on.after_updates()

    def _obstacle(self, played: bool = False) -> str | None:
        """Why no model can be unrolled, if that is so. Some reasons need `played` steps."""
        settings, layout = self.settings, self.context.layout
        widest = {k: max(a.widths[k] for a in layout.agents) for k in ("features", "actions")}
        reasons = {
            "some actions are discrete": any(actor.head.has_discrete for actor in self.actors),
            "someone observes an image": layout.width("pixels"),
            f"an agent has over {MOST_FEATURES} inputs or {MOST_ACTIONS} actions": (
                widest["features"] > MOST_FEATURES or widest["actions"] > MOST_ACTIONS
            ),
            "a model does not foresee state()": settings.needs_state(),
            "agent.memory is set": settings.memory != "none",
            "agent.ensemble is set": settings.ensemble > 1,
            "agent.mixer is set": settings.mixer != "none",
            "agent.curiosity is set": settings.curiosity,
            "an add-on gives a reward bonus": self.has_reward_bonus,
            "agent.infer_policies is set": settings.infer_policies,
            "agent.batch_of is agents": settings.batch_of == "agents",
            "agent.encoder is entities or grid": settings.encoder in ("entities", "grid"),
            "the actors decide together": not self.actors[0].independent,
        }
        if played:
            waits = self.replay.links.status[: len(self.replay)] == WAITING
            reasons["agents take turns or wait"] = waits.any()
            reasons["another team has a memory"] = self.source.burn_in is not None
        found = next((reason for reason, holds in reasons.items() if holds), None)
        refuse_if(
            found and settings.horizon != "auto",
            f"agent.horizon={settings.horizon} cannot be used, since {found}. Leave it at auto.",
        )
        return found


def local_value(logits: Tensor, imagined: Tensor, gradients: Tensor, sizes: Tensor) -> Tensor:
    """(G, B): g * (a - a0) - |g| * (a - a0)^2 / (2 * radius), at a = tanh.

    The square keeps several updates near the `imagined` actions a0, where g holds. Toward the
    middle, tanh's slope has a floor, or an action that has reached a bound could not come back.
    """
    with torch.no_grad():
        actions = logits.tanh()
        push = gradients - sizes * (actions - imagined) / TRUST_RADIUS
        gain = (actions - imagined) * (gradients + push) / 2
        slope = 1 - actions.square()
        slope = torch.where(push * actions < 0, slope.clamp(min=LEAST_SLOPE), slope)
    beyond = (logits.abs() - LARGEST_LOGIT).relu().square()
    return (gain + push * slope * (logits - logits.detach()) - 0.1 * sizes * beyond).sum(2)


def inputs_in_use(actor: Actor, exogenous: Tensor) -> Tensor:
    """A group lasso that no scale changes. Without it, actors learn a few real weeks by heart.

    It spares the controlled inputs: a policy with no feedback would drift with the model's errors.
    """
    if not isinstance(actor.body, Mlp):
        return actor.flat.new_zeros(())
    norms = actor.body.first.weight.norm(dim=2)
    return (norms * exogenous).sum(1) / norms.norm(dim=1)
