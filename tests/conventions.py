"""One random task, written in every convention."""

import gym
import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv

SEEN, DONE = spaces.Box(-9, 9, (2,)), spaces.Discrete(3)
OLD_SEEN, OLD_DONE = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Discrete(3)
NAMES = ["agent_0", "agent_1", "agent_2"]


class Task:
    """Agents end at random, and a time limit cuts off the rest. With `turns`, one acts at once."""

    turns = False

    def begin(self, seed):
        self.rng, self.time, self.left = np.random.default_rng(seed), 0, list(NAMES)
        self.limit = self.rng.integers(3, 9)
        self.deal()

    def deal(self):
        self.views = {a: self.rng.normal(size=2).astype(np.float32) for a in NAMES}
        self.notes = {a: {"action_mask": self.rng.permutation(np.int8([0, 1, 1]))} for a in NAMES}
        self.acting = self.left
        if self.turns and self.left:
            self.acting = [self.left[self.rng.integers(len(self.left))]]

    def advance(self, actions):
        assert all(self.notes[a]["action_mask"][actions[a]] for a in self.acting)
        played = sum(int(actions[a]) for a in self.acting)
        self.time += 1
        self.paid = {a: float(self.views[a][0]) + played for a in self.left}
        self.ended = {a: self.rng.random() < 0.15 for a in self.left}
        self.cut = {a: self.time == self.limit and not self.ended[a] for a in self.left}
        self.left = [a for a in self.left if not (self.ended[a] or self.cut[a])]
        self.deal()

    def dones(self):
        infos = {a: self.notes[a] | {"TimeLimit.truncated": self.cut.get(a)} for a in NAMES}
        return {a: a not in self.left for a in self.paid}, infos


def listed(by_agent, missing=None):
    return [by_agent.get(name, missing) for name in NAMES]


class Parallel(Task, ParallelEnv):
    possible_agents = NAMES
    agents = property(lambda self: self.acting)

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return DONE

    def reset(self, seed=None, options=None):
        self.begin(seed)
        return self.views, self.notes

    def step(self, actions):
        self.advance(actions)
        return self.views, self.paid, self.ended, self.cut, self.notes


class Loose(Parallel):
    """Every value in another shape, type or container, and the time limit as "__all__"."""

    def step(self, actions):
        views, paid, ended, cut, notes = super().step(actions)
        forms = (list, lambda x: x[None].astype(float), lambda x: torch.tensor(x).requires_grad_())
        views = [form(views[name]) for form, name in zip(forms, NAMES, strict=True)]
        paid = {name: np.array([[reward]]) for name, reward in paid.items()}
        ended = np.array(listed(ended, False))
        return views, paid, ended, {"__all__": any(cut.values())}, listed(notes)


class OldParallel(Task, ParallelEnv):
    possible_agents = NAMES
    agents = property(lambda self: self.acting)
    observation_spaces, action_spaces = (dict.fromkeys(NAMES, s) for s in (OLD_SEEN, OLD_DONE))

    def seed(self, seed):
        self.next_seed = seed

    def reset(self):
        self.begin(self.next_seed)
        return self.views

    def step(self, actions):
        self.advance(actions)
        return self.views, self.paid, *self.dones()

    def action_mask(self, agent):
        return self.notes[agent]["action_mask"]


class Tuples(Task, gymnasium.Env):
    observation_space, action_space = spaces.Tuple([SEEN] * 3), spaces.Tuple([DONE] * 3)

    def info(self):
        return {"action_mask": [note["action_mask"] for note in listed(self.notes)]}

    def reset(self, seed=None, options=None):
        self.begin(seed)
        return tuple(listed(self.views)), self.info()

    def step(self, actions):
        assert self.action_space.contains(actions)
        self.advance(dict(zip(NAMES, actions, strict=True)))
        flags = listed(self.ended, True), listed(self.cut, False)
        return tuple(listed(self.views)), listed(self.paid, 0), *flags, self.info()


class OldLists(Task, gym.Env):
    observation_space, action_space = [OLD_SEEN] * 3, [OLD_DONE] * 3
    seed = OldParallel.seed

    def reset(self):
        self.begin(self.next_seed)
        return listed(self.views)

    def step(self, actions):
        self.advance(dict(zip(NAMES, actions, strict=True)))
        dones, infos = self.dones()
        return listed(self.views), listed(self.paid, 0), listed(dones, True), listed(infos)

    def get_avail_actions(self):
        return [note["action_mask"] for note in listed(self.notes)]


class Rllib(Task, gymnasium.Env):
    observation_space = action_space = None
    observation_spaces, action_spaces = dict.fromkeys(NAMES, SEEN), dict.fromkeys(NAMES, DONE)

    def shown(self):
        return {a: self.views[a] for a in NAMES if a in self.acting or self.cut.get(a)}

    def reset(self, *, seed=None, options=None):
        self.begin(seed)
        self.cut = {}
        return self.shown(), self.notes

    def step(self, actions):
        assert list(actions) == self.acting
        self.advance(actions)
        ended = {name: True for name, flag in self.ended.items() if flag} | {"__all__": False}
        return self.shown(), self.paid, ended, {"__all__": self.time == self.limit}, self.notes


class OldRllib(Task, gym.Env):
    observation_space, action_space, _agent_ids = OLD_SEEN, OLD_DONE, set(NAMES)
    seed, shown, action_mask = OldParallel.seed, Rllib.shown, OldParallel.action_mask

    def reset(self):
        self.begin(self.next_seed)
        self.cut = {}
        return self.shown()

    def step(self, actions):
        self.advance(actions)
        dones, infos = self.dones()
        return self.shown(), self.paid, dones | {"__all__": not self.left}, infos


class Aec(Task, AECEnv):
    metadata, possible_agents, turns = {}, NAMES, True
    observation_space, action_space = Parallel.observation_space, Parallel.action_space

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.agents, self.infos, self.agent_selection = list(NAMES), self.notes, self.acting[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(NAMES, 0) for _ in range(2))
        self.terminations, self.truncations = (dict.fromkeys(NAMES, False) for _ in range(2))

    def observe(self, agent):
        return self.views[agent]

    def step(self, action):
        if self.agent_selection not in self.left:
            return self._was_dead_step(action)
        self.advance({self.agent_selection: action})
        self.rewards, self.terminations, self.truncations = self.paid, self.ended, self.cut
        self.infos = dict(self.notes)
        self.agent_selection = (self.acting or self.agents)[0]
        self._deads_step_first()


def in_turns(convention):
    return type(convention.__name__, (convention,), {"turns": True})
