"""The base of policies whose agents exchange messages, or decide in turn."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maddpg.core.errors import MaddpgError, refuse_if
from maddpg.core.spaces.layout import Agent
from maddpg.core.user_code import blame
from maddpg.networks.actor import Actor, Architecture, Choose
from maddpg.networks.network import CPU, Carry, evaluating, seeded_by
from maddpg.networks.observations import Observations
from maddpg.networks.user_network import PROBE_ROWS, Factory


class TeamPolicy(Actor):
    """A subclass has `build` and `decide`, in which any agent's logits may depend on all of `x`.

    There, `own.acting` is (agents, B, 1) bool, and `x` is zero for an agent that does not act.
    If it sets `in_turn`, `actions` is (agents, B, outputs) and it may read only the earlier rows.
    """

    independent = decentralised = False
    any_size = False  # with shared weights and no agent_id, it can play for other numbers of agents

    def __init__(
        self,
        agents: Sequence[Agent],
        architecture: Architecture,
        generator: torch.Generator | None = None,
        device: torch.device = CPU,
        factory: Factory | None = None,
    ) -> None:
        self.label = f"The team policy {type(self).__name__}"
        refuse_if(
            architecture.ensemble > 1,
            f"{self.label} cannot have agent.ensemble or a pool: each agent would get another "
            "member, and those have not learned to play together.",
        )
        with seeded_by(generator), blame(self.label, MaddpgError):
            super().__init__(agents, architecture, generator, device, factory)
        if generator is not None and self.in_turn:
            self._check_turns()

    def pack(self, sets: int, device: torch.device) -> None:
        for name, parameter in self.named_parameters():
            refuse_if(
                sets > 1 and parameter.shape[:1] != (sets,),
                f"{self.label} has one {name} for all its agents. Set agent.share_parameters=true, "
                "or make its layers with self.mlp.",
            )
        super().pack(sets, device)

    def forward(
        self, own: Observations, carry: Carry, actions: Tensor | None = None
    ) -> tuple[Tensor, Carry]:
        refuse_if(
            self.in_turn and actions is None,
            f"{self.label} decides in turn, so a loss must pass it the actions that were taken. "
            "Use agent=mappo or ippo, which do.",
        )
        x, carry = self.encode(own, carry)
        return self._decide(x, own, actions), carry

    def act(self, own: Observations, carry: Carry, choose: Choose) -> tuple[Tensor, Tensor, Carry]:
        if not self.in_turn:
            return super().act(own, carry, choose)
        x, carry = self.encode(own, carry)
        actions = x.new_zeros(*x.shape[:2], self.head.width)
        for turn in range(len(x)):  # the last turn's logits hold the earlier agents' too
            logits = self._decide(x, own, actions)
            actions = torch.cat([actions[:turn], choose(logits)[turn:]])
        return actions, logits, carry

    @property
    def plays_for_anyone(self) -> bool:
        return self.any_size and super().plays_for_anyone

    def signature(self) -> Tensor:
        return self._probe(0).sum(0)

    def copy_for(
        self, agents: Sequence[Agent], rows: Sequence[int], device: torch.device = CPU
    ) -> Actor:
        """It is copied whole: `agents` are its own in their order, unless it plays for anyone."""
        actor = self.like(agents, 1, device)
        actor.load(self.state())
        return actor

    @staticmethod
    def acting(own: Observations, x: Tensor) -> Tensor:
        return x.new_ones(*x.shape[:2], 1, dtype=torch.bool) if own.acting is None else own.acting

    def _decide(self, x: Tensor, own: Observations, actions: Tensor | None) -> Tensor:
        acting = self.acting(own, x)
        if self.in_turn and actions is not None:  # an expert's are NaN where there are none
            actions = torch.where(acting & ~actions.isnan(), actions, 0)
        with blame(self.label, MaddpgError):
            x, own = torch.where(acting, x, 0), own._replace(acting=acting)
            logits = self.decide(x, own, actions if self.in_turn else None).float()
        if logits.shape != (shape := (*x.shape[:2], self.head.width)):
            raise MaddpgError(f"{self.label} must return {shape}, not {tuple(logits.shape)}.")
        return logits

    def _probe(self, turn: int) -> Tensor:
        """Logits for fixed inputs, in which the actions of the agents before `turn` are zero."""
        shape = len(self.agents), PROBE_ROWS
        x, actions = (
            torch.arange(shape[0] * shape[1] * width, device=self.device).view(*shape, width).sin()
            for width in (self.encoded_width, self.head.width)
        )
        actions[:turn] = 0
        with evaluating(self), seeded_by(None), torch.no_grad():
            return self._decide(x, Observations(x), actions)

    def _check_turns(self) -> None:
        """One that read its own action would only learn to repeat it, and nothing would show it."""
        every = self._probe(len(self.agents))
        for turn, name in enumerate(self.names):
            refuse_if(
                not torch.equal(self._probe(turn)[: turn + 1], every[: turn + 1]),
                f"{self.label} reads the action of '{name}' or of a later agent before its turn.",
            )
