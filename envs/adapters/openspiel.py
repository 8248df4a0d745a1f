"""OpenSpiel's games. Chance moves by itself, and a step is a turn, or a move by all at once."""

import difflib
from collections.abc import Mapping
from random import Random
from typing import Any

import numpy as np
from gymnasium import spaces

from maddpg.core.errors import MaddpgError, refuse_if, require

PREFIX = "openspiel/"


class OpenSpiel:
    """In RLlib's convention: whoever is given an observation acts next."""

    def __init__(self, game: str, /, render_mode: str | None = None, **parameters: Any) -> None:
        refuse_if(render_mode, "OpenSpiel's games cannot be rendered.")
        self.game = load(game, parameters)
        self.possible_agents = players(self.game)
        kind, width = self.game.get_type(), self.game.num_distinct_actions()
        self.recalls = kind.provides_information_state_tensor
        size = getattr(
            self.game,
            "information_state_tensor_size" if self.recalls else "observation_tensor_size",
        )()
        seen = spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.observation_spaces = dict.fromkeys(self.possible_agents, seen)
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(width))
        self._chance = Random()

    def reset(self, *, seed: int | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self._chance.seed(int(seed))
        self._state, self._paid = self.game.new_initial_state(), [0.0] * len(self.possible_agents)
        return self._deal()

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        state, names = self._state, self.possible_agents
        if state.is_simultaneous_node():
            state.apply_actions([int(actions.get(name, 0)) for name in names])
        else:
            state.apply_action(int(actions[names[state.current_player()]]))
        observations, infos = self._deal()
        before, self._paid = self._paid, state.returns()
        rewards = {n: now - old for n, now, old in zip(names, self._paid, before, strict=True)}
        return observations, rewards, {"__all__": state.is_terminal()}, {}, infos

    def view(self, state: Any, player: int) -> tuple[np.ndarray, np.ndarray]:
        """What a player observes there, and its mask."""
        tensor = state.information_state_tensor if self.recalls else state.observation_tensor
        mask = np.array(state.legal_actions_mask(player), np.int8)
        return np.array(tensor(player), np.float32), mask

    def _deal(self) -> tuple[dict, dict]:
        state, observations, infos = self._state, {}, {}
        while state.is_chance_node():
            state.apply_action(*self._chance.choices(*zip(*state.chance_outcomes(), strict=True)))
        for player in movers(state):
            name = self.possible_agents[player]
            observations[name], mask = self.view(state, player)
            infos[name] = {"action_mask": mask}
        return observations, infos


def load(name: str, parameters: Mapping[str, Any]) -> Any:
    pyspiel = require("pyspiel", "openspiel")
    kinds = {kind.short_name: kind for kind in pyspiel.registered_games()}
    if (short := name.partition("(")[0]) not in kinds:
        near = difflib.get_close_matches(short, kinds, 3)
        raise MaddpgError(f"OpenSpiel has no game '{short}'. Near it: {', '.join(near) or 'none'}.")
    known = kinds[short].parameter_specification
    for key in parameters.keys() - known.keys():
        raise MaddpgError(f"env.kwargs.{key} is no parameter of {short}: it has {[*known]}.")
    typed = {
        k: float(x) if type(known[k]) is float and type(x) is int else x
        for k, x in parameters.items()
    }
    try:
        game = pyspiel.load_game(name, typed) if typed else pyspiel.load_game(name)
    except (pyspiel.SpielError, TypeError, IndexError) as error:
        raise MaddpgError(f"OpenSpiel cannot load {name}: {error}") from error
    kind = game.get_type()
    if kind.dynamics == kind.Dynamics.MEAN_FIELD:
        raise MaddpgError(f"{short} is a mean-field game, which has no single players to train.")
    if kind.chance_mode == kind.ChanceMode.SAMPLED_STOCHASTIC:
        raise MaddpgError(f"{short} has sampled chance, which no seed of ours can repeat.")
    if not (kind.provides_information_state_tensor or kind.provides_observation_tensor):
        raise MaddpgError(f"{short} has no tensors: it describes its states only as text.")
    return game


def players(game: Any) -> list[str]:
    return [f"player_{index}" for index in range(game.num_players())]


def movers(state: Any) -> list[int]:
    if state.is_simultaneous_node():
        return [player for player in range(state.num_players()) if state.legal_actions(player)]
    return [] if state.is_terminal() else [state.current_player()]


def teams(env_id: Any, parameters: Mapping[str, Any]) -> dict[str, list[str]]:
    """Each player is a team, unless all win together. Empty for any other environment."""
    if not str(env_id).startswith(PREFIX):
        return {}
    game = load(env_id.removeprefix(PREFIX), parameters)
    kind, names = game.get_type(), players(game)
    return (
        {} if kind.utility == kind.Utility.IDENTICAL or len(names) == 1 else {n: [n] for n in names}
    )
