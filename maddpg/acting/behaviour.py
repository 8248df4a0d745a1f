"""Behaviours turn observations and a carry into actions. Every agent has one."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from maddpg.core.errors import EnvError
from maddpg.core.schedules import Progress
from maddpg.core.spaces.layout import Agent, Layout
from maddpg.data.neighbours import packed, sender_lists
from maddpg.envs.protocol import Array, Observation
from maddpg.envs.tensors import like, to_numpy
from maddpg.networks.actor import Actor, Architecture
from maddpg.networks.network import CPU, Carry
from maddpg.networks.observations import Columns, Observations, Place


class Behaviour:
    """Plays for `names`, whose actions go in `columns` of the joint action."""

    names: list[str]
    columns: Columns
    predictable = True  # critics can ask what it would do, so they may see its actions
    masked: Sequence[str] = ()  # those who trained with masks, and must not play without
    message_loss: float | None = None  # None if its agents exchange no messages

    def initial_carry(self, num_envs: int) -> Carry:
        return {}

    def act(self, joint: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        """(B, ...) joint observations -> (agents, B, width) actions."""
        raise NotImplementedError

    def predict(self, joint: Observations) -> Tensor:
        """The actions that critics' targets expect, for steps taken out of their episodes."""
        return self.act(joint, self.initial_carry(len(joint.features)))[0]

    def exact(self) -> np.ndarray | None:
        """Its latest actions in the environment's units, if it has those: (E, A), with NaN."""
        return None

    def start_episodes(self, envs: np.ndarray) -> None:
        """Forget what it keeps of these environments outside its carry."""

    def catch_up(self, progress: Progress) -> None:
        """Called between steps. Calling it twice does no more than calling it once."""

    def policy(self) -> list[Actor]:
        """Copies of the actors that stand for it in a saved policy."""
        return []

    def state(self) -> dict:
        return {}


class Greedy(Behaviour):
    """An actor's greedy actions, or with `sample` its samples. A stand-in plays uniformly."""

    def __init__(
        self, actor: Actor, layout: Layout, generator: torch.Generator, sample: bool = False
    ) -> None:
        self.actor, self.names, self.generator, self.sample = actor, actor.names, generator, sample
        self.place = Place(layout, actor.names, actor.device)
        self.columns = self.place.actions
        self.message_loss = actor.architecture.options.get("message_loss")

    def initial_carry(self, num_envs: int) -> Carry:
        return self.actor.initial_carry(num_envs)

    def act(self, joint: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        own = self.place.own(joint)
        choose = partial(self.actor.choose, own, self.generator, self.sample)
        actions, _, carry = self.actor.act(own, carry, choose)
        return actions, carry

    def policy(self) -> list[Actor]:
        return [self.actor.snapshot()]


def random_actor(agents: Sequence[Agent], device: torch.device = CPU) -> Actor:
    return Actor(agents, Architecture(random=True), device=device)


class JointBehaviour:
    """Behaviours that play together in parallel environments, and their carries."""

    def __init__(
        self, behaviours: Sequence[Behaviour], layout: Layout, num_envs: int, device: torch.device
    ) -> None:
        # Scripts go first: if one raises, nothing has been sampled yet, so a resume is exact.
        self.behaviours = sorted(behaviours, key=lambda behaviour: behaviour.predictable)
        self.carries = [behaviour.initial_carry(num_envs) for behaviour in self.behaviours]
        self._scale, self._offset = layout.scale, layout.offset
        self._joint = torch.zeros(num_envs, layout.width("actions"), device=device)
        self._unproven = {layout.index[n]: n for each in behaviours for n in each.masked}
        self._has_slots = layout.has_slots
        self.message_losses = {
            name: each.message_loss
            for each in behaviours
            if each.message_loss is not None
            for name in each.names
        }

    @torch.inference_mode()
    def act(self, current: Observation, member_draws: np.ndarray | None) -> Array:
        """(E, A) joint actions as networks give them. The next call overwrites them.

        They are a tensor if the features are.
        """
        self._check_masks(current)
        arrays = current.features, current.pixels, current.masks, member_draws, None, current.acting
        tensors: list[Array] = [x if x is None else like(x, self._joint) for x in arrays]
        joint = Observations(*tensors)
        if self.message_losses and current.neighbours is not None:
            lists = sender_lists(packed(current.neighbours), current.acting.shape[1])
            joint = joint._replace(neighbours=like(lists, self._joint))
        if self._has_slots:
            joint = joint._replace(vacant=like(~current.in_world, self._joint))
        for behaviour, carry in zip(self.behaviours, self.carries, strict=True):
            actions, carried = behaviour.act(joint, carry)
            behaviour.columns.put(self._joint, actions)
            for name, value in carried.items():
                carry[name].copy_(value)
        return like(self._joint, current.features)

    def in_env_units(self, actions: Array) -> Array:
        """What the environment is given for the latest result of `act`."""
        scale, offset = like(self._scale, actions), like(self._offset, actions)
        played = actions.clip(-1, 1) * scale + offset  # see agent.noise.stored
        for exact in (behaviour.exact() for behaviour in self.behaviours):
            if exact is not None:
                played = like(np.where(np.isnan(exact), to_numpy(played), exact), actions)
        return played

    def _check_masks(self, current: Observation) -> None:
        """An agent's first move shows whether the environment gives it masks."""
        for index in [index for index in self._unproven if current.acting[:, index].any()]:
            given = current.masks is not None
            if current.unmasked is not None:
                given = not current.unmasked[current.acting[:, index], index].all()
            if not given:
                raise EnvError(
                    f"'{self._unproven[index]}' trained with action masks, and this environment "
                    "gives it none. Return one as infos[agent]['action_mask']."
                )
            del self._unproven[index]

    def start_episodes(self, envs: np.ndarray) -> None:
        for behaviour, carry in zip(self.behaviours, self.carries, strict=True):
            behaviour.start_episodes(envs)
            for value in carry.values():
                value[:, envs] = 0

    def state(self) -> dict:
        return {
            behaviour.names[0]: behaviour.state() | {"carry": carry}
            for behaviour, carry in zip(self.behaviours, self.carries, strict=True)
        }
