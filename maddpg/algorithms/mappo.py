"""MAPPO (Yu et al., 2022): PPO with a centralised value. IPPO is `critic_scope=own`.

Tensors are (G agents, B samples, ...). Each rollout is learned from once, and then forgotten.
"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from maddpg.acting.behaviour import Behaviour
from maddpg.acting.exploration import Exploration, Explorer
from maddpg.algorithms.actor_critic import ActorCritic
from maddpg.algorithms.base import Context, lacking, refuse_if
from maddpg.algorithms.diagnostics import FIGURES, compare
from maddpg.algorithms.learner import Group
from maddpg.algorithms.optimizer import descend
from maddpg.core.checks import Count, Fraction, NonNegative, Positive
from maddpg.core.schedules import Epsilon, Noise
from maddpg.core.spaces.layout import Agent
from maddpg.data.advantages import lambda_returns
from maddpg.data.returns import ACTING, WAITING
from maddpg.data.rollout import Rollout, Steps
from maddpg.data.trajectory import Trajectory
from maddpg.networks.observations import Observations

SHORTEST_ROLLOUT = 16  # steps in each copy, however many copies there are
RESCALE_SAMPLES = 1024
MOST_LOG_RATIO = 20
SLOWER, FASTER, SLOWEST = 0.8, 1.05, 0.02  # the actors' pace, after a rollout past `max_kl` or not


class Mappo(ActorCritic):
    family = "mappo"
    reported = ("critic_loss", "actor_loss", "entropy", "kl")
    draws, critics_see_actions, warm_start_updates = "everything", False, 200

    class Settings(ActorCritic.Settings):
        rollout_steps: Annotated[int, Field(ge=2, le=2**24)] = 2048  # in all copies together
        epochs: Annotated[int, Field(ge=1, le=1000)] = 4  # passes over a rollout
        minibatches: Count = 4  # in a pass
        clip: Positive = 0.2
        max_kl: Positive | None = 0.05  # past it, actors rest until the next rollout and slow down
        gae_lambda: Fraction = 0.95
        entropy_bonus: NonNegative = 0.01  # of discrete actions
        initial_std: Annotated[float, Field(ge=0.01, le=2.5)] = 0.6  # of Boxes, before tanh

        actor_lr: Positive = 1e-3

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            return super().unused(agents) | lacking(agents, "initial_std", "entropy_bonus")

        def check(self, copies: int) -> None:
            super().check(copies)
            name, norms = f"agent={self.name}", (self.actor_norm, self.critic_norm)
            refuse_if(
                (self.mixer != "none", f"{name} has no action values for agent.mixer to mix."),
                (
                    self.dropout or "batch" in norms,
                    f"{name} cannot have agent.dropout or batch normalisation: an action's "
                    "probability must be the same when it is played and when it is learned from.",
                ),
                (
                    self.minibatches > self.rollout_steps // 2,
                    "agent.minibatches must be at most half of agent.rollout_steps.",
                ),
            )

        def rollout_length(self, copies: int) -> int:
            return max(-(-self.rollout_steps // copies), min(SHORTEST_ROLLOUT, self.rollout_steps))

        def replay_size(self, copies: int, frame_stack: int) -> int:
            """The rollout is kept there. A step takes two rows if it ends an episode."""
            before = frame_stack + self.burn_in * (self.memory != "none")
            return 2 * copies * (self.rollout_length(copies) + before)

        def batch_shape(self, agents: int) -> tuple[int, int]:
            return self.rollout_steps // self.minibatches, agents

    def learn(self) -> None:
        if not self.rollout.is_full:
            return
        settings, rng = self.settings, self.context.rng
        self.standardize()
        self.set_rates()
        for optimizer in self.actor_optimizers:
            optimizer.lr *= self.pace[0]
        self._strayed = False
        length = 1 if self.burn_in is None else settings.sequence_length
        sequences = self.rollout.cut(length)
        numbers = self.assess(sequences)
        for _ in range(settings.epochs):
            for part in self._parts(sequences[:, rng.permutation(sequences.shape[1])]):
                self.update(self.rollout.steps(part, self.burn_in, numbers))
                self.updates += 1
        self.pace[:] = np.clip(self.pace * (SLOWER if self._strayed else FASTER), SLOWEST, 1)
        self.rollout.clear()
        self.check_finite()

    def update(self, batch: Steps) -> None:
        losses: list[Tensor] = []
        with self.autocast():
            for group, values in zip(self.groups, self.values(batch.observations), strict=True):
                own = batch.of(group.place)
                logits = group.actor.logits(own.observations)
                policy = group.actor.distribution(logits, own.observations)
                change = policy.log_probability(own.actions) - own.log_probabilities
                change = (change * own.weights).clamp(max=MOST_LOG_RATIO)
                ratios, entropy = change.exp(), policy.discrete_entropy()
                pair = (
                    self.critic_loss(own, values, own.returns),
                    self.actor_loss(own, ratios, entropy, logits),
                )
                losses += pair
                with torch.no_grad():
                    shares = own.weights / own.weights.sum(1, keepdim=True).clamp(min=1)
                    figures = policy.entropy(own.actions), ratios - 1 - change
                    group.report([*pair, *((x * shares).sum(1) for x in figures)])
        # Clipping alone lets a sharp policy run away: on spread it lost all that it had learned.
        most = self.settings.max_kl or np.inf
        self._strayed |= any(group.latest[-1].mean() > most for group in self.groups)
        moving = self.critic_optimizers + self.actor_optimizers * (not self._strayed)
        descend([self.total(loss) for loss in losses], moving)

    def critic_loss(self, batch: Steps, values: Tensor, targets: Tensor) -> Tensor:
        """The mean of (V - G)^2, over agents that act or wait. (G, B) each -> (G,)."""
        return (batch.present * (values - targets).square()).mean(1)

    def actor_loss(self, batch: Steps, ratios: Tensor, entropy: Tensor, logits: Tensor) -> Tensor:
        """The mean of -min(rho * A, clip(rho) * A) - bonus * H + penalty * logits^2.

        2 x (G, B) and (G, B, A) -> (G,).
        """
        settings = self.settings
        clipped = ratios.clamp(1 - settings.clip, 1 + settings.clip)
        gain = torch.minimum(ratios * batch.advantages, clipped * batch.advantages)
        penalty = logits.square() @ self.penalties[batch.agents[0]]
        return (batch.weights * (penalty - gain - settings.entropy_bonus * entropy)).mean(1)

    def values(self, joint: Observations) -> list[Tensor]:
        """V(x) for each group, (G, B)."""
        x = self.critic_input(joint)
        return [
            critic(x, x[:, :0]).played.expand(len(group.names), -1)
            for group, (critic,) in self.critics.items()
        ]

    def assess(self, sequences: np.ndarray) -> Tensor:
        """What the losses need for each step of the rollout, before any network changes."""
        rollout, scale, rule, links = self.rollout, self.scale, self.rule, self.replay.links
        sample = self.context.rng.choice(rollout.rows.ravel(), RESCALE_SAMPLES)
        scale.measure(links.look_ahead(sample, self.far_rule(1), self.context.rng))
        status, next_status = links.status[rollout.rows], links.status[rollout.following]
        values, next_values, log_probabilities, bonus = self._replay_networks(sequences)

        # Until returns have varied, a critic's outputs are noise in no unit.
        rewards = links.paid(rollout.rows, rule) + (1 - rule.gamma) * scale.unit() * bonus
        values, next_values = (scale.mean + scale.spread * x for x in (values, next_values))
        returns = lambda_returns(
            rewards, next_values, next_status, rollout.goes_on, rule, self.settings.gae_lambda
        )
        acted, advantages = status == ACTING, (returns - values) / scale.unit()
        for pool in (pool for pool in scale.pools if acted[..., pool].any()):
            own = advantages[..., pool][acted[..., pool]]
            advantages[..., pool] = (advantages[..., pool] - own.mean()) / (own.std() + 1e-6)
        self._diagnose(values, returns, acted)
        targets = (returns - scale.mean) / scale.unit()
        numbers = [acted, acted | (status == WAITING), targets, advantages, log_probabilities]
        return torch.from_numpy(np.array(numbers, np.float32)).flatten(1, 2).to(self.device)

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        refuse_if((context.cuda_graph, f"train.cuda_graph cannot go with agent={settings.name}."))
        super().__init__(settings, names, context)
        self.rollout = Rollout(self.replay, settings.rollout_length(len(self.replay.latest)))
        self.pace, self._strayed = np.ones(1), False
        self.figures = np.full((len(FIGURES), len(context.layout.names)), np.nan)
        self._logits: dict[Group, tuple[Tensor, Tensor]] = {}  # of some steps, and who acted
        self.penalties = {
            actor.names[0]: actor.head.continuous * settings.logit_penalty / actor.head.width
            for actor in self.actors
        }
        for actor in (actor for actor in self.actors if actor.log_std is not None):
            actor.state()["log_std"].fill_(np.log(settings.initial_std))

    def behaviours(self) -> list[Behaviour]:
        plain, context = Exploration(Noise(), Epsilon(start=0, end=0), True, 0), self.context
        explorers = []
        for group in self.groups:
            explorer = Explorer(
                group.actor, context.layout, self.generator, plain, context.progress, self.updates
            )
            explorer.expect = partial(self._draw, group)
            explorers.append(explorer)
        return [*explorers]

    def observe(self, trajectory: Trajectory) -> None:
        self.rollout.extend()

    def diagnose(self) -> dict[str, float]:
        index = self.context.layout.index
        return {
            f"{kind}/{name}": float(row[index[name]])
            for kind, row in zip(FIGURES, self.figures, strict=True)
            for name in self.names
            if np.isfinite(row[index[name]])
        }

    def state(self) -> dict:
        own = {"rollout": self.rollout.state(), "figures": self.figures, "pace": self.pace}
        return super().state() | own

    def _draw(self, group: Group, own: Observations) -> Tensor:
        return group.actor.distribution(group.actor.logits(own), own).sample(self.generator)

    def _parts(self, sequences: np.ndarray) -> list[np.ndarray]:
        return np.array_split(sequences, min(self.settings.minibatches, sequences.shape[1]), 1)

    def _replay_networks(self, sequences: np.ndarray) -> np.ndarray:
        """(4, T, E, N): values now and next, log-probabilities of what was played, and novelty."""
        rollout, links = self.rollout, self.replay.links
        found = torch.zeros(4, rollout.rows.size + 1, links.status.shape[1], device=self.device)
        # In a random order, since novelty is measured against the rest of each part.
        for part in self._parts(sequences[:, self.context.rng.permutation(sequences.shape[1])]):
            (now, actions), after = rollout.read(part, self.burn_in)
            numbers = found.new_zeros(4, part.size, found.shape[2])
            acting = rollout.acting(part, rollout.rows)
            with torch.no_grad(), self.autocast():
                for group, *values in zip(
                    self.groups, self.values(now), self.values(after), strict=True
                ):
                    own = group.place.own(now)
                    policy = group.actor.distribution(group.actor.logits(own), own)
                    values.append(policy.log_probability(group.place.actions.take(actions)))
                    for row, value in zip(numbers, values, strict=False):
                        group.place.agents.put(row, value[..., None])
                    self._logits[group] = policy.logits, acting
            if self.curiosity:
                numbers[3] = self.curiosity.bonus(after, rollout.acting(part, rollout.following))
            found[:, torch.from_numpy(part.ravel()).to(self.device)] = numbers
        return found[:, :-1].cpu().double().numpy().reshape(4, *rollout.rows.shape, -1)

    def _diagnose(self, values: np.ndarray, returns: np.ndarray, acted: np.ndarray) -> None:
        self.figures[:] = np.nan
        for group, (logits, acting) in self._logits.items():
            for row, name in enumerate(group.names):
                index = self.context.layout.index[name]
                if (counts := acted[..., index]).any():
                    predicted, real = (x[..., index][counts] for x in (values, returns))
                    outputs = logits[row, acting[:, index] > 0]
                    self.figures[:, index] = compare(predicted, real, outputs, group.actor.head)
