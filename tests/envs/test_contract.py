"""What an environment says is used or named, by training and by `check_env` alike."""

import re

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import maddpg
from maddpg import MaddpgError
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched, make_parallel
from maddpg.runs.checkpoint import Checkpoint
from tests import probes
from tests.helpers import build, command, quick_train, summary

BRIEF = {"env.num_envs": 2, "train.eval_episodes": 0}


class Timed(probes.Probe):
    length = 3

    def step(self, actions):
        observations, rewards, over, never, infos = super().step(actions)
        return observations, rewards, never, over, infos


class Silent(Timed):
    def step(self, actions):
        observations, *rest = super().step(actions)
        return observations if self.agents else {}, *rest


class Misnamed(Timed):
    name = "agent_0"

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, rewards if self.agents else {self.name: 1.0}, *rest


class PaidAsAWhole(Misnamed):
    name = "__all__"


class Table(Timed):
    seen, largest = spaces.Box(0, 1, (16, 16)), 0.0019

    def observe(self, agent):
        return self.rng.uniform(0, self.largest * (self.time == 3), (16, 16)).astype(np.float32)


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        (Silent, "'a' was truncated but got no observation"),
        (Misnamed, "step() pays ['agent_0'], but the agents are ['a', 'b']"),
        (PaidAsAWhole, "step() pays ['__all__']"),
        (Table, "The observation of 'a' is read as an image of 256 levels"),
    ],
)
def test_training_saves_and_stops_where_check_env_does(env, cause):
    with pytest.raises(MaddpgError, match=re.escape(cause)):
        quick_train(env, 64, BRIEF, run_dir="run")
    assert summary("run")["checkpoint_steps"] == 4
    with pytest.raises(SystemExit, match=re.escape(cause)):
        command("check_env", f"env.id={__name__}:{env.__name__}", "env.num_envs=1")


@pytest.mark.slow
def test_a_workers_findings_reach_the_run():
    with pytest.raises(MaddpgError, match="got no observation"):
        quick_train(Silent, 64, BRIEF | {"env.workers": 1})


def findings(env, **settings):
    """The kinds that a few steps find, in a run from an older checkpoint, which none stops."""
    parts = build(env, BRIEF | settings)
    parts.context.progress.steps = 1
    parts.collector.collect(6)
    return set(parts.collector.findings)


NOISE = np.random.default_rng(0).random((16, 16))


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize(
    ("image", "found"),
    [
        (np.rint(255 * NOISE) / 255, set()),
        (np.rint(3 * NOISE) / 7, set()),
        (NOISE, {"rounded"}),
        (0.5 + NOISE / 100, {"no picture"}),
        (np.where(np.eye(16), 1, NOISE / 1000), {"no picture"}),
        (np.where(np.eye(16), 0, 1 + 100 * NOISE), {"no picture"}),
        (np.dstack([np.rint(NOISE), NOISE / 100]), {"no picture"}),
    ],
)
def test_floats_are_rounded_only_if_they_make_a_picture(image, found, frames):
    class Shown(Timed):
        seen = spaces.Box(0, 1, image.shape)

        def observe(self, agent):
            return image.astype(np.float32)

    assert findings(Shown, **{"env.frame_stack": frames}) == found


def test_what_training_can_go_on_with_is_named():
    class Odd(Timed):
        seen, valid_move_mask = spaces.Box(0, np.inf, (1,), np.float64), None

        def observe(self, agent):
            return np.array([1.7e9 + self.time])

    assert findings(Timed) == set()
    assert findings(Odd, **{"env.max_steps": 5}) == {"large", "unread mask", "own limit"}


class Counter(gymnasium.Env):
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time = np.zeros(1, np.float32)
        return self.time, {}

    def step(self, action):
        self.time = self.time + 1
        return self.time, 1.0, False, self.time[0] == 3, {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_environment_bootstraps_from_its_own_episode(mode):
    def make(num_envs):
        return SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode)

    trajectory, returns = build(make, BRIEF).collector.collect(6)
    assert [each.step.observation.features[0, 0] for each in trajectory] == [1, 2, 3] * 2
    assert trajectory[-1].step.truncated.all() and returns.tolist() == [[3]] * 4


def test_a_vector_environment_of_several_copies_is_refused():
    with pytest.raises(MaddpgError, match="vector environment of 2 copies"):
        make_batched(EnvConfig(), lambda: SyncVectorEnv([Counter] * 2))


@pytest.mark.parametrize(
    ("kwargs", "max_steps", "length"), [({}, 103, 103), ({}, 3, 3), ({"max_steps": 4}, 103, 4)]
)
def test_max_steps_replaces_the_limit_that_vmas_is_given_by_default(kwargs, max_steps, length):
    pytest.importorskip("vmas")
    env = make_parallel(EnvConfig(id="vmas/simple", kwargs=kwargs, max_steps=max_steps))
    env.reset(seed=0)
    for _ in range(length):
        env.step({agent: np.zeros(2, np.float32) for agent in env.agents})
    assert not env.agents


def test_a_space_that_is_too_large_is_refused_before_it_is_built():
    with pytest.raises(MaddpgError, match="action space of 'a' is too large"):
        build(type("Vast", (Timed,), {"done": spaces.Discrete(10**12)}))


class Endless(probes.Probe):
    """What it shows follows from every action so far."""

    seen, length = spaces.Box(-np.inf, np.inf, (1,)), 10**9
    done = spaces.Tuple([spaces.Discrete(5000), probes.UNIT, spaces.MultiBinary(2)])

    def reset(self, seed=None, options=None):
        self.total = 0.0
        return super().reset(seed)

    def observe(self, agent):
        return np.float32([self.total])

    def pay(self, agent, actions):
        option, move, bits = actions[agent]
        self.total += option / 5000 + move[0] + bits @ [1, 2]
        return 0.0


@pytest.mark.parametrize(("limit", "kept"), [(100, 10), (6, 0)])
def test_the_actions_kept_for_a_resume_are_compact_and_bounded(limit, kept, monkeypatch, capsys):
    monkeypatch.setattr("maddpg.envs.episodes.MAX_HISTORY", limit)
    small = BRIEF | {"agent.buffer_size": 100, "agent.hidden": [4]}
    run = quick_train(Endless, 20, small).run_dir
    history = Checkpoint(lambda: run / "checkpoint").tensor("history")
    assert history.numel() == kept * 2 * 2 * 4  # steps, copies, agents and parts of an action
    maddpg.train(Endless, 22, resume=run)
    said = "".join(capsys.readouterr())
    assert "not deterministic" not in said and ("too long" in said) == (not kept)
    lengths = Checkpoint(lambda: run / "checkpoint").tensor("collector/lengths")
    assert lengths.tolist() == [kept + 1] * 2
