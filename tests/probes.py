"""Tiny tasks with known optima. Each isolates one trait of an environment.

Every best return is 1 per agent, and is reached only by reading the observation.
"""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import OrderEnforcingWrapper, parallel_to_aec

UNIT = spaces.Box(-1, 1, (1,))


class Probe(ParallelEnv):
    """Each agent is shown a goal from 0 to 2 and paid for the action that matches it."""

    metadata = {"name": "probe"}
    render_mode = None
    possible_agents = ["a", "b"]
    seen = spaces.Box(0, 1, (3,))
    done = spaces.Discrete(3)
    length = 1

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.done

    def observe(self, agent):
        return np.eye(3, dtype=np.float32)[self.goals[agent]]

    def pay(self, agent, actions):
        return float(actions[agent] == self.goals[agent])

    def info(self, agent):
        return {}

    def playing(self):
        return list(self.possible_agents) if self.time < self.length else []

    def draw(self):
        self.goals = {agent: int(self.rng.integers(3)) for agent in self.possible_agents}

    def reset(self, seed=None, options=None):
        self.rng, self.time = np.random.default_rng(seed), 0
        self.agents = self.playing()
        self.draw()
        return {a: self.observe(a) for a in self.agents}, {a: self.info(a) for a in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.action_space(a).contains(action) for a, action in actions.items()), actions
        rewards = {agent: self.pay(agent, actions) / self.length for agent in self.agents}
        self.time += 1
        self.draw()
        before, self.agents = self.agents, self.playing()
        shown = list(dict.fromkeys(before + self.agents))
        return (
            {a: self.observe(a) for a in shown},
            {a: rewards.get(a, 0.0) for a in shown},
            {a: a not in self.agents for a in shown},
            dict.fromkeys(shown, False),
            {a: self.info(a) for a in shown},
        )


def closeness(action, space, goal):
    """1 at the point of a Box that stands for `goal`, falling to 0 half the range away."""
    share = (np.asarray(action) - space.low) / (space.high - space.low)
    return float(1 - np.minimum(4 * (share - (0.1 + 0.4 * goal)) ** 2, 1).mean())


class BoxBounds(Probe):
    done = spaces.Box(np.array([[0, -3], [10, -0.4]]), np.array([[1, 7], [20, 0.4]]), dtype=float)

    def pay(self, agent, actions):
        return closeness(actions[agent], self.done, self.goals[agent])


class DiscreteStart(Probe):
    seen, done = spaces.Discrete(3, start=5), spaces.Discrete(3, start=-1)

    def observe(self, agent):
        return 5 + self.goals[agent]

    def pay(self, agent, actions):
        return float(actions[agent] + 1 == self.goals[agent])


class MultiChoice(Probe):
    done = spaces.MultiDiscrete([3, 4], start=[0, 1])

    def pay(self, agent, actions):
        return float(list(actions[agent]) == [self.goals[agent], 4 - self.goals[agent]])


class Bits(Probe):
    done = spaces.MultiBinary(3)

    def pay(self, agent, actions):
        return float((actions[agent] == self.observe(agent)).all())


class Nested(Probe):
    seen = spaces.Dict(
        noise=spaces.Box(-1, 1, (2, 2), float),
        clue=spaces.Tuple([spaces.MultiBinary(1), spaces.Box(0, 2000, (), np.int64)]),
    )
    done = spaces.Dict(say=spaces.Discrete(3), move=spaces.Tuple([UNIT, spaces.MultiBinary(1)]))

    def observe(self, agent):
        clue = np.zeros(1, np.int8), np.array(1000 * self.goals[agent])
        return {"noise": self.rng.uniform(-1, 1, (2, 2)), "clue": clue}

    def pay(self, agent, actions):
        goal, (move, bit) = self.goals[agent], actions[agent]["move"]
        parts = actions[agent]["say"] == goal, closeness(move, UNIT, goal), bit[0] == goal % 2
        return float(np.mean(parts))


class MaskInInfo(Probe):
    """In the second step the goal is forbidden, and the action after it is the next best."""

    length = 2

    def info(self, agent):
        forbidden = self.goals[agent] if self.time == 1 else None
        return {"action_mask": (np.arange(3) != forbidden).astype(np.int8)}

    def pay(self, agent, actions):
        assert self.time == 0 or actions[agent] != self.goals[agent], "a masked action was played"
        return (1.5, 0.5, -0.5)[(actions[agent] - self.goals[agent]) % 3]


class MaskInObservation(MaskInInfo):
    seen = spaces.Dict(observation=Probe.seen, action_mask=spaces.MultiBinary(3))

    def observe(self, agent):
        return {"observation": super().observe(agent)} | super().info(agent)

    def info(self, agent):
        return {}


class Pixels(Probe):
    """A dot anywhere in the goal's third of the picture."""

    seen = spaces.Box(0, 255, (12, 12, 3), np.uint8)

    def observe(self, agent):
        image = np.zeros(self.seen.shape, np.uint8)
        row, column = self.rng.integers(11), 4 * self.goals[agent] + self.rng.integers(3)
        image[row : row + 2, column : column + 2] = 255
        return image


