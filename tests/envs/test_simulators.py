"""Heavy simulators: one to a process, slow, large, or in the conventions of research code."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import maddpg
from maddpg.data import packed
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import make_batched, probed
from maddpg.learning.critics import _revival
from maddpg.report.groups import by_method
from maddpg.report.runs import find_runs
from maddpg.settings.stored import read_config
from tests import simulators as sims
from tests.helpers import (
    build,
    command,
    ending_at,
    first_algorithm,
    metrics,
    quick_train,
    weights,
)

HERE = "tests.simulators"


@pytest.mark.parametrize("fault", ["clock", "unseeded", "raises", "crashes"])
def test_instances_that_disturb_each_other_are_found(fault):
    assert probed(EnvConfig(kwargs={"fault": fault}, isolated=False), sims.Single).shared
    assert sims.WORLD == {"clock": 0, "open": 0}


@pytest.mark.parametrize("fault", ["noise", "goal", "cost", "metrics", "none"])
def test_a_subtle_disturbance_is_found(fault):
    found = probed(EnvConfig(kwargs={"fault": fault}, isolated=False), sims.Subtle)
    assert found.shared == (fault != "none")


@pytest.mark.slow
def test_the_settings_of_evaluation_do_not_leak_into_training():
    keys = {"env.kwargs.fault": "none", "train.eval_kwargs.pay": 100, "train.eval_episodes": 1}
    summary = quick_train(f"{HERE}:Subtle", 20, keys | {"env.num_envs": 1}).summary
    assert (summary["score"], summary["eval_score"]) == (5, 500)


@pytest.mark.parametrize("seeded", [True, False])
def test_random_numbers_alone_are_no_disturbance(seeded):
    found = probed(EnvConfig(kwargs={"seeded": seeded}), sims.RandomGenerator)
    assert (found.shared, found.decided_by) == (False, "global" if seeded else "chance")


@pytest.mark.slow
def test_a_simulator_that_exists_once_gets_the_right_scores():
    summary = quick_train(f"{HERE}:Single", 120).summary
    assert (summary["score"], summary["eval_score"], summary["random_score"]) == (20, 20, 20)


def test_a_few_long_episodes_are_evaluated_little_and_the_choices_are_kept(capsys):
    task = ["-m", f"env.id={HERE}:Signs", "env.kwargs.length=100", "train.steps=600"]
    task += ["agent.update_every=50", "run_dir=jobs"]
    with ending_at(300):
        command("train", *task)
    assert "env.num_envs=2" in capsys.readouterr().out
    command("train", *task)
    (run,) = Path("jobs").glob("env-*")
    summary, config = json.loads((run / "summary.json").read_text()), read_config(run)
    assert (summary["env_steps"], config["agent"]["warmup_steps"]) == (600, 256)
    assert config["train"]["eval_episodes"] == 5


def test_on_long_episodes_typed_evaluation_holds_and_a_baseline_fails_at_once():
    long = partial(sims.Signs, length=100)
    run = quick_train(long, 20, {"train.eval_every": 10}).run_dir
    assert [r["env_steps"] for r in metrics(run) if "eval_score" in r] == [10, 20]
    with pytest.raises(maddpg.MaddpgError, match="ZeroDivision"):
        maddpg.train(long, 20, overrides={"train.baseline": lambda _: 1 / 0}, run_dir="run")
    assert json.loads(Path("run/summary.json").read_text())["env_steps"] == 0


def test_with_little_evaluation_a_policy_plays_as_it_trained_and_a_copy_is_still_validated():
    keys = {"train.eval_share": 0.01}
    assert quick_train(sims.Signs, 80, keys).policy.draws
    run = quick_train(sims.Signs, 80, keys, init=lambda seen: dict.fromkeys(seen, 0)).run_dir
    assert [record["env_steps"] for record in metrics(run) if "eval_score" in record] == [40]


def test_a_report_counts_runs_that_were_fitted_differently_as_one_method():
    for run, every in ("a", 1), ("b", 2):
        quick_train(sims.Signs, 8, {"agent.update_every": every}, run_dir=f"runs/{run}")
        assert len(by_method(find_runs([Path("runs")]))) == every
    for run, every in ("a", 1), ("b", 2):
        Path(f"runs/{run}/chosen.json").write_text(json.dumps({"agent": {"update_every": every}}))
    assert len(by_method(find_runs([Path("runs")]))) == 1


def test_smacs_seed_method_is_left_alone():
    class Smac(sims.Epymarl):
        def seed(self):
            return 7

    assert quick_train(Smac, 8).summary["env_steps"] == 8


@pytest.mark.parametrize("agent", ["maddpg", "mappo"])
def test_a_run_too_short_to_learn_says_so_before_it_starts(agent, capsys):
    maddpg.train(sims.Signs, 16, agent=agent, overrides={"train.eval_episodes": 0})
    out = capsys.readouterr().out
    assert out.index("will end before its first update") < out.index("Training in")


def test_options_reach_every_reset_and_are_stored():
    run = quick_train(sims.Levels, 80, {"env.options.level": 3, "env.max_steps": 9})
    assert run.eval_score == run.summary["random_score"] == 15
    assert maddpg.evaluate(run.run_dir, sims.Levels, episodes=2).score == 15
    with pytest.raises(maddpg.MaddpgError, match="takes options"):
        quick_train(sims.Epymarl, 8, {"env.options.level": 3})


def test_a_dict_state_is_flattened_by_its_space():
    env = make_batched(EnvConfig(num_envs=1), sims.Mapped, state=True)
    seen = env.reset(np.array([0]), np.array([0]))
    assert seen.state[0].tolist() == [*seen.features[0], 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("lives", "away", "score"), [((3, 4), 1, 9.5), ((3, 3), 1, 9), ((2, 2), 3, 6), ((3, 3), 99, 3)]
)
def test_an_episode_goes_on_while_agents_come_back(lives, away, score):
    run = quick_train(partial(sims.Revived, lives, away), 160, agent="maddpg")
    assert run.eval_score == run.summary["score"] == score


def test_each_life_ends_its_own_return():
    learner = first_algorithm(build(sims.Revived, {"env.num_envs": 1}, steps=12))
    rule = learner.rule._replace(n_step=9, gamma=1.0, until_paid=False)
    found = learner.replay.links.look_ahead(np.arange(8), rule, np.random.default_rng(0))
    assert (found.returns * found.weights)[:, 0].tolist() == [3, 2, 1, 0, 3, 2, 1, 0]
    assert not (found.discounts * found.weights).any()


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [("Epymarl", {}), ("Epymarl", {"values": 5}), ("Harl", {}), ("Harl", {"dies": True})],
)
def test_the_conventions_of_smac_are_read(env, kwargs):
    batch = make_batched(EnvConfig(id=f"{HERE}:{env}", kwargs=kwargs, num_envs=1), state=True)
    seen, total = batch.reset(np.array([0]), np.array([0])), 0
    assert seen.state[0].tolist() == seen.features[0].tolist() and seen.masks.sum() == 4
    for _ in range(4):
        step = batch.step(seen.features)  # a cue is its own right answer
        seen, total = step.observation, total + step.rewards[0]
    assert total.tolist() == [4, 4] and step.metrics["battle_won"] == 1
    assert step.truncated.all() and seen.over.all()


@pytest.mark.slow
@pytest.mark.parametrize("env", [sims.Epymarl, sims.Harl])
def test_the_conventions_of_smac_are_learned_with_their_state(env):
    run = maddpg.train(env, 900, overrides={"agent.warmup_steps": 600}, quiet=True)
    assert run.eval_score >= 0.9 * 4
    assert read_config(run.run_dir)["agent"]["critic_state"]


def test_an_unknown_convention_is_shown():
    shown = r"reset\(\) returned \(\[array\(4,\), array\(4,\)\], str\).*'seen': array\(2, 4\)"
    with pytest.raises(maddpg.MaddpgError, match=shown):
        quick_train(sims.Foreign, 8)


def test_a_large_team_shares_unless_its_layout_is_chosen():
    large = partial(sims.Signs, agents=12)
    assert read_config(quick_train(large, 8, agent="qmix").run_dir)["agent"]["share_parameters"]
    agent = read_config(quick_train(large, 80, init=quick_train(large, 8).run_dir).run_dir)["agent"]
    assert (agent["share_parameters"], agent["critic"]) == (True, "options")
    assert agent["epsilon"]["start"] == 1
    agent = read_config(quick_train(large, 8, agent="mappo").run_dir)["agent"]
    assert (agent["share_parameters"], agent["critic"]) == (True, "invariant")
    agent = read_config(quick_train(large, 8, {"agent.critic": "mlp"}).run_dir)["agent"]
    assert (agent["share_parameters"], agent["critic"]) == (True, "mlp")


def test_an_options_value_depends_on_teammates_actions_and_not_on_the_agents_own():
    keys = {"agent.share_parameters": True, "agent.critic": "options"}
    learner = first_algorithm(build(partial(sims.Signs, agents=3), keys, steps=4))
    batch = learner.source.batch_at(np.arange(8), learner.rule, np.random.default_rng(0))
    width, other = batch.actions.shape[1] // 3, batch.actions.clone()
    other[:, :width] = other[:, :width].roll(1, 1)  # the first agent takes its next option
    before, after = (learner.nets.critic(batch.observations, x) for x in (batch.actions, other))
    (options, _), (changed, _) = before.encoded[0], after.encoded[0]
    assert changed[0].allclose(options[0], atol=1e-7) and not changed[1].allclose(options[1])
    assert after.twins[0][0].allclose(options[0][other[:, :width] > 0], atol=1e-7)


def test_only_a_rare_option_that_beats_the_mean_is_revived():
    logits = torch.tensor([[[0.9, 0.05, 0.05]]]).log().requires_grad_()
    extra = _revival(logits.softmax(2), torch.tensor([[[1.0, 3.0, -1.0]]]))
    extra.sum().backward()  # its regret is 2, times the gradient of its log
    assert extra.item() == 0 and logits.grad.flatten().tolist() == pytest.approx([-1.8, 1.9, -0.1])


@pytest.mark.slow
def test_packed_planes_train_and_resume_to_the_same_bits(monkeypatch):
    train = partial(quick_train, sims.Planes, 112)
    assert build(sims.Planes).context.replay.packed
    with ending_at(88):
        run = train().run_dir
    maddpg.train(sims.Planes, resume=run, quiet=True)
    monkeypatch.setattr(packed, "LEAST_BYTES", np.inf)
    assert weights(train().run_dir) == weights(run)

    assert read_config(run)["agent"]["encoder"] == "grid"
    command("export", f"run={run}", "out=onnx", "sample=false")  # which checks it against `act`
    assert onnxruntime.InferenceSession("onnx/bot_0.onnx").get_inputs()[0].shape[1:] == [16, 16, 2]


def test_tensorboard_has_each_step_once_after_a_move_and_a_resume():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keys = {"logger.name": "tensorboard", "train.log_every": 40}
    run = Path("moved")

    def move(record, policy):
        if not run.exists():
            Path("run").rename(run)

    quick_train(sims.Signs, 80, keys, run_dir="run", callbacks=[move])
    maddpg.train(sims.Signs, 160, resume=run, quiet=True, callbacks=[move])
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("score")
    assert [event.step for event in events] == [40, 80, 120, 160]
    assert [event.value for event in events] == pytest.approx([r["score"] for r in metrics(run)])


@pytest.mark.slow
def test_max_pressure_has_less_delay_than_colognes_own_plan():
    pytest.importorskip("sumo")
    rule = "maddpg.envs.tasks.signals:max_pressure"
    own, plan = (
        maddpg.evaluate(rule, "sumo/cologne8", episodes=1, overrides={"env.kwargs.fixed_time": x})
        for x in (False, True)
    )
    assert 10 < own.metrics["delay"] < plan.metrics["delay"] / 1.5
    assert own.metrics["arrived"] > 1900


def test_a_battle_is_won_by_the_side_with_more_survivors():
    pytest.importorskip("magent2")
    env = maddpg.envs.make("magent/battle", map_size=20, max_cycles=3)
    env.reset(seed=0)
    while env.agents:
        *_, infos = env.step(dict.fromkeys(env.agents, 6))
    expected = {"red_wins": 0, "blue_wins": 0, "red_survivors": 12, "blue_survivors": 12}
    assert infos["red_0"]["metrics"] == expected


@pytest.mark.parametrize(
    ("rollout", "num_envs", "keys"),
    [(64, 8, "env.num_envs"), (128, 2, "agent.rollout_steps")],
)
def test_a_late_first_update_is_put_down_to_the_key_that_decides_it(rollout, num_envs, keys):
    own = {"agent.rollout_steps": rollout, "env.num_envs": num_envs, "train.steps": 100}
    assert first_algorithm(build(sims.Signs, own, "mappo")).first_update() == (keys, 128)
