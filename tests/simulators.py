"""Small stand-ins for what heavy simulators and research code do."""

import os
import zlib
from collections import Counter

import gymnasium
import numpy as np
from gymnasium import spaces

from maddpg.benchmark.games import Game

SIGN, COIN = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
HIDDEN = {}
WORLD = {"clock": 0, "open": 0}  # what a C library keeps in its globals
STREAMS = Counter()


def unseeded():
    """A new generator that no episode's seed reaches. A test gets the same ones in every run,
    since true chance now and then repeats itself for as long as a probe looks."""
    STREAMS[test := os.environ["PYTEST_CURRENT_TEST"]] += 1
    return np.random.default_rng([zlib.crc32(test.encode()), STREAMS[test]])


class Signs(Game):
    """Each agent earns 1 for the option that matches its sign."""

    sees, acts = SIGN, COIN

    def __init__(self, agents=2, length=5):
        self.possible_agents, self.length = [f"bot_{i}" for i in range(agents)], length

    def advance(self, actions):
        return [float(a == (sign > 0)) for a, sign in zip(actions, self.signs, strict=True)]

    def views(self):
        self.signs = self.rng.choice(np.float32([-1, 1]), len(self.possible_agents))
        return self.signs[:, None]


class Spikes(Signs):
    """Beside its sign, each agent reads a force that is 0 four times in five."""

    sees = spaces.Box(-9, 9, (2,))

    def views(self):
        signs = super().views()
        forces = self.rng.uniform(-9, 9, signs.shape) * (self.rng.random(signs.shape) < 0.2)
        return np.hstack([signs, forces], dtype=np.float32)


class Single(Signs):
    """An episode pays 1 on each of 20 ticks of a clock that all instances share."""

    def __init__(self, fault="clock"):
        super().__init__()
        self.fault, WORLD["open"] = fault, WORLD["open"] + 1
        if WORLD["open"] > 1 and fault == "raises":
            raise RuntimeError("The licence is in use.")
        if WORLD["open"] > 1 and fault == "crashes":
            os.kill(os.getpid(), 9)

    def start(self):
        WORLD["clock"] = 0
        if self.fault == "unseeded":
            self.rng = unseeded()

    def advance(self, actions):
        WORLD["clock"] += 1
        self.length = 0 if WORLD["clock"] >= 20 else 25
        return [1.0, 1.0]


class Subtle(Signs):
    """What its instances share shows only beside noise, for some seeds, or in its infos."""

    def __init__(self, fault, pay=1):
        super().__init__()
        self.fault, HIDDEN["pay"] = fault, pay

    def start(self):
        HIDDEN["clock"], HIDDEN["goal"] = 0, self.rng.integers(2)
        self.goal = HIDDEN["goal"]

    def advance(self, actions):
        HIDDEN["clock"] += 1
        noisy = HIDDEN["clock"] + unseeded().normal(0, 0.01)
        rewards = {"noise": noisy, "goal": float(HIDDEN["goal"] == self.goal)}
        return [rewards.get(self.fault, HIDDEN["pay"])] * 2

    def step(self, actions):
        *outcome, infos = super().step(actions)
        shown = {self.fault: {"clock": HIDDEN["clock"]}}
        return *outcome, dict.fromkeys(infos, shown)


class RandomGenerator(Signs):
    """It draws from NumPy's global stream, or from one that no seed reaches."""

    def __init__(self, seeded=True):
        super().__init__()
        self.seeded = seeded

    def reset(self, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed)

    def start(self):
        self.rng = np.random if self.seeded else unseeded()


class Levels(Signs):
    def reset(self, seed=None, options=None):
        self.level = options.pop("level")
        return super().reset(seed)

    def advance(self, actions):
        return [self.level] * 2


class Mapped(Signs):
    state_space = spaces.Dict(signs=spaces.Box(-1, 1, (2,)), time=spaces.Discrete(6))

    def state(self):
        return {"time": self.time, "signs": self.signs}


