"""Users' environments: how they are found, wrapped, stepped and refused."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg import MaddpgError
from maddpg.envs import BatchedEnv, Observation, Step
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched
from maddpg.networks.observations import Observations
from tests import probes
from tests.helpers import build, command, first_algorithm, quick_train, slow, weights


def stored(parts, n_step=1):
    """Every step in the replay, in the order in which its observation was stored."""
    replay, rng = parts.context.replay, parts.context.rng
    rule = first_algorithm(parts).rule._replace(n_step=n_step, gamma=0.5)
    rows = np.flatnonzero(replay.links.forward != replay.links.none)
    return replay.gather(rows, replay.links.look_ahead(rows, rule, rng))


class Clock(probes.Probe):
    """Shows the time in one array that it keeps overwriting."""

    seen, length = spaces.Box(0, 9, (1,)), 3

    def observe(self, agent):
        array = vars(self).setdefault("array", np.zeros(1, np.float32))
        array[0] = self.time + 1
        return array


ONE = {"env.num_envs": 1}


def test_a_reused_array_is_stored_as_it_was_in_play():
    batch = stored(build(Clock, ONE, steps=3))
    assert batch.observations.features[:, 0].tolist() == [1, 2, 3]
    assert batch.discounts[:, 0].tolist() == [0.5, 0.5, 0]


def test_a_time_limit_bootstraps_from_the_true_last_observation():
    batch = stored(build(Clock, ONE | {"env.max_steps": 2}, steps=3), n_step=5)
    assert batch.next_observations.features[:, 0].tolist() == [3, 3, 2]
    assert batch.discounts[:, 0].tolist() == [0.25, 0.5, 0.5]


def test_an_agent_that_leaves_the_dicts_carries_no_loss_and_the_episode_goes_on():
    class Silent(probes.ComeAndGo):
        def step(self, actions):  # says nothing at all of those who are gone
            return tuple({a: part[a] for a in self.agents} for part in super().step(actions))

    parts = build(Silent, ONE, steps=4)
    batch = stored(parts)
    assert parts.collector.progress.episodes == 1  # it ended when env.agents became empty
    assert batch.weights.tolist() == [[1, 0], [1, 1], [0, 1], [0, 1]]
    assert batch.discounts[:, 0].tolist() == [0.5, 0, 0, 0]
    assert not batch.actions[2:, :3].any() and not batch.observations.features[2:, :3].any()


def test_random_noisy_and_greedy_actions_cover_their_box_and_stay_inside():
    class Recorder(probes.BoxBounds):
        played = []

        def pay(self, agent, actions):  # `step` has asserted that it is inside
            self.played.append((actions[agent] - self.done.low) / (self.done.high - self.done.low))
            return 0

    for settings in ({}, {"agent.warmup_steps": 0, "agent.noise.start": 1.0}):
        Recorder.played = []
        parts = build(Recorder, settings, steps=30)
        assert (np.min(Recorder.played, 0) < 0.03).all() and (
            np.max(Recorder.played, 0) > 0.97
        ).all()
    actor = first_algorithm(parts).actors[0]
    for bias, bound in ((-50, Recorder.done.low), (50, Recorder.done.high)):
        actor.state()["body.layers.2.bias"].fill_(bias)
        action = maddpg.Policy([actor], {"all": ["a", "b"]}, {}).act({"a": np.zeros(3)})["a"]
        np.testing.assert_allclose(action, bound, atol=1e-6)


@pytest.mark.parametrize(
    ("env_id", "agent"),
    [
        ("Pendulum-v1", "agent_0"),
        ("sisl/multiwalker", "walker_0"),
        ("mpe/simple_spread-v4", "agent_2"),
        ("classic/rps", "player_0"),
        ("tests.probes:Nested", "a"),
        ("my tâsk/game.py:make", "b"),
        ("vmas/balance", "agent_0"),
    ],
)
def test_the_forms_of_an_id(env_id, agent):
    Path("my tâsk").mkdir()
    Path("my tâsk/neighbour.py").write_text("from tests.probes import Probe")
    Path("my tâsk/game.py").write_text("import neighbour\ndef make(): return neighbour.Probe()")
    result = quick_train(env_id, 96, {"train.eval_episodes": 0, "env.num_envs": 2})
    assert agent in result.policy.agents and result.summary["updates"] == 8


@pytest.mark.parametrize(
    ("env_id", "settings"),
    [
        slow("sisl/multiwalker", {"env.kwargs.terminate_on_fall": False}),
        slow("sisl/pursuit", {"env.kwargs.max_cycles": 5}),
        slow("butterfly/knights_archers_zombies", {"env.kwargs.max_cycles": 20}),
        slow(
            "butterfly/pistonball",
            {
                "env.kwargs": {"n_pistons": 4, "max_cycles": 5},
                "env.wrappers": ["color_reduction_v0", {"resize_v1": {"x_size": 20, "y_size": 20}}],
            },
        ),
        ("mamujoco/Hopper", {"env.kwargs.agent_conf": "3x1", "agent.critic_state": True}),
        (
            "mpe/simple_adversary",
            {"env.wrappers": ["pad_observations_v0", "frame_stack_v1", "agent_indicator_v0"]},
        ),
    ],
)
def test_real_environments_train_and_are_rebuilt_for_evaluation(env_id, settings, capsys):
    result = quick_train(
        env_id,
        128,
        settings | {"env.num_envs": 1, "train.eval_episodes": 0, "agent.buffer_size": 500},
    )
    command("evaluate", f"run={result.run_dir}", "episodes=2", "max_steps=20")
    assert f"return of {result.policy.agents[-1]}" in capsys.readouterr().out


def changed(**attributes):
    return type("Changed", (probes.Probe,), attributes)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (
            changed(done=spaces.Box(-np.inf, 1, (2,))),
            {},
            "action space of 'a' is unbounded.*env.action_range=",
        ),
        (changed(done=spaces.Text(3)), {}, "action space of 'a' uses Text.*Wrap"),
        (
            changed(seen=spaces.Sequence(probes.UNIT)),
            {},
            "observation space of 'a' uses Sequence.*Wrap",
        ),
        (
            changed(seen=probes.UNIT),
            {},
            r"of 'a' does not fit.*\(3,\), not \(1,\).*observation_space",
        ),
        (
            changed(seen=spaces.Discrete(2), observe=lambda *_: 2),
            {},
            "of 'a'.*Discrete.2.: it is 2, which is outside",
        ),
        (changed(seen=probes.Nested.seen, observe=lambda *_: {}), {}, "of 'a'.*'noise' is missing"),
        (changed(reset=lambda *_, seed: {}), {}, "env.agents is empty after reset"),
        (changed(pay=lambda *_: 1 / 0), {}, r"in step\(\).*ZeroDivisionError.*test_envs.py, line"),
        (changed(step=lambda *_: ({}, {}, {})), {}, "five values.*returned 3"),
        (probes.Probe(), {}, "Pass the function that builds"),
        (lambda: 3, {}, "gave a int"),
        ("Pendulum-v7", {}, "Did you mean 'Pendulum-v1'"),
        ("nowhere.py:make", {}, "there is no file"),
        ("tests.probes:Prob", {}, "Did you mean 'Probe'"),
        ("tennis", {"env.kwargs.size": 3}, "unexpected keyword argument 'size'"),
        (probes.Probe, {"env.wrappers": ["resize"]}, "Did you mean 'resize_v1'"),
        (probes.Probe, {"env.frame_stack": 2}, "needs images"),
        (probes.Probe, {"agent.critic_state": True}, r"needs an environment with state\(\)"),
        (probes.Probe, {"env.teams": {"us": ["a"]}}, "must put 'b' in one team"),
        ("mpe/tag", {"teams.pray.agent": "ddpg"}, "Did you mean 'prey'"),
        (probes.BoxBounds, {"agent.algorithm": "dqn"}, "needs Discrete actions, but 'a'"),
    ],
)
def test_refusals_name_the_cause(env, settings, message):
    with pytest.raises(MaddpgError, match=message):
        quick_train(env, overrides=settings)


class Guess(BatchedEnv):
    """A user's own batched simulator."""

    agents = ["a"]
    observation_spaces = action_spaces = {"a": spaces.Box(0, 10, (1,))}
    dtype = np.float32

    def __init__(self, num_envs):
        self.num_envs, self.goals = num_envs, np.zeros((num_envs, 1), self.dtype)

    def reset(self, indices, seeds):
        self.goals[indices, 0] = seeds % 9 + 1
        return Observation(self.goals[indices], np.ones((len(indices), 1), bool))

    def step(self, actions):
        over = np.ones((self.num_envs, 1), bool)
        return Step(Observation(self.goals, ~over), -abs(actions - self.goals), over, ~over)


