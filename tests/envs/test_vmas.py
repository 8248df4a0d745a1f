import random

import numpy as np
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg.core.errors import EnvError, MaddpgError
from maddpg.envs.adapters.vmas import ONE_BY_ONE, SHARED_GOAL, VmasEnv
from maddpg.envs.adapters.vmas_starts import BLOCK
from maddpg.envs.protocol import CONSECUTIVE
from tests.helpers import build, quick_train, weights, whole_and_part

vmas = pytest.importorskip("vmas")


def start(scenario, seeds, **options):
    env = VmasEnv(scenario, len(seeds), **options)
    return env, env.reset(np.arange(len(seeds)), np.array(seeds))


def constant_actions(env, value=0.5):
    width = sum(spaces.flatdim(space) for space in env.action_spaces.values())
    return torch.full((env.num_envs, width), float(value))


def joined(observations):
    return np.hstack(
        [joined(o.values()) if isinstance(o, dict) else o.flatten(1).numpy() for o in observations]
    )


@pytest.mark.parametrize(
    ("scenario", "options", "kind"),
    [
        ("navigation", {"n_agents": 2}, spaces.Box),
        ("balance", {"continuous_actions": False}, spaces.Discrete),
        ("simple_world_comm", {}, spaces.Box),
        ("simple_crypto", {"continuous_actions": False}, spaces.Discrete),
        (
            "balance",
            {"continuous_actions": False, "multidiscrete_actions": True},
            spaces.MultiDiscrete,
        ),
        ("football", {"dict_obs": True, "ai_red_agents": False}, spaces.Box),
    ],
)
def test_matches_vmas_stepped_directly(scenario, options, kind):
    env, first = start(scenario, [5, 6], max_steps=4, **options)
    direct = vmas.make_env(scenario, 2, max_steps=4, terminated_truncated=True, **options)
    for index, seed in enumerate([5, 6]):
        direct.seed(seed)
        observations = direct.reset_at(index)
    np.testing.assert_array_equal(first.features, joined(observations))
    assert env.agents == [agent.name for agent in direct.agents]
    assert sum(s.shape[0] for s in env.observation_spaces.values()) == first.features.shape[1]
    for seed, space in enumerate(env.action_spaces.values()):
        assert isinstance(space, kind)
        space.seed(seed)

    for turn in range(4):
        played = [(s, [s.sample(), s.sample()]) for s in env.action_spaces.values()]
        rows = np.hstack([[spaces.flatten(s, action) for action in pair] for s, pair in played])
        step = env.step(torch.tensor(rows).float())
        observations, rewards, *_ = direct.step([torch.tensor(np.array(p)) for _, p in played])
        np.testing.assert_array_equal(step.observation.features, joined(observations))
        np.testing.assert_array_equal(step.rewards, torch.stack(rewards, 1).numpy())
        assert not step.terminated.any()
        assert (step.truncated == (turn == 3)).all()
        assert (step.observation.acting == (turn < 3)).all()


@pytest.mark.parametrize("base", [0, CONSECUTIVE])
def test_an_episode_depends_on_its_seed_alone(base):
    seeds = base + np.array([1, 2, 3 * BLOCK])
    env, first = start("navigation", seeds, max_steps=3, n_agents=2)
    untouched, _ = start("navigation", seeds, max_steps=3, n_agents=2)
    actions = constant_actions(env)
    opening = env.step(actions)
    env.step(actions)
    again = env.reset(np.array([2]), seeds[:1])
    step = env.step(actions)
    expected = [untouched.step(actions) for _ in range(3)][-1]

    assert not np.allclose(first.features[0], first.features[2])
    np.testing.assert_allclose(again.features, first.features[:1], atol=1e-6)
    features = step.observation.features
    np.testing.assert_allclose(features[2], opening.observation.features[0], atol=1e-6)
    np.testing.assert_allclose(features[:2], expected.observation.features[:2], atol=1e-6)
    assert step.truncated[:, 0].tolist() == [True, True, False]


COMMON = ["balance", "navigation", "transport", "simple_tag"]
OTHERS = {*vmas.scenarios, *vmas.mpe_scenarios} - {*COMMON, *ONE_BY_ONE, *SHARED_GOAL}