class Revived(gymnasium.Env):
    """RLlib's convention, 12 steps. An agent ends after its `lives` of moves, for `away` steps."""

    possible_agents = ["car_0", "car_1"]
    observation_spaces = dict.fromkeys(possible_agents, SIGN)
    action_spaces = dict.fromkeys(possible_agents, COIN)

    def __init__(self, lives=(3, 3), away=1):
        self.lives, self.away = dict(zip(self.possible_agents, lives, strict=True)), away

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return dict.fromkeys(self.lives, np.float32([0])), {}

    def step(self, actions):
        self.time += 1
        ages = {name: self.time % (life + self.away) for name, life in self.lives.items()}
        views = {a: np.float32([age / 5]) for a, age in ages.items() if age <= self.lives[a]}
        ended = {a: ages[a] == self.lives[a] for a in views} | {"__all__": False}
        return views, dict.fromkeys(actions, 1.0), ended, {"__all__": self.time == 12}, {}


class Orders:
    """Two agents each name their cue, of 3, for 4 steps. One wrong option is masked."""

    n_agents, episode_limit = 2, 4

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def deal(self):
        self.cues = getattr(self, "rng", np.random.default_rng(0)).integers(3, size=2)

    def play(self, actions):
        assert all(self.get_avail_actions()[i][action] for i, action in enumerate(actions))
        reward, self.time = float(np.mean(self.cues == actions)), self.time + 1
        self.deal()
        return reward, self.time == self.episode_limit

    def get_obs(self):
        return list(np.eye(3)[self.cues])

    def get_state(self):
        return np.concatenate(self.get_obs())

    def get_avail_actions(self):
        return [[int(option != (cue + 1) % 3) for option in range(3)] for cue in self.cues]


class Epymarl(Orders):
    def __init__(self, values=3):
        self.values = values

    def get_env_info(self):
        return {"n_agents": 2, "obs_shape": 3, "state_shape": 6, "n_actions": 3}

    def reset(self):
        self.time = 0
        self.deal()

    def step(self, actions):
        reward, over = self.play(actions)
        if self.values == 5:
            return self.get_obs(), reward, False, over, {"battle_won": True}
        return reward, over, {"episode_limit": over, "battle_won": True}


class Harl(Orders):
    observation_space, action_space = [[3, [1, 3]]] * 2, [spaces.Discrete(3)] * 2
    share_observation_space = [spaces.Box(0, 1, (6,))] * 2

    def __init__(self, dies=False):
        self.dies = dies

    def reset(self):
        self.time = 0
        self.deal()
        return self.get_obs(), [self.get_state()] * 2, self.get_avail_actions()

    def step(self, actions):
        assert actions.shape == (2, 1)
        dead = self.dies and self.time > 0
        reward, over = self.play([actions[0, 0], self.cues[1] if dead else actions[1, 0]])
        infos = [{"bad_transition": over, "battle_won": True}] * 2
        shown = self.get_obs(), [self.get_state()] * 2
        return *shown, [[reward]] * 2, [over, over or self.dies], infos, self.get_avail_actions()


class Foreign:
    def reset(self):
        return [np.zeros(4), np.zeros(4)], "ready"

    def step(self, actions):
        return {"seen": np.zeros((2, 4))}, 0.5


class Planes(Game):
    """Each agent sees one warm cell on the second of two planes, and says if it has a neighbour."""

    length, acts = 2, COIN

    def __init__(self, side=16, agents=2):
        self.possible_agents = [f"bot_{i}" for i in range(agents)]
        self.sees, self.side = spaces.Box(0, 2, (side, side, 2)), side

    def advance(self, actions):
        return [float(a == paired) for a, paired in zip(actions, self.paired, strict=True)]

    def views(self):
        self.paired = self.rng.integers(2, size=len(self.possible_agents))
        for paired in self.paired:
            planes = np.zeros(self.sees.shape, np.float32)
            x, y = self.rng.integers(self.side - 1, size=2)
            planes[x, y, 1] = self.rng.uniform(1, 2)
            planes[(x + 1, y, 0) if paired else (*self.rng.integers(self.side, size=2), 0)] = 1
            yield planes
