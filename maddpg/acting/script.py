"""A scripted player: a function from its agents' observations to their actions."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maddpg.acting.behaviour import Behaviour
from maddpg.core.errors import suggest
from maddpg.core.fingerprint import fingerprint
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import UserCodeError, blame, name_of
from maddpg.envs.protocol import Observation
from maddpg.networks.network import Carry
from maddpg.networks.observations import Columns, Observations

Script = Callable[..., Any]  # gives a dict of actions; or a class, whose instances do
LARGE = 4096  # entries of a table that is too expensive to watch at every step
SIGNS_OF_STATE = 5  # fewer may be a cache that fills, in a script that samples


class Scripted(Behaviour):
    """The script is called once for each environment in which any of its agents must act.

    If it has a parameter `infos`, that holds each agent's flat `action_mask`.

    Calling it for every sample of an update would take longer than the update. So critics see its
    agents' observations but not their actions, as they would a part of the environment.
    """

    predictable = False

    def __init__(
        self, script: Script, names: Sequence[str], layout: Layout, device: torch.device
    ) -> None:
        self.rule, self.names = Rule(script, names, layout), list(names)
        self.columns = Columns(layout.columns("actions", names)[None], device)

    def act(self, joint: Observations, carry: Carry) -> tuple[Tensor, Carry]:
        arrays = joint.features, joint.acting, joint.pixels, joint.masks
        seen = Observation(*(None if x is None else x.cpu().numpy() for x in arrays))  # type: ignore[arg-type]
        rows = torch.from_numpy(self.rule.expert_actions(seen)).nan_to_num()
        return self.columns.take(rows.to(joint.features.device)), carry

    def exact(self) -> np.ndarray:
        return self.rule.exact

    def start_episodes(self, envs: np.ndarray) -> None:
        self.rule.start_episodes(envs)


class Rule:
    """A script that is shown the agents `names`. If it is `partial`, it may leave some out.

    A class gets an instance for each episode. Whatever else a script remembers would mix up the
    environments, so it is refused if its answer to the first changes while the others are asked.
    """

    def __init__(
        self, script: Script, names: Sequence[str], layout: Layout, partial: bool = False
    ) -> None:
        self.script, self.names, self.layout, self.partial = script, list(names), layout, partial
        self.answered, self.left_out = set[str](), set[str]()  # so far
        # Its latest answer in the environment's units. By way of [-1, 1], 20 could become 19.99.
        self.exact = np.full((1, layout.width("actions")), np.nan, np.float32)
        self._label = f"The script {name_of(script)}"
        kind: Any = getattr(script, "func", script)  # of a functools.partial
        self.remembers, self._instances = isinstance(kind, type), dict[int, Script]()
        self._takes_infos, self._changes, self._signs = False, False, 0
        with suppress(ValueError):  # compiled code may have no signature
            called = kind.__call__ if self.remembers else script
            self._takes_infos = "infos" in inspect.signature(called).parameters

    def start_episodes(self, envs: np.ndarray) -> None:
        for env in envs.tolist():
            self._instances.pop(env, None)

    def expert_actions(self, seen: Observation) -> np.ndarray:
        """(E, A) actions as networks give them, and NaN for an agent that gets none."""
        before = fingerprint(self.script, LARGE)
        first = self._expert_actions(seen, range(1), {})[0] if self._changes else None
        rows = self._expert_actions(seen, range(len(seen.features)), self._instances)
        self._changes = before != fingerprint(self.script, LARGE)  # perhaps only a log or a cache
        if first is not None:
            again = self._expert_actions(seen, range(1), {})[0]
            self._signs += not np.array_equal(first, again, equal_nan=True)
        if self._signs >= SIGNS_OF_STATE:
            raise UserCodeError(
                f"{self._label} remembers calls from other episodes. {self._remedy()}, so that "
                "each episode gets a memory of its own."
            )
        self.exact = rows.astype(np.float32)
        return self.layout.from_env_units(rows).astype(np.float32)

    def _remedy(self) -> str:
        if self.remembers:
            return "Keep that on self, from __init__, and not in a global or on the class"
        if inspect.isroutine(getattr(self.script, "func", self.script)):
            return "Pass a class with a __call__ method"
        return "Pass its class, and not an instance"

    def _instance(self) -> Script:
        try:
            with suppress(ValueError):  # compiled code may have no signature
                inspect.signature(self.script).bind()
        except TypeError as error:
            raise UserCodeError(
                f"{self._label} is built with no arguments, but is {error}. Give it a default, or "
                "pass a functools.partial."
            ) from error
        with blame(self._label):
            instance = self.script()
        if not callable(instance):
            raise UserCodeError(f"{self._label} needs a method __call__(self, observations).")
        return instance

    def _expert_actions(
        self, seen: Observation, envs: range, instances: dict[int, Script]
    ) -> np.ndarray:
        layout, acting, features = self.layout, seen.acting.tolist(), seen.features
        pixels = features if seen.pixels is None else seen.pixels
        rows = np.full((len(features), layout.width("actions")), np.nan)
        masks = np.ones(rows.shape, bool) if seen.masks is None else seen.masks
        for env in envs:
            observations = {
                name: layout[name].observation.decode(
                    features[env, layout.span("features", name)],
                    pixels[env, layout.span("pixels", name)],
                )
                for name in self.names
                if acting[env][layout.index[name]]
            }
            allowed = {name: masks[env, layout.span("actions", name)] for name in observations}
            if self.remembers and env not in instances:
                instances[env] = self._instance()
            script = instances.get(env, self.script)
            for name, action in self._ask(script, observations, allowed).items():
                rows[env, layout.span("actions", name)] = action
        return rows

    def _ask(
        self, script: Script, observations: dict[str, Any], allowed: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        infos = {
            name: {"action_mask": mask[~self.layout[name].action.continuous]}
            for name, mask in allowed.items()
            if self._takes_infos
        }
        with blame(self._label):
            more = {"infos": infos} if infos else {}
            actions = script(dict(observations), **more) if observations else {}
        if self.partial and isinstance(actions, Mapping):
            for name in (name for name in actions if name not in self.layout.index):
                hint = suggest(str(name), self.layout.names)
                raise UserCodeError(f"{self._label} acts for {name!r}, who is no agent. {hint}")
            self.left_out |= observations.keys() - actions.keys()
            observations = {name: x for name, x in observations.items() if name in actions}
            self.answered |= observations.keys()
        rows = {}
        for name in observations:
            if not isinstance(actions, Mapping) or name not in actions:
                raise UserCodeError(
                    f"{self._label} must return a dict with an action for '{name}'."
                )
            codec = self.layout[name].action
            try:
                rows[name] = codec.flatten(actions[name])
            except (LookupError, TypeError, ValueError) as error:
                raise UserCodeError(
                    f"{self._label} gave '{name}' the action {actions[name]!r}, which is not in "
                    f"{codec.space}."
                ) from error
            for options in (slice(a, b) for kind, a, b in codec.segments if kind == "choice"):
                if (mask := allowed[name][options]).any() and not mask @ rows[name][options]:
                    raise UserCodeError(
                        f"{self._label} gave '{name}' the action {actions[name]!r}, which its mask "
                        "forbids. Give the script a parameter `infos`, and obey "
                        f"infos[{name!r}]['action_mask']."
                    )
            rows[name] *= allowed[name]  # a bit that a mask fixes is not the script's to choose
        return rows
