"""Simulators that give torch tensors in place of NumPy's arrays.

Their observations and actions stay tensors all through training. Flags, rewards and costs are
small and steer the loop, so they come to the host.
"""

import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from maddpg.envs.protocol import BatchedEnv, Observation, Step

WIDE = ("features", "pixels", "masks", "state")  # the parts of an observation that networks read


def is_tensor(value: Any) -> bool:
    """It does not import torch, which a worker process may do without."""
    return type(value) is not np.ndarray and hasattr(value, "detach")


def to_numpy(value: Any) -> Any:
    return value.detach().cpu().numpy() if is_tensor(value) else value


def like(value: Any, example: Any) -> Any:
    """An array or a tensor, as `example` is. It shares `value`'s memory where it can."""
    if isinstance(example, np.ndarray):
        return to_numpy(value)
    return sys.modules["torch"].as_tensor(value, device=example.device)


def clone(value: Any) -> Any:
    return value.detach().clone() if is_tensor(value) else value.copy()


def on_host(seen: Observation, but: Collection[str] = ()) -> Observation:
    if isinstance(seen.features, np.ndarray):
        return seen
    return Observation(**{k: x if k in but else to_numpy(x) for k, x in vars(seen).items()})


class OnHost:
    """A `BatchedEnv` that takes and gives NumPy's arrays, `but` for some parts of observations."""

    def __init__(
        self, env: BatchedEnv, but: Collection[str] = (), example: Observation | None = None
    ) -> None:
        """`example` is what it has shown, if it may be stepped before it is reset here."""
        self._env, self._but, self._features = env, but, example and example.features

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        first = self._env.reset(indices, seeds)
        self._features = first.features
        return on_host(first, self._but)

    def give_neighbours(self) -> None:
        self._env.give_neighbours()

    @property
    def gives_tensors(self) -> bool:
        return is_tensor(self._features)

    def step(self, actions: Any) -> Step:
        if not self.gives_tensors:
            return self._env.step(actions)
        step = self._env.step(like(actions, self._features))
        return replace(
            step,
            observation=on_host(step.observation, self._but),
            rewards=to_numpy(step.rewards),
            terminated=to_numpy(step.terminated),
            truncated=to_numpy(step.truncated),
            metrics={name: to_numpy(x) for name, x in step.metrics.items()},
            costs={name: to_numpy(x) for name, x in step.costs.items()},
        )
