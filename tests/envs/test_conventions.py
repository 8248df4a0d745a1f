"""Environments as people write them, each read to the right values."""

import gym
import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium import spaces
from PIL import Image

import maddpg
from maddpg import MaddpgError
from maddpg.data.returns import WAITING
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched
from tests import conventions, probes
from tests.envs.test_envs import ONE, Guess, changed, stored
from tests.helpers import build, command, quick_train, slow, weights, whole_and_part


def transitions(convention, seed):
    env, rng = make_batched(EnvConfig(num_envs=1), convention), np.random.default_rng(seed)
    assert env.agents == conventions.NAMES
    seen, record = env.reset(np.array([0]), np.array([seed])), []
    while True:
        masks = seen.masks & seen.acting.repeat(3, 1)
        record.append([a.tolist() for a in (seen.features, seen.acting, seen.in_world, masks)])
        if seen.over[0]:
            return record
        step = env.step(rng.random((1, 9), np.float32) * seen.masks)
        record.append([a.tolist() for a in (step.rewards, step.terminated, step.truncated)])
        seen = step.observation


@pytest.mark.parametrize(
    "name", ["Loose", "OldParallel", "Tuples", "OldLists", "Rllib", "OldRllib"]
)
def test_one_task_yields_the_same_transitions_in_every_convention(name):
    for seed in range(30):
        assert transitions(getattr(conventions, name), seed) == transitions(
            conventions.Parallel, seed
        )


@pytest.mark.parametrize("name", ["Aec", "OldParallel", "Rllib", "OldRllib"])
def test_and_so_does_one_whose_agents_take_turns(name):
    ours, plain = map(conventions.in_turns, (getattr(conventions, name), conventions.Parallel))
    for seed in range(30):
        assert transitions(ours, seed) == transitions(plain, seed)


def test_a_loss_on_the_opponents_move_reaches_the_move_before_it():
    parts = build("classic/tictactoe", ONE | {"agent.gamma": 0.5, "agent.n_step": 1})
    env, moves = (
        parts.collector.joint_behaviour,
        iter([0, 3, 1, 4, 2]),
    )  # the first player takes a row
    env.act = lambda *_: np.tile(np.eye(9, dtype=np.float32)[next(moves)], (1, 2))
    for _ in range(5):
        parts.step()
    targets = {}
    for team, algorithm in parts.algorithms.items():
        outcomes = parts.context.replay.links.look_ahead(
            np.arange(5), algorithm.rule, parts.context.rng
        )
        (seat,) = algorithm.rule.learners
        acted = outcomes.weights[:, seat] > 0
        targets[team] = [x[acted, seat].tolist() for x in (outcomes.returns, outcomes.discounts)]
    assert targets == {"first": [[0, 0, 1], [0.25, 0.25, 0]], "second": [[0, -0.5], [0.25, 0]]}


class Pause(probes.Probe):
    """`a` acts at times 0 and 3, and is paid 1 at each step between."""

    length = 4

    def playing(self):
        return [a for a in super().playing() if a == "b" or self.time in (0, 3)]

    def step(self, actions):
        observations, _, _, truncated, infos = super().step(actions)
        return observations, {"a": 1.0}, {"__all__": self.time == 4}, truncated, infos


def test_a_value_spans_a_pause_and_takes_the_rewards_paid_meanwhile():
    parts = build(Pause, ONE | {"env.teams": {"one": ["a"], "other": ["b"]}}, steps=4)
    batch = stored(parts)
    acted = batch.weights[:, 0] > 0
    assert batch.returns[acted, 0].tolist() == [1.75, 1]
    assert batch.discounts[acted, 0].tolist() == [0.125, 0]


def test_a_silent_exit_is_not_followed_to_the_end_of_its_episode():
    class Silent(Pause):
        def playing(self):
            return [a for a in super().playing() if a == "b" or self.time == 0]

        def step(self, actions):
            observations, _, *rest = super().step(actions)
            return observations, {"a": float(self.time == 2)}, *rest

    parts = build(Silent, ONE, steps=4)
    assert (parts.context.replay.links.status[:5, 0] == WAITING).tolist() == [0, 1, 0, 0, 0]


def test_a_time_limit_cuts_off_those_who_wait_too():
    env = make_batched(EnvConfig(id="classic/tictactoe", num_envs=1, max_steps=3))
    seen = env.reset(np.array([0]), np.array([0]))
    for _ in range(3):
        seen = (step := env.step(seen.masks.astype(np.float32))).observation
    assert step.truncated.all() and not step.terminated.any() and seen.over.all()


