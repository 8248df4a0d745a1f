"""A small game with a switch for each feature of an environment. It keeps its own record."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

AGENTS = ["a0", "a1", "b0", "b1"]
ROUNDS = 5
ACTIONS = {
    "box": lambda: spaces.Box(-3, 7, (2,)),
    "discrete": lambda: spaces.Discrete(4, start=1),
    "nested": lambda: spaces.Dict(
        bits=spaces.MultiBinary(2), pick=spaces.MultiDiscrete([2, 3]), push=spaces.Box(0, 1, (1,))
    ),
}
OPTIONS = {"box": 1, "discrete": 4, "nested": 7}  # a mask's size; a Box should refuse any
CHOICES = {"box": [], "discrete": [slice(0, 4)], "nested": [slice(2, 4), slice(4, 7)]}


@dataclass
class Episode:
    seed: int
    moves: dict = field(default_factory=lambda: defaultdict(list))  # (observation, mask, action)
    returns: dict = field(default_factory=lambda: dict.fromkeys(AGENTS, 0.0))


finished, illegal = [], []  # episodes and moves, of all copies in this process


class Together(ParallelEnv):
    """Pays each agent for actions that follow what it sees. Chance never depends on actions."""

    metadata = {"name": "combination"}

    def __init__(self, actions, masks, leave):
        self.possible_agents, self.kind, self.masks, self.leave = AGENTS, actions, masks, leave
        parts = {"own": spaces.Box(-5, 5, (3,)), "others": spaces.Box(-1, 1, (3, 2))}
        if masks == "observed":
            parts["action_mask"] = spaces.Box(0, 1, (OPTIONS[actions],), np.int8)
        self.sees, self.acts = spaces.Dict(parts), ACTIONS[actions]()

    def observation_space(self, agent):
        return self.sees

    def action_space(self, agent):
        return self.acts

    def reset(self, seed=None, options=None):
        self.rng, self.episode, self.agents = np.random.default_rng(seed), Episode(seed), AGENTS[:]
        self.seen, self.allowed, self.infos = {}, {}, {}
        self.moves_left = dict.fromkeys(AGENTS, ROUNDS)
        self.leavers = {"a1", "b0"} if self.leave else set()
        for agent in sorted(self.leavers):
            self.moves_left[agent] = self.rng.integers(1, ROUNDS)
        for agent in AGENTS:
            self.deal(agent)
        return dict(self.seen), dict(self.infos)

    def step(self, actions):
        acted = self.agents
        rewards = {agent: self.move(agent, actions[agent]) for agent in acted}
        self.agents = [agent for agent in acted if self.moves_left[agent]]
        ends = [{agent: self.ends(agent)[which] for agent in acted} for which in (0, 1)]
        seen, infos = ({agent: each[agent] for agent in acted} for each in (self.seen, self.infos))
        return seen, rewards, *ends, infos

    def deal(self, agent):
        others = self.rng.uniform(-1, 1, (3, 2)) * (self.rng.random((3, 1)) < 0.7)
        own = self.rng.uniform(-5, 5, 3)
        self.seen[agent] = {"own": own.astype("f4"), "others": others.astype("f4")}
        self.allowed[agent], self.infos[agent] = np.ones(OPTIONS[self.kind], bool), {}
        if self.masks != "none":
            mask = self.allowed[agent] = self.rng.random(OPTIONS[self.kind]) < 0.5
            for choice in CHOICES[self.kind]:
                mask[self.rng.integers(choice.start, choice.stop)] = True
            if self.masks == "observed":
                self.seen[agent]["action_mask"] = mask.astype(np.int8)
            else:
                self.infos[agent]["action_mask"] = mask

    def move(self, agent, action):
        seen, mask, values = self.seen[agent], self.allowed[agent], flat(self.acts, action)
        if not is_legal(self.acts, action, mask):
            illegal.append((agent, action, mask))
        self.episode.moves[agent].append((seen, mask, action))
        reward = float(values @ np.resize(seen["own"], len(values)) / 10 + seen["others"].sum())
        self.episode.returns[agent] += reward
        self.moves_left[agent] -= 1
        self.deal(agent)
        self.infos[agent]["cost"] = float(values[0] ** 2)
        if not any(self.moves_left.values()):
            finished.append(self.episode)
        return reward

    def ends(self, agent):
        """Whether it is terminated, and whether it is truncated."""
        over = not self.moves_left[agent]
        return over and agent in self.leavers, over and agent not in self.leavers


class InTurns(AECEnv):
    metadata = {"name": "combination"}

    def __init__(self, game):
        self.game, self.possible_agents = game, AGENTS

    def observation_space(self, agent):
        return self.game.sees

    def action_space(self, agent):
        return self.game.acts

    def observe(self, agent):
        return self.game.seen[agent]

    def reset(self, seed=None, options=None):
        _, self.infos = self.game.reset(seed)
        self.agents, self.agent_selection = AGENTS[:], AGENTS[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(AGENTS, 0.0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(AGENTS, False) for _ in range(2))

    def step(self, action):
        agent, game = self.agent_selection, self.game
        if not game.moves_left[agent]:
            return self._was_dead_step(action)
        self._clear_rewards()
        self.rewards[agent], self._cumulative_rewards[agent] = game.move(agent, action), 0.0
        self._accumulate_rewards()
        self.terminations[agent], self.truncations[agent] = game.ends(agent)
        self.infos[agent] = game.infos[agent]
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._deads_step_first()


def make(actions, masks, turns, leave):
    game = Together(actions, masks, leave)
    return InTurns(game) if turns else game


def flat(space, action):
    """The bits and one-hot options in a mask's order, then any Box."""
    return spaces.flatten(space, action).astype(float)


def is_legal(space, action, mask):
    if not space.contains(action):
        return False
    return isinstance(space, spaces.Box) or not flat(space, action)[: len(mask)][~mask].any()


def rule(actions, observations, infos):
    """The first option that is allowed, and the middle of a Box. It leaves one agent out."""
    chosen = {}
    for agent in observations.keys() - {"a1"}:
        mask = infos[agent]["action_mask"]
        picks = [mask[choice].argmax() for choice in CHOICES[actions]]
        nested = {"bits": mask[:2], "pick": picks, "push": [0.5]}
        chosen[agent] = {"box": [2, 2], "discrete": 1 + sum(picks), "nested": nested}[actions]
    return chosen


box_rule, discrete_rule, nested_rule = (partial(rule, actions) for actions in ACTIONS)


def network(inputs, outputs):
    """A user's, whose dropout must act in updates and nowhere else."""
    layers = torch.nn.Linear(inputs, 8), torch.nn.Tanh(), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, outputs))
