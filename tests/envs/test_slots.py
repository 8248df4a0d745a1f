"""Agents that come and go under new names."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg.benchmark.teams import Fleet
from maddpg.data.returns import ACTING
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_parallel
from maddpg.networks.actor import MEMORY
from tests.helpers import build, first_algorithm, quick_train, weights, whole_and_part

FLEET = "maddpg.benchmark.teams:Fleet"
TWO = {"env.max_agents": 2, "env.num_envs": 1}
TWO |= {"agent.share_parameters": True, "agent.agent_id": False}  # as a run would choose


class Shifts:
    """Two at a time, who both hand over every `life` steps. Each is paid its own number.

    It follows RLlib's convention, with one space for all names.
    """

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Discrete(2)

    def __init__(self, life=3, cut=False):
        self.life, self.cut = life, cut

    def reset(self, seed=None, options=None):
        self.time = 0
        return self.views(self.crew()), {}

    def crew(self):
        return [f"hand_{2 * (self.time // self.life) + n}" for n in (1, 2)]

    def views(self, names):
        return {name: np.float32([name[5:]]) for name in names}

    def step(self, actions):
        before = self.crew()
        assert [*actions] == before
        self.time += 1
        ended, over = {name: name not in self.crew() for name in before}, self.time == 4 * self.life
        flags = [ended | {"__all__": over}, {"__all__": False}][:: -1 if self.cut else 1]
        seen = self.views(before + self.crew() * (not over))
        return seen, {name: float(name[5:]) for name in before}, *flags, {}


@pytest.mark.parametrize("cut", [False, True])
def test_no_return_passes_from_one_holder_of_a_slot_to_the_next(cut):
    keys = TWO | {"agent.gamma": 1.0, "agent.n_step": 10}
    learner = first_algorithm(build(partial(Shifts, cut=cut), keys, steps=12))
    replay, rows = learner.replay, np.arange(12)
    found = replay.links.look_ahead(rows, learner.rule, learner.context.rng)
    acting, numbers = replay.links.status[rows] == ACTING, replay.tables["features"][rows].numpy()
    assert (acting.sum(1) == 2).all() and len({*numbers[acting[:, 0], 0]}) == 2
    left = 3 - rows[:, None] % 3
    assert np.array_equal(found.returns[acting], (left * numbers)[acting])
    assert (found.discounts[acting] == cut).all()
    last = replay.tables["features"][found.ends].numpy()  # its own, if it is valued there
    assert np.array_equal(last[acting], cut * numbers[acting])


@pytest.mark.parametrize("agent", ["maddpg", "mappo"])
def test_a_new_holder_has_a_blank_memory_in_play_and_in_learning(agent):
    keys = TWO | {"agent.memory": "gru", "agent.memory_size": 3}
    keys |= {"agent.warmup_steps": 0} if agent == "maddpg" else {}
    parts = build(partial(Shifts, life=1), keys, agent, steps=3)
    learner = first_algorithm(parts)
    (actor,), (place,) = learner.actors, learner.agent_groups.groups
    (seen,), _ = learner.replay.read([np.array([[2]])], burn_in=8)
    own = place.own(seen)
    _, blank = actor.encode(own._replace(history=None), actor.initial_carry(1))
    assert own.features[:2, 0, 0].tolist() == [5, 6] and blank[MEMORY].any()
    assert torch.allclose(parts.collector.joint_behaviour.carries[0][MEMORY][:2], blank[MEMORY][:2])
    assert torch.allclose(actor.encode(own, {})[0][:2, :, -3:], blank[MEMORY][:2])

    (memory,) = learner.nets.critic.view.memories.values()
    (alone,), _ = learner.replay.read([np.array([[2]])], burn_in=0)
    codes = [memory(x.history.steps.features, x.history)[:, :6] for x in (seen, alone)]
    assert torch.allclose(*codes)


def test_the_score_is_the_sum_over_all_who_came():
    class Tipped(Shifts):
        def step(self, actions):
            seen, rewards, *rest = super().step(actions)
            return seen, rewards | {"hand_1": 100} if self.time == 8 else rewards, *rest

    report = maddpg.evaluate("random", Tipped, episodes=2, overrides={"env.max_agents": 2})
    assert report.score == 3 * sum(range(1, 9)) + 100


class Rivals(Shifts):
    def __init__(self, tipped):
        super().__init__()
        self.tipped = tipped

    def crew(self):
        return [f"{team}_{self.time // self.life}" for team in ("reds", "blue")]

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        tips = dict.fromkeys(self.tipped, 100) if self.time == 8 else {}
        return seen, dict.fromkeys(rewards, 0) | tips, *rest


def test_a_late_reward_goes_to_the_team_of_the_one_who_left_and_none_to_a_stranger():
    def score(*tipped):
        keys = {"env.max_agents": 2, "env.teams": {"reds": ["reds_*"], "blue": ["blue_*"]}}
        return maddpg.evaluate("random", partial(Rivals, tipped), episodes=2, overrides=keys).score

    assert (score("reds_0", "reds_1"), score("blue_0")) == (200, 0)
    with pytest.raises(maddpg.MaddpgError, match="'reds_9', who has not been"):
        score("reds_9")


def test_a_neighbour_who_never_was_is_refused_and_one_who_left_is_not():
    class Near(Shifts):
        def step(self, actions):
            *result, _ = super().step(actions)
            return *result, {name: {"neighbours": [heard]} for name in self.crew()}

    keys, heard = TWO | {"agent.communication": "attention"}, "hand_1"
    assert not build(Near, keys, steps=5).collector.current.neighbours[0, 2:].any()
    heard = "hand_l"
    with pytest.raises(maddpg.MaddpgError, match="'hand_l', who is no agent"):
        build(Near, keys, steps=5)


@pytest.mark.parametrize(
    ("env", "keys", "cause"),
    [
        (
            partial(Fleet, 5, 5),
            {"env.max_agents": 4},
            "5 agents are alive, but env.max_agents is 4",
        ),
        (partial(Fleet, 5, 5), {}, "set env.max_agents"),
        (Fleet, {"env.max_agents": 8, "agent.agent_id": True}, "agent.agent_id=false"),
        ("tennis", {"env.max_agents": 8}, "lists its agents"),
        (Fleet, {"env.max_agents": 8, "env.wrappers": ["frame_stack_v1"]}, "one agent's past"),
        (Fleet, {"env.max_agents": 8, "env.wrappers": ["FrameSkipParallelV1"]}, "one agent's past"),
        (Fleet, {"env.max_agents": 8, "env.teams": {"vans": ["van-*"]}}, "without its digits"),
    ],
)
def test_what_cannot_work_is_refused(env, keys, cause):
    with pytest.raises(maddpg.MaddpgError, match=cause):
        quick_train(env, 64, keys)


def test_kinds_have_their_own_slots_and_masks_and_neighbours_follow_the_names():
    class Depot(Fleet):
        possible_agents = ["crane7"]

        def action_space(self, agent):
            return spaces.Discrete(2) if agent.startswith("crane") else self.acts

        def action_masks(self, agent):
            return np.arange(4) == self.agents.index(agent)

        def _arrive(self, count):
            self.vans |= {f"van{50 + self.time + n}": np.array([1, 1, 8]) for n in range(count)}
            self.agents = list(self.vans)

        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], {"van50": {"neighbours": ["van51", "van3"]}}

    env = make_parallel(EnvConfig(max_agents=2), partial(Depot, 2, 2))
    assert env.possible_agents == [f"{kind}{n}" for kind in ("van", "crane") for n in range(4)]
    _, infos = env.reset(seed=0)
    assert infos["van0"]["neighbours"] == ["van1"] and infos["van1"]["action_mask"].argmax() == 1


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "steps"), [("mappo", 2500), ("maddpg", 20_000)])
def test_a_fleet_is_learned_and_plays_for_more_than_it_saw(agent, steps):
    keys = {"env.max_agents": 8} | ({"agent.rollout_steps": 256} if agent == "mappo" else {})
    result = maddpg.train(Fleet, steps, agent=agent, seed=1, overrides=keys, quiet=True)
    large = {"env.max_agents": 32, "env.kwargs": {"fewest": 32, "most": 32}}
    own, best = (
        maddpg.evaluate(player, FLEET, episodes=3, overrides=large).score
        for player in (result.run_dir, Fleet.optimum)
    )
    assert own > 0.85 * best
    env, earned = Fleet(32, 32), 0
    seen, _ = env.reset(seed=0)
    while env.agents:
        seen, rewards, *_ = env.step(result.policy.act({name: seen[name] for name in env.agents}))
        earned += sum(rewards.values())
    assert earned > 0.8 * best


@pytest.mark.slow
def test_slots_with_memories_and_messages_resume_exactly():
    keys = {"env.max_agents": 3, "env.kwargs": {"fewest": 1, "most": 3}, "env.num_envs": 2}
    keys |= {"agent.memory": "gru", "agent.communication": "attention", "agent.burn_in": 2}
    keys |= {"agent.rollout_steps": 32, "agent.epochs": 1, "train.compile": False}
    whole, part = whole_and_part(lambda: quick_train(FLEET, 128, keys, agent="mappo"), 50)
    assert weights(part) != weights(whole)
    maddpg.train(resume=part, overrides={"env.id": FLEET}, quiet=True)
    assert weights(part) == weights(whole)
