"""The critics of MADDPG and MAPPO, and the settings that shape them."""

from collections.abc import Sequence
from typing import Any, Literal

from maddpg.algorithms.base import (
    BYTES_A_PARAMETER,
    Context,
    Cost,
    Layers,
    lacking,
    parameters_in,
    refuse_if,
    without_effect,
)
from maddpg.algorithms.learner import Group, Learner
from maddpg.core.checks import NonNegative, Positive
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.core.user_code import Code, resolve
from maddpg.networks.critics import Critic, CriticArchitecture, MlpCritic, UserCritic
from maddpg.networks.invariant_critic import InvariantCritic
from maddpg.networks.mlp import Norm


class ActorCritic(Learner):
    critics_see_actions: bool
    warm_start_updates = 2000  # over which trained actors' rate rises, while new critics catch up

    class Settings(Learner.Settings):
        critic: Literal["mlp", "invariant"] = "mlp"
        critic_hidden: Layers | None = None  # null: the same as `hidden`
        critic_norm: Norm = "layer"
        critic_network: Code | None = None  # a module of your own in place of those layers
        critic_scope: Literal["own", "team", "everyone"] = "everyone"  # under a mixer, own
        actor_lr: Positive = 2e-4
        logit_penalty: NonNegative = 0.01  # on the actor's squared outputs before tanh
        grad_clip_of: Literal["all", "critics"] = "all"

        def is_local(self) -> bool:
            return self.critic_scope == "own" or self.mixer != "none"

        def critic_count(self) -> int:
            return 1

        def unused(self, agents: Sequence[Agent] = ()) -> dict[str, str]:
            unused = super().unused(agents) | lacking(agents, "logit_penalty", "")
            if not self.critic_network:
                for key in ("activation", "dropout", "" if self.critic_hidden else "hidden"):
                    unused.pop(key, None)
            return unused | without_effect(
                ("critic_scope", self.mixer != "none", "under a mixer, each critic sees one agent"),
                (
                    "critic critic_hidden critic_norm action_layer",
                    self.critic_network,
                    "agent.critic_network replaces those layers",
                ),
            )

        def check(self, copies: int) -> None:
            super().check(copies)
            invariant = self.critic == "invariant"
            refuse_if(
                (
                    invariant and not self.share_parameters,
                    "agent.critic=invariant needs agent.share_parameters=true.",
                ),
                (
                    invariant and self.is_local(),
                    "agent.critic=invariant cannot have agent.critic_scope=own, or an agent.mixer.",
                ),
            )

        def cost(self, layout: Layout, names: Sequence[str]) -> Cost:
            memory, work = super().cost(layout, names)
            samples, agents = self.batch_shape(len(names))
            seen = names if self.critic_scope == "team" else layout.names
            if self.is_local() or self.critic == "invariant" or agents < len(names):
                seen = names[:1]
            inputs = sum(layout[n].widths["features"] + layout[n].widths["actions"] for n in seen)
            size = self.critic_count() * parameters_in(inputs, *(self.critic_hidden or self.hidden))
            # Even a shared critic lays out its first layer, and that gradient, for each agent.
            each = 8 if self.share_parameters else BYTES_A_PARAMETER
            return Cost(memory + each * agents * size, work + samples * agents * size)

    def __init__(self, settings: Any, names: Sequence[str], context: Context) -> None:
        super().__init__(settings, names, context)
        everyone = settings.critic_scope == "everyone" and not settings.is_local()
        self.critic_input = self.add_view("critic_input", everyone, True, self.critics_see_actions)
        for name, network in self.critic_input.networks.items():
            self.add_critic(name, network)
        self.critics = {
            group: [
                self.add_critic(f"{kind}/{group.names[0]}", self._new_critic(group))
                for kind in ("critic", "second_critic")[: settings.critic_count()]
            ]
            for group in self.groups
        }
        self.critic_optimizers = list(self.optimizers.values())
        for group in self.groups:
            self.add_network(f"actor/{group.names[0]}", group.actor, settings.actor_lr)
        self.actor_optimizers = list(self.optimizers.values())[len(self.critic_optimizers) :]
        for optimizer in self.actor_optimizers if settings.grad_clip_of == "critics" else ():
            optimizer.clip = None

    def set_rates(self) -> None:
        super().set_rates()
        if self.context.warm_start and self.updates[0] < self.warm_start_updates:
            for optimizer in self.actor_optimizers:
                optimizer.lr *= float(self.updates[0] / self.warm_start_updates) ** 2

    def _new_critic(self, group: Group) -> Critic:
        settings = self.settings
        # A shared V(x) of the team's reward is the same for every agent, so one serves the group.
        alike = self.as_team and settings.share_parameters and not settings.is_local()
        names = group.names[:1] if alike and not self.critics_see_actions else group.names
        architecture = CriticArchitecture(
            hidden=settings.critic_hidden or settings.hidden,
            activation=settings.activation,
            norm=settings.critic_norm,
            dropout=settings.dropout,
            action_layer=settings.action_layer if self.critics_see_actions else 0,
            shared=settings.share_parameters,
            agent_id=bool(group.actor.architecture.identities),
            local=settings.is_local(),
        )
        parts = self.critic_input, names, architecture, self.context.initializer
        if settings.critic_network is not None:
            return UserCritic(*parts, resolve(settings.critic_network, "agent.critic_network"))
        return InvariantCritic(*parts) if settings.critic == "invariant" else MlpCritic(*parts)