@pytest.mark.slow
def test_a_users_batched_simulator_learns_and_its_arrays_are_checked():
    assert maddpg.train(Guess, 1500, quiet=True).eval_score > -0.5
    with pytest.raises(
        MaddpgError, match=r"features must be a float32 \(8, 1\) array, not float64"
    ):
        quick_train(type("Doubles", (Guess,), {"dtype": float}))


def test_an_option_that_our_version_lacks_selects_mpe2_and_says_so(capsys):
    command(
        "train",
        "env=mpe/spread",
        "+env.kwargs.num_agent_neighbors=1",
        "env.num_envs=2",
        "train.steps=8",
        "train.eval_episodes=0",
    )
    assert (
        "real mpe2, which is slower: the vectorized version lacks num_agent_neighbors"
        in capsys.readouterr().out
    )


def test_teams_learn_with_their_own_algorithms_or_stay_frozen_or_play_at_random():
    small = {"env.num_envs": 8, "agent.update_every": 16}
    first = quick_train(
        "mpe/tag", overrides=small | {"teams.prey": {"agent": "dqn", "hidden": [7]}}
    )
    prey = first.policy._actors[1]
    assert (prey.names, prey.architecture.hidden, first.summary["updates"]) == (
        ["agent_0"],
        [7],
        24,
    )
    second = quick_train(
        "mpe/tag", seed=1, overrides=small | {"teams.prey.run": str(first.run_dir)}
    )
    before, after = weights(first.run_dir), weights(second.run_dir)
    assert {key[0] for key in before if before[key] == after[key]} == {"1"}
    assert all(before[key] == after[key] for key in before if key[0] == "1")
    random = quick_train("mpe/tag", overrides=small | {"teams.prey.agent": "random"}).policy
    observations = maddpg.envs.make("mpe/tag").reset(seed=0)[0]
    assert {random.act(observations)["agent_0"] for _ in range(60)} == set(range(5))


