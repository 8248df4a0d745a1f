"""Masks: their forms, their places, and that every player obeys them."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import FlattenObservation, TimeLimit
from pettingzoo.utils import OrderEnforcingWrapper, parallel_to_aec

import maddpg
from maddpg import MaddpgError
from maddpg.core.spaces.layout import Agent
from tests import probes
from tests.helpers import build, command, quick_train

UNIT, THREE, BITS = probes.UNIT, spaces.Discrete(3), spaces.MultiBinary(3)


def read(space, observation=None, info=None, seen=UNIT):
    return Agent("a", seen, space).mask(observation, info)


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (THREE, [0, 1, 1], [0, 1, 1]),
        (THREE, np.array([[0.0, 0.2, 0.8]]), [0, 1, 1]),
        (THREE, [np.array([False, True, True])], [0, 1, 1]),
        (spaces.MultiDiscrete([2, 3]), (np.array([1, 0]), np.array([0, 0, 1])), [1, 0, 0, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), [1, 0, 0, 0, 1], [1, 0, 0, 0, 1]),
        (spaces.MultiDiscrete([2, 2]), np.array([[1, 0], [0, 1]]), [1, 0, 0, 1]),
        (spaces.Dict(move=UNIT, say=spaces.Discrete(2)), {"say": [0, 1]}, [1, 0, 1]),
        (spaces.Dict(move=UNIT, say=spaces.Discrete(2)), [0, 1], [1, 0, 1]),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (None, [0, 1]), [1, 1, 0, 1]),
        (BITS, np.array([False, True, True]), [0, 1, 1]),
    ],
)
def test_the_forms_of_a_mask(space, mask, allowed):
    assert read(space, info={"action_mask": mask}).allowed.tolist() == allowed


def random_space_and_mask(rng, depth=0):
    def options(n):
        return rng.integers(2, size=n, dtype=np.int8)

    kind = rng.integers(6 if depth < 2 else 4)
    if kind == 0:
        return spaces.Discrete(3, start=int(rng.integers(-2, 3))), options(3)
    if kind == 1:
        counts = rng.integers(2, 4, (2, 2))
        return spaces.MultiDiscrete(counts), tuple(tuple(map(options, row)) for row in counts)
    if kind == 2:
        return spaces.MultiBinary([2, 2]), rng.integers(3, size=(2, 2), dtype=np.int8)
    if kind == 3:
        return spaces.Box(1, 1, (1,)), None
    parts, masks = zip(*(random_space_and_mask(rng, depth + 1) for _ in range(2)), strict=True)
    if kind == 4:
        return spaces.Tuple(parts), masks
    return spaces.Dict(x=parts[0], y=parts[1]), {"x": masks[0], "y": masks[1]}


@pytest.mark.parametrize("seed", range(25))
def test_a_mask_allows_what_gymnasium_samples_under_it(seed):
    space, mask = random_space_and_mask(rng := np.random.default_rng(seed))
    space.seed(seed)
    agent = Agent("a", UNIT, space)
    ours = [agent.random_action(rng, None, {"action_mask": mask}) for _ in range(60)]
    theirs = [space.sample(mask) for _ in range(60)]
    ours, theirs = (np.array([spaces.flatten(space, a) for a in each]) for each in (ours, theirs))
    assert (ours.min(0) == theirs.min(0)).all() and (ours.max(0) == theirs.max(0)).all()


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (THREE, [1, 1], r"action_mask of 'a' has 2 entries.*3 discrete"),
        (THREE, [0, -np.inf, 0], "holds -inf"),
        (THREE, "abc", "not numbers"),
        (UNIT, [1], "Box.* takes no mask"),
        (spaces.Tuple([UNIT, THREE]), ([1], [1, 1, 1]), "Box.* takes no mask"),
        (spaces.MultiDiscrete([2, 3]), ([1, 1, 1], [1, 1]), r"has 3 entries.*Discrete\(2\)"),
        (spaces.Dict(say=THREE), {"sya": [1, 1, 1]}, "has the key 'sya'"),
    ],
)
def test_a_mask_that_cannot_be_obeyed_is_refused_by_name(space, mask, message):
    with pytest.raises(MaddpgError, match=message):
        read(space, info={"action_mask": mask})


def test_masks_are_found_deep_in_an_observation_and_joined_with_the_infos():
    seen = spaces.Dict(inner=spaces.Dict(action_mask=BITS, view=UNIT))
    observation = {"inner": {"action_mask": [1, 1, 0]}}
    assert read(THREE, observation, None, seen).allowed.tolist() == [1, 1, 0]
    assert read(THREE, observation, {"avail_actions": [0, 1, 1]}, seen).allowed.tolist() == [
        0,
        1,
        0,
    ]
    assert read(THREE, info={"legal_actions": [2]}).allowed.tolist() == [0, 0, 1]
    assert read(THREE, info={"available_actions": [0, 1, 2]}).allowed.all()
    assert read(THREE, info={"avail_actions": 7}) is None
    declared_as_bits = read(BITS, observation, None, seen)  # it could never hold a 2
    assert declared_as_bits.allowed.tolist() == [1, 1, 0] and not declared_as_bits.fixed_on.any()


class Guarded(probes.Probe):
    """The goal is forbidden, though it pays."""

    length = 2

    def allowed(self, agent):
        return (np.arange(3) != self.goals[agent]).astype(np.int8)

    def pay(self, agent, actions):
        assert actions[agent] != self.goals[agent], "a masked action was played"
        return 0.0


class InOneInfo(Guarded):
    def shared(self):
        return {"action_mask": {agent: self.allowed(agent) for agent in self.possible_agents}}

    def reset(self, seed=None, options=None):
        return super().reset(seed)[0], self.shared()

    def step(self, actions):
        return *super().step(actions)[:4], self.shared()


class ByMethod(Guarded):
    def action_mask(self, agent):
        return self.allowed(agent)


class ByMethodForAll(Guarded):
    def action_masks(self):
        return np.array([self.allowed(agent) for agent in self.possible_agents])


class ByProperty(Guarded):
    action_mask = property(lambda self: {agent: self.allowed(agent) for agent in self.agents})


class BesideTheObservation(Guarded):
    def observe(self, agent):
        return {"observation": super().observe(agent), "action_mask": self.allowed(agent)}


@pytest.mark.parametrize(
    "env", [InOneInfo, ByMethod, ByMethodForAll, ByProperty, BesideTheObservation]
)
def test_a_mask_is_obeyed_wherever_it_is_put(env):
    policy, game = quick_train(env).policy, maddpg.envs.make(f"{__name__}:{env.__name__}")
    for seed in range(20):
        game.step(policy.act(*game.reset(seed=seed)))
    with pytest.raises(MaddpgError, match="a masked action was played"):
        quick_train(Guarded)


class Switches(probes.Probe):
    """One bit is fixed off, one is fixed on, and one is free."""

    seen = spaces.Dict(action_mask=spaces.Box(0, 2, (3,), np.int8))
    done = BITS

    def observe(self, agent):
        return {"action_mask": np.roll(np.int8([0, 1, 2]), self.goals[agent])}

    def pay(self, agent, actions):
        off, on, free = np.roll(actions[agent], -self.goals[agent])
        assert (off, on) == (0, 1)
        return float(free)


@pytest.mark.slow
def test_fixed_bits_hold_in_training_in_a_policy_and_in_its_export():
    result, env = quick_train(Switches, 600), Switches()
    assert env.step(result.policy.act(*env.reset(seed=0)))[1] == {"a": 1, "b": 1}
    command("export", f"run={result.run_dir}")  # which compares the model with the policy


class Solo(gymnasium.Env):
    """Only the option after the time is allowed."""

    observation_space, action_space = UNIT, THREE

    def allowed(self):
        return np.arange(3) == (self.time + 1) % 3

    def observe(self):
        return np.zeros(1, np.float32)

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.allowed()[action], "a masked action was played"
        self.time += 1
        return self.observe(), 0.0, self.time == 4, False, {}


class Masker(gymnasium.Wrapper):
    def action_masks(self):
        return self.unwrapped.allowed()


class SoloShowingItsMask(Solo):
    observation_space = spaces.Dict(action_mask=BITS)

    def observe(self):
        return {"action_mask": self.allowed().astype(np.int8)}


class SoloAllowingAll(Solo):
    def action_masks(self):
        return np.ones(3, bool)


class SoloAllowingAllInItsInfo(Solo):
    def step(self, action):
        return *super().step(action)[:4], {"action_mask": np.ones(3, bool)}


@pytest.mark.parametrize(
    ("make", "wrappers"),
    [
        (lambda: TimeLimit(Masker(Solo()), 9), []),
        (lambda: TimeLimit(Masker(SoloAllowingAll()), 9), []),
        (lambda: TimeLimit(FlattenObservation(SoloShowingItsMask()), 9), []),
        (lambda: gymnasium.vector.SyncVectorEnv([lambda: Masker(Solo())]), []),
        (lambda: OrderEnforcingWrapper(parallel_to_aec(ByMethod())), []),
        (lambda: Masker(SoloAllowingAllInItsInfo()), []),
        (lambda: gymnasium.make("Taxi-v4"), []),  # whose action_mask() takes a state
        (ByMethod, ["flatten_v0"]),
        (BesideTheObservation, ["flatten_v0", "pad_action_space_v0"]),
    ],
)
def test_a_mask_is_found_through_wrappers(make, wrappers):
    parts = build(make, {"env.num_envs": 2, "env.wrappers": wrappers}, steps=20)
    assert parts.collector.masked.all()


@pytest.mark.parametrize(
    ("info", "readings"),
    [
        ({"available_actions": [0, 1]}, "a mask that allows only option 1, or a list of both"),
        ({"legal_actions": [1, 1]}, r"\[1, 1\] is a mask, but \[0, 1\] would be a list"),
    ],
)
def test_a_mask_with_two_readings_is_refused_with_both(info, readings):
    with pytest.raises(MaddpgError, match=readings):
        read(spaces.Discrete(2), info=info)


def test_what_can_only_be_a_list_or_only_a_mask_is_read_as_that():
    two, signed = spaces.Discrete(2), spaces.Discrete(3, start=-1)
    assert read(signed, info={"avail_actions": [-1, 0, 1]}).allowed.all()
    assert read(two, info={"legal_actions": [0, 1]}).allowed.all()
    assert read(two, info={"avail_actions": [False, True]}).allowed.tolist() == [0, 1]
    with pytest.raises(MaddpgError, match="not all options"):
        read(two, info={"legal_actions": [2]})


def test_bits_that_are_never_free_are_refused_but_a_fixed_opening_is_not():
    class Fixed(probes.Probe):
        done, length, free_from = BITS, 5, 5

        def info(self, agent):
            return {"action_mask": np.int8([1, 1, 1 + (self.free_from == self.time < 5)])}

        def pay(self, agent, actions):
            return 0.0

    with pytest.raises(MaddpgError, match=r"its 1s fix bits on.*or they allow bits"):
        build(Fixed, {"env.num_envs": 1}, steps=20)
    Fixed.free_from = 3
    assert not build(Fixed, {"env.num_envs": 32}, steps=20).collector.findings