@pytest.mark.parametrize(
    "scenario", [*COMMON, *(pytest.param(x, marks=pytest.mark.slow) for x in sorted(OTHERS))]
)
def test_a_start_from_a_block_plays_as_it_would_in_vmas(scenario):
    number, rows = CONSECUTIVE // BLOCK + 1, np.array([700, 3])
    env, _ = start(scenario, [0, 1])
    for _ in range(4):  # so that there is something to forget
        env.step(constant_actions(env))
    first = env.reset(np.arange(2), number * BLOCK + rows)
    direct = vmas.make_env(scenario, BLOCK, clamp_actions=True)
    np.testing.assert_array_equal(first.features, joined(direct.reset(seed=number))[rows])
    for _ in range(2):
        step = env.step(constant_actions(env))
        actions = [torch.full((BLOCK, *space.shape), 0.5) for space in direct.action_space]
        observations, rewards, *_ = direct.step(actions)
        np.testing.assert_allclose(step.observation.features, joined(observations)[rows], atol=1e-4)
        np.testing.assert_allclose(step.rewards, torch.stack(rewards, 1)[rows], atol=1e-3)


MANY = {"env.id": "vmas/balance", "env.num_envs": 64, "env.kwargs.max_steps": 5}


def test_many_environments_are_never_reset_one_by_one(monkeypatch):
    monkeypatch.setattr(vmas.simulator.environment.Environment, "_reset_at", None)
    collector = build("custom", MANY | {"env.isolated": False}, steps=11).collector
    assert collector.progress.episodes == 128
    assert len(np.unique(collector.starts.sums[:192])) == 192


def test_a_run_that_began_with_scattered_seeds_goes_on_with_them():
    collector = build("custom", MANY | {"env.isolated": False}, steps=5).collector
    collector.log.seeds[:] = np.arange(64)
    collector.collect()
    assert (collector.log.seeds < CONSECUTIVE).all()


def test_a_run_with_many_environments_resumes_exactly():
    keys = MANY | {"agent.update_every": 64, "train.eval_episodes": 0}
    whole, part = whole_and_part(lambda: quick_train("custom", 768, keys), 448)
    maddpg.train(resume=part, quiet=True)
    assert weights(part) == weights(whole)


def test_success_on_the_last_step_terminates_and_does_not_truncate():
    env, _ = start("navigation", [0, 1], max_steps=1, n_agents=2)
    for agent in env._env.agents:
        agent.set_pos(agent.goal.state.pos[0], batch_index=0)
    step = env.step(constant_actions(env, 0))
    assert step.terminated.tolist() == [[True, True], [False, False]]
    assert step.truncated.tolist() == [[False, False], [True, True]]
    assert not step.observation.acting.any()


def test_episodes_last_100_steps_by_default():
    env, _ = start("simple", [0])
    over = [env.step(constant_actions(env, 7)).truncated.item() for _ in range(100)]
    assert over == [False] * 99 + [True]


def test_global_random_streams_are_untouched():
    def streams():
        return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()

    before = streams()
    env, _ = start("navigation", [1, 2**40])
    env.step(constant_actions(env))
    np.testing.assert_equal(streams(), before)


def test_one_environment_does_not_disturb_the_noise_of_another():
    def play(interrupted):
        env, _ = start("simple", [0])
        env._env.agents[0].action._u_noise = 1.0
        if interrupted:
            start("simple", [9])
        return env.step(constant_actions(env, 0)).observation.features

    alone = play(interrupted=False)
    assert alone[0, :2].any()  # the noise moved it
    np.testing.assert_array_equal(play(interrupted=True), alone)


@pytest.mark.parametrize(
    ("scenario", "options", "message"),
    [
        ("navigaton", {}, "Did you mean 'navigation'"),
        ("balance", {"n_agent": 2}, "not used"),
        ("simple_push", {}, "no new goal.*mpe/simple_push"),
    ],
)
def test_refusals_name_their_cause(scenario, options, message):
    with pytest.raises(MaddpgError, match=message):
        VmasEnv(scenario, 2, **options)


def test_a_missing_display_is_explained(monkeypatch):
    env, _ = start("simple", [0])

    def fail(mode):
        raise OSError("no display")

    monkeypatch.setattr(env._env, "render", fail)
    with pytest.raises(EnvError, match=r"xvfb-run.*no display"):
        env.render()