class Unlike(Probe):
    """Different spaces, interleaved, under names that are not identifiers or even text."""

    possible_agents = ["rover/1.é", 7, ("rover", 2)]

    def observation_space(self, agent):
        return spaces.Discrete(3) if agent == 7 else self.seen

    def action_space(self, agent):
        return self.done if agent == 7 else UNIT

    def observe(self, agent):
        return self.goals[agent] if agent == 7 else super().observe(agent)

    def pay(self, agent, actions):
        if agent == 7:
            return super().pay(agent, actions)
        return closeness(actions[agent], UNIT, self.goals[agent])


class ComeAndGo(Probe):
    """`a` leaves after two of four steps, and `b` joins after one."""

    length = 4

    def playing(self):
        return [["a"], ["a", "b"], ["b"], ["b"], []][self.time]

    def pay(self, agent, actions):
        return super().pay(agent, actions) * self.length / {"a": 2, "b": 3}[agent]


class ReusedArray(Probe):
    length = 3

    def observe(self, agent):
        array = vars(self).setdefault(f"array_{agent}", np.zeros(3, np.float32))
        array[:] = super().observe(agent)
        return array


class Signal(Probe):
    """`a` sees the goal and speaks; a step later `b`, who hears only that, must name it."""

    length = 2

    def draw(self):
        if self.time == 0:
            super().draw()
            self.heard = np.zeros(3, np.float32)

    def observe(self, agent):
        return super().observe("a") if agent == "a" else self.heard

    def pay(self, agent, actions):
        self.heard = np.eye(3, dtype=np.float32)[actions["a"]]
        return 2.0 * (self.time == 1 and actions["b"] == self.goals["a"])


class HiddenLuck(Probe):
    """Each reward has a large random part that only state() reveals."""

    def draw(self):
        super().draw()
        self.luck = self.rng.choice([-3.0, 3.0])

    def state(self):
        return np.array([self.luck])

    def step(self, actions):
        luck = self.luck
        observations, rewards, *rest = super().step(actions)
        return observations, {a: reward + luck for a, reward in rewards.items()}, *rest


class PartnersLuck(Probe):
    """`a`'s reward has a huge random part that only `b` observes, so `a` needs a central critic."""

    done = UNIT

    def observe(self, agent):
        return super().observe(agent) if agent == "a" else np.full(3, self.luck, np.float32)

    def draw(self):
        super().draw()
        self.luck = self.rng.integers(2)

    def pay(self, agent, actions):
        return closeness(actions["a"], UNIT, self.goals["a"]) + 100 * (self.luck - 0.5)


class Patience(Probe):
    """Each agent takes 1 now (action 0), or waits a step in a room for that room's prize.

    With a discount of a half only goal 0 is worth the wait: goal 1's prize is too small, and goal
    2 leads to goal 0's room with the prize masked. Whoever ends is shown that room too, so a value
    that ran on past the end would never wait.
    """

    seen, done, length = spaces.Box(0, 1, (5,)), spaces.Discrete(2), 2
    PRIZES, BEST = (3.0, 1.4, 3.0), (1, 0, 0)

    def draw(self):
        if self.time == 0:
            super().draw()
            self.waiting = list(self.possible_agents)

    def playing(self):
        return list(self.possible_agents) if self.time == 0 else self.waiting * (self.time == 1)

    def observe(self, agent):
        room = 4 if self.goals[agent] == 1 and agent in self.agents else 3
        return np.eye(5, dtype=np.float32)[room if self.time else self.goals[agent]]

    def info(self, agent):
        return {"action_mask": np.int8([1, not (self.time == 1 and self.goals[agent] == 2)])}

    def pay(self, agent, actions):
        if self.time:
            assert self.info(agent)["action_mask"][actions[agent]], "a masked action was played"
            return 2 * self.PRIZES[self.goals[agent]] * actions[agent]
        if not actions[agent]:
            self.waiting.remove(agent)
        return 2.0 * (not actions[agent])


class Delayed(gymnasium.Env):
    """One agent, paid only at the end of five steps for its very first action."""

    observation_space = spaces.MultiDiscrete([6, 3, 2])
    action_space = spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.view = np.array([0, self.np_random.integers(3), 0])
        return self.view.copy(), {}

    def step(self, action):
        if self.view[0] == 0:
            self.view[2] = action == self.view[1]
        self.view[0] += 1
        over = self.view[0] == 5
        return self.view.copy(), float(over and self.view[2]), bool(over), False, {}


def aec_only():
    """The extra wrapper keeps PettingZoo from just unwrapping the parallel environment inside."""
    return OrderEnforcingWrapper(parallel_to_aec(Probe()))


LADDER = (
    *(BoxBounds, DiscreteStart, MultiChoice, Bits, Nested, MaskInInfo, MaskInObservation),
    *(Pixels, Unlike, ComeAndGo, ReusedArray, Signal, Delayed, aec_only),
)