def test_the_all_flag_ends_an_episode_whose_agents_stay_listed():
    class Endless(probes.Probe):
        length = 100

        def step(self, actions):
            observations, _, terminated, _, infos = super().step(actions)
            return observations, 1, terminated, {"__all__": self.time == 5}, infos

    assert quick_train(Endless).eval_score == 5


def test_rewards_add_up_over_steps_in_which_nobody_acts():
    class Slow(gymnasium.Env):
        observation_spaces = action_spaces = {"a": spaces.Discrete(2)}

        def reset(self, seed=None, options=None):
            self.time = 0
            return {"a": 0}, {}

        def step(self, actions):
            assert bool(actions) == (self.time % 3 == 0)
            self.time += 1
            seen = {} if self.time % 3 else {"a": 1}
            return seen, {"a": 1}, {"__all__": False}, {"__all__": self.time == 5}, {}

    batch = stored(build(Slow, ONE, steps=2))
    assert (batch.returns.tolist(), batch.discounts.tolist()) == ([[3], [2]], [[0.5], [0.5]])


class TwoHands(gymnasium.Env):
    observation_space = action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def reset(self, seed=None, options=None):
        return (0, 1), {}

    def step(self, action):
        return (0, 1), 1.0, True, False, {}


class Cars(TwoHands):
    def step(self, action):
        return *super().step(action)[:4], {"agents_rewards": (2.0, 4.0)}


def test_tuples_with_one_reward_are_one_agents_unless_a_setting_says_otherwise():
    assert quick_train(TwoHands).policy.agents == ["agent_0"]
    result = quick_train(TwoHands, overrides={"env.tuple_of": "agents"})
    assert (result.policy.agents, result.eval_score) == (["agent_0", "agent_1"], 1)
    assert quick_train(Cars).eval_score == 3


def test_a_run_stored_before_tuples_were_agents_keeps_its_one_agent():
    run = quick_train(Cars, overrides={"env.tuple_of": "parts"}).run_dir
    config = yaml.safe_load((run / "config.yaml").read_text())
    del config["env"]["tuple_of"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert maddpg.train(Cars, 320, resume=run, quiet=True).policy.agents == ["agent_0"]


def test_unitys_masks_mark_what_is_forbidden_and_its_time_limits_bootstrap():
    class Unity(probes.Probe):
        __module__ = "mlagents_envs.envs.unity_parallel_env"
        possible_agents = ()

        def observe(self, agent):
            return {"observation": [np.ones(3)], "action_mask": [np.array([True, False, True])]}

        def reset(self):
            self.possible_agents = ["Ball?team=0?agent_id=0"]
            return super().reset()[0]

        def step(self, actions):
            assert [*actions.values()] == [1]
            return *super().step(actions)[:3], {name: {"interrupted": True} for name in actions}

    assert stored(build(Unity, ONE, steps=8)).discounts.unique().tolist() == [0.5]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            changed(seen=spaces.Box(0, 1, (2, 3)), observe=lambda *_: np.zeros((3, 2))),
            r"observation of 'a'.*\(3, 2\), not \(2, 3\)",
        ),
        (
            changed(seen=spaces.Dict(pos=spaces.Discrete(4)), observe=lambda *_: {"pos": 2.5}),
            r"observation\['pos'\] of 'a'.*Discrete\(4\): it is 2.5",
        ),
        (changed(pay=lambda *_: np.ones(2)), r"reward of 'a' must be one number.*\[1\., 1\.\]"),
        (
            changed(step=lambda *_: ({}, [1, 2, 3], {}, {}, {})),
            "rewards came as 3 values.*2 agents",
        ),
    ],
)
def test_a_value_with_two_readings_is_refused_by_name(env, message):
    with pytest.raises(MaddpgError, match=message):
        quick_train(env)


def test_rewards_that_would_be_lost_are_refused():
    class Typo(conventions.Rllib):
        def advance(self, actions):
            super().advance(actions)
            self.paid["Agent_0"] = 1

    class TotalsOnly(conventions.Aec):
        def advance(self, actions):
            super().advance(actions)
            self._cumulative_rewards, self.paid = self.paid, dict.fromkeys(self.paid, 0)

    for env, message in ((Typo, r"pays \['Agent_0'\]"), (TotalsOnly, "but not rewards")):
        with pytest.raises(MaddpgError, match=message):
            quick_train(env)