def test_a_pool_plays_past_snapshots_and_its_policy_plays_both_sides_alike():
    overrides = {"teams.right.pool_every": 64, "teams.right.pool_size": 3, "agent.warmup_steps": 0}
    parts = build("tennis_versus", overrides)
    learner, pool, history = first_algorithm(parts), parts.context.behaviours[-1], []
    for _ in range(20):
        parts.step()
        parts.learn()
        history.append(learner.actors[0].flat[0].clone())
    ages = [
        [torch.equal(member, past) for past in history].index(True) for member in pool.actor.flat
    ]
    assert ages[0] == 19 and len(set(ages)) > 1
    own = Observations(torch.rand(1, 5, 24))
    assert torch.equal(pool.policy()[0].logits(own), learner.actors[0].logits(own))


def test_workers_change_nothing_but_where_the_copies_run():
    runs = [
        quick_train(probes.ComeAndGo, overrides={"env.workers": n, "env.num_envs": 5})
        for n in (0, 2)
    ]
    assert weights(runs[0].run_dir) == weights(runs[1].run_dir)
    assert not [
        child for child in psutil.Process().children() if "serve(" in " ".join(child.cmdline())
    ]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: 1 / 0, "worker 1 failed: ZeroDivisionError"),
        (lambda: os._exit(3), "worker 1 died: exit code 3"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "worker 1 died: SIGKILL"),
    ],
)
def test_a_worker_that_fails_is_named_with_the_cause(fault, message):
    class Faulty(probes.Probe):
        def reset(self, seed=None, options=None):
            return fault() if seed == 13 else super().reset(seed)

    env = make_batched(EnvConfig(num_envs=2, workers=2), lambda: Faulty())
    with pytest.raises(MaddpgError, match=message):
        env.reset(np.arange(2), np.array([0, 13]))
    env.close()
    assert all(worker.process.poll() is not None for worker in env.workers)


def test_a_stuck_worker_does_not_outlive_a_killed_parent():
    Path("stuck.py").write_text(
        "import os, time\ndef make():\n  print(os.getpid(), flush=True)\n  time.sleep(99)"
    )
    code = (
        "from maddpg.envs.factory import *\n"
        "make_batched(EnvConfig(id='stuck.py:make', isolated=True, num_envs=1))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        began = time.monotonic()
        assert parent.stdout.read() == b""  # returns once the worker has let go of the pipe
    assert time.monotonic() - began < 60  # rather than when its sleep ends


def test_check_env_describes_a_sound_environment(capsys):
    command("check_env", "env=mpe/tag", "agent.buffer_size=1e6")
    output = capsys.readouterr().out
    for expected in (
        "Team prey",
        "adversary_0, adversary_1",
        "Discrete(5)",
        "steps/s",
        "357.0 MB",
        "No broken",
    ):
        assert expected in output


class Sloppy(Clock):
    seen = spaces.Box(0, 1, (1,))

    def pay(self, agent, actions):
        return np.random.default_rng().random()

    def step(self, actions):
        observations, rewards, _, truncated, infos = super().step(actions)
        return observations, {"a": rewards["a"]}, truncated, truncated, infos


class Stuck(probes.Probe):
    length = 10**6

    def info(self, agent):
        return {"action_mask": [0, 0, 0]}


class Broke(probes.Probe):
    def pay(self, agent, actions):
        return np.nan


def test_check_env_explains_each_broken_contract(capsys):
    command("check_env", "env=custom", "env.id=tests.envs.test_envs:Sloppy")
    output = capsys.readouterr().out
    for expected in (
        "different episode",
        "leaves the bounds",
        "got no reward",
        "without being terminated",
    ):
        assert expected in output
    command("check_env", "env=custom", "env.id=tests.envs.test_envs:Stuck")
    output = capsys.readouterr().out
    assert "allows nothing" in output and "No episode ended" in output
    with pytest.raises(SystemExit, match="reward of 'a' is nan"):
        command("check_env", "env=custom", "env.id=tests.envs.test_envs:Broke")
    assert "Broken: The reward" in capsys.readouterr().out