def test_a_range_bounds_only_the_open_sides_of_an_action():
    half_open = spaces.Box(np.float32([0, -np.inf]), np.float32([np.inf, 1]))
    env = changed(done=half_open, pay=lambda *_: 0)
    for given, low, high in ((5, [0, -5], [5, 1]), ([-2, 3], [0, -2], [3, 1])):
        space = make_batched(EnvConfig(action_range=given), env).action_spaces["a"]
        assert (space.low.tolist(), space.high.tolist()) == (low, high)
    with pytest.raises(MaddpgError, match="leaves 'a' no room"):
        make_batched(EnvConfig(action_range=[2, 3]), env)
    free = type("Free", (Guess,), {"action_spaces": {"a": spaces.Box(-np.inf, np.inf, (1,))}})
    assert quick_train(free, 1200, {"env.action_range": [0, 10]}).eval_score > -1


def test_opposed_teammates_are_named_by_check_env_and_by_the_run(capsys):
    expert_actions = "env.teams.one=[player_1] env.teams.other=[player_2]"
    command("check_env", "env.id=classic/tictactoe")
    output = capsys.readouterr().out
    assert expert_actions in output and "turn-based AEC" in output
    plain = {"env.id": "classic/tictactoe", "train.eval_episodes": 0}
    with pytest.raises(MaddpgError) as stop:
        quick_train("custom", overrides=plain)
    assert expert_actions in str(stop.value)
    for env in ("classic/tictactoe", "tennis", "foraging"):
        command("check_env", f"env={env}", "env.num_envs=1")
        assert "opposed" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "convention", "agents"),
    [
        ("foraging", "an entry for each agent", 2),
        slow("rware", "an entry for each agent", 2),
        pytest.param(
            "highway_env:intersection-multi-agent-v0",
            "an entry for each",
            2,
            marks=pytest.mark.slow,
        ),
        ("classic/leduc_holdem", "turn-based", 2),
        ("gym:Pendulum-v1", "older API: Gymnasium, with one agent", 1),
        ("tests.conventions:OldRllib", "older API: RLlib", 3),
    ],
)
def test_real_environments_are_recognised_and_train(env, convention, agents, capsys):
    key = "env.id" if ":" in env else "env"
    command("check_env", f"{key}={env}", "env.num_envs=1")
    assert convention in capsys.readouterr().out
    assert (
        len(quick_train(env, 96, {"train.eval_episodes": 0, "env.num_envs": 2}).policy.agents)
        == agents
    )


def test_a_foraging_episode_does_not_depend_on_the_one_before():
    env = maddpg.envs.make("foraging")
    first = env.reset(seed=3)[0]
    np.testing.assert_equal(env.reset(seed=3)[0], first)


def test_gyms_spaces_are_read_as_gymnasiums():
    def nested(kind):
        inner = kind.Tuple([kind.MultiBinary(2), kind.MultiDiscrete([2, 3])])
        return kind.Dict({"b": kind.Discrete(3, start=1), "a": inner, "c": kind.Box(0, 1, (2,))})

    env = make_batched(EnvConfig(), changed(done=nested(gym.spaces)))
    assert env.action_spaces["a"] == nested(spaces)


@pytest.mark.slow
def test_a_turn_based_run_resumes_and_goes_through_every_command(capsys):
    small = {"env.num_envs": 3, "agent.update_every": 8}
    whole, part = whole_and_part(lambda: quick_train("classic/tictactoe", 300, small), 150)
    maddpg.train(steps=300, resume=part, quiet=True)
    assert weights(whole) == weights(part)
    command("evaluate", f"run={whole}", "seats.second=random", "episodes=2", "video=game.gif")
    assert Image.open("game.gif").n_frames >= 5
    command("crossplay", f"runs=[{whole},random]", "episodes=4", "out=table")
    command("export", f"run={whole}")
    assert "player_2" in capsys.readouterr().out


@pytest.mark.slow
def test_tic_tac_toe_is_learned_by_self_play():
    policy = maddpg.train("classic/tictactoe", quiet=True).policy
    for ours, theirs in (("player_1", "second"), ("player_2", "first")):
        returns = maddpg.evaluate(
            policy, episodes=1000, seats={theirs: "random"}, sample=False
        ).returns
        assert returns[ours] > 0.8
