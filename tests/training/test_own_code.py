"""A user's networks, losses, callbacks, starting weights and scripted players."""

import json
import shlex
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate
from safetensors.numpy import load_file

import maddpg
from maddpg import MaddpgError, Policy
from maddpg.algorithms import Dqn, Maddpg
from maddpg.learning.off_policy import OffPolicy
from maddpg.settings import resolve
from tests import probes
from tests.algorithms.test_learning import mean_return
from tests.helpers import (
    QUICK,
    build,
    command,
    ending_at,
    first_algorithm,
    metrics,
    quick_train,
    slow,
    summary,
    weights,
)
from tests.learners import first_critic
from tests.learning.test_update import Crowd

HERE = "tests.training.test_own_code"
BRISK = {
    "agent.warmup_steps": 200,
    "agent.update_every": 4,
    "agent.actor_lr": 3e-3,
    "agent.critic_lr": 5e-3,
    "agent.batch_size": 64,
}
GOALS = np.eye(3, dtype=np.float32)


def mlp(inputs, outputs):
    layers = (
        torch.nn.Linear(inputs, 32),
        torch.nn.LayerNorm(32),
        torch.nn.ReLU(),
        torch.nn.Dropout(0.02),
    )
    return torch.nn.Sequential(*layers, torch.nn.Linear(32, outputs))


class Pulled(Maddpg):
    class Settings(Maddpg.Settings):
        toward: float = 0.0
        tau: float = 0.5

    def actor_loss(self, batch, values, actions, logits):
        self.log("gap", (actions - self.settings.toward).abs())
        pull = (actions - self.settings.toward).square().mean((1, 2))
        return super().actor_loss(batch, values, actions, logits) + 1000 * pull


class Hopeful(Dqn):
    def td_target(self, batch, next_values):
        return super().td_target(batch, next_values) + 5


def perfect(observations):
    return {name: int(seen.argmax()) for name, seen in observations.items()}


def count_steps(record, policy):
    record["double"] = np.int64(2 * record["env_steps"])
    return record["env_steps"] >= 160


class Team(probes.Probe):
    def __init__(self, size=2):
        self.possible_agents = [f"agent_{number}" for number in range(size)]


@pytest.mark.parametrize("settings", [{}, slow({"agent.share_parameters": True})])
def test_a_users_networks_learn(settings):
    own = {"agent.actor_network": mlp, "agent.critic_network": mlp}
    result = quick_train(probes.BoxBounds, 2000, BRISK | own | settings)
    assert mean_return(Policy.load(result.run_dir, network=mlp), probes.BoxBounds) >= 0.9


@pytest.mark.parametrize(
    "keys",
    [
        [f"agent.actor_network={HERE}:mlp", f"agent.critic_network={HERE}:mlp"],
        slow([f"agent.algorithm={HERE}:Pulled"]),
        slow([f"teams.b.script={HERE}:perfect"]),
    ],
)
def test_a_run_with_own_code_resumes_exactly_but_only_when_it_is_named_again(keys, capsys):
    keys = [*keys, "env.id=tests.fragile:Fragile"]
    quick = [f"{key}={value}" for key, value in QUICK.items()]
    command("train", *keys, *quick, "train.steps=320", "run_dir=whole")
    printed = shlex.split(capsys.readouterr().out.splitlines()[-1])
    command("evaluate", *printed[printed.index("run=whole") :], "episodes=2")
    with ending_at(160):
        command("train", *keys, *quick, "train.steps=320", "run_dir=part")
    with pytest.raises(SystemExit, match=f"by running '{HERE}:.*pass it again"):
        command("train", "resume=part", keys[-1])
    command("train", "resume=part", "train.steps=320", *keys)
    assert weights("part") == weights("whole")


def test_a_policy_asks_for_its_network_and_refuses_another():
    run = quick_train(probes.Probe, overrides={"agent.actor_network": mlp}).run_dir
    with pytest.raises(MaddpgError, match=f"trained with the network '{HERE}:mlp'"):
        Policy.load(run)
    with pytest.raises(MaddpgError, match="network given is not"):
        Policy.load(run, network=torch.nn.Linear)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (
            lambda inputs, outputs: torch.nn.Linear(inputs, 7),
            r"must map \(batch, 3\) to \(batch, 3\)",
        ),
        (lambda inputs, outputs: torch.nn.Linear(99, outputs), "given a batch of 3 inputs"),
        (lambda inputs: None, "Building .* failed: TypeError"),
        (torch.nn.Linear(3, 3), "Pass the class Linear, not an instance"),
    ],
)
def test_a_network_that_does_not_fit_is_refused_before_a_folder_is_made(network, message):
    with pytest.raises(MaddpgError, match=message):
        quick_train(probes.Probe, overrides={"agent.actor_network": network})
    assert not Path("runs").exists()


def test_the_activation_is_saved_with_the_policy():
    results = [
        quick_train(probes.BoxBounds, overrides={"agent.activation": a}) for a in ("relu", "tanh")
    ]
    relu, tanh = (result.policy.act({"a": GOALS[0]})["a"] for result in results)
    description = results[1].run_dir / "policies/best/policy.json"
    description.write_text(description.read_text().replace('"tanh"', '"relu"'))
    misread = Policy.load(results[1].run_dir).act({"a": GOALS[0]})["a"]
    assert not np.allclose(tanh, relu) and not np.allclose(tanh, misread)


def test_a_users_loss_steers_the_actor_with_settings_and_metrics_of_its_own():
    own = {"agent.algorithm": Pulled, "agent.toward": 0.5}
    result = quick_train(probes.PartnersLuck, 1200, BRISK | own)
    assert result.policy.act({"a": GOALS[0]})["a"] == pytest.approx(0.5, abs=0.05)
    assert metrics(result.run_dir)[-1]["gap"] < 0.05
    assert resolve.compose("custom", overrides=own).agent["tau"] == 0.5
    with pytest.raises(MaddpgError, match=r"Unknown key 'agent.towards'.*'agent.toward'"):
        resolve.compose("custom", overrides=own | {"agent.towards": 1})


def test_a_users_target_changes_what_dqn_learns():
    own = {"agent.algorithm": Hopeful, "agent.reward_scale": 1, "agent.critic_lr": 0.01}
    assert 5 < metrics(quick_train(probes.Probe, 1500, own).run_dir)[-1]["q/a"] < 6.2


def test_a_callback_adds_metrics_and_ends_the_run():
    keys = f"train.callbacks=[{HERE}:count_steps]", "train.log_every=80", "train.eval_episodes=2"
    command("train", "env=tennis", "run_dir=run", *keys)
    assert [record["double"] for record in metrics("run")] == [160, 320]
    assert summary("run")["status"] == "finished" and summary("run")["eval_score"] is not None
    command("train", "resume=run", "train.steps=400", keys[0])
    assert summary("run")["env_steps"] == 240


def test_a_callback_that_raises_loses_nothing():
    whole = quick_train(probes.Probe, 320, {"train.log_every": 160}).run_dir
    with pytest.raises(MaddpgError, match=r"The callback .* failed: ZeroDivisionError"):
        quick_train(
            probes.Probe, 320, {"train.log_every": 160}, run_dir="run", callbacks=[lambda *_: 1 / 0]
        )
    maddpg.train(probes.Probe, resume="run", callbacks=[], quiet=True)
    assert weights("run") == weights(whole) and len(metrics("run")) == 2


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    shared = {"agent.share_parameters": True, "agent.agent_id": False, "agent.hidden": [24]}
    folder = tmp_path_factory.mktemp("pair") / "run"
    return quick_train(Team, 2400, BRISK | shared, run_dir=folder).run_dir


@pytest.mark.slow
def test_shared_weights_play_for_a_team_of_any_size(pair):
    report = maddpg.evaluate(pair, partial(Team, size=5), episodes=20)
    assert report.returns == dict.fromkeys(Team(5).possible_agents, 1.0)
    assert Policy.load(pair).act({"agent_7": GOALS[2], "agent_0": GOALS[1]}) == {
        "agent_7": 2,
        "agent_0": 1,
    }
    with pytest.raises(MaddpgError, match=r"no agent 'agent_2'.*share_parameters=true"):
        maddpg.evaluate(quick_train(Team).policy, partial(Team, size=3))


def test_init_starts_from_a_policy_keeps_it_and_resumes_without_it(pair):
    source, larger = shutil.copytree(pair, "source"), partial(Team, size=3)
    whole, part = (quick_train(larger, steps, init=source) for steps in (800, 8))
    assert mean_return(part.policy, larger) == mean_return(whole.policy, larger) == 1
    shutil.rmtree(source)
    maddpg.train(larger, 800, resume=part.run_dir, quiet=True)
    assert weights(part.run_dir) == weights(whole.run_dir)


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [(Team, {"agent.hidden": [8]}, "not of the shape"), (probes.BoxBounds, {}, "does not fit")],
)
def test_init_refuses_a_policy_that_does_not_fit(pair, env, overrides, message):
    with pytest.raises(MaddpgError, match=f"init=.*{message}"):
        quick_train(env, overrides=overrides, init=pair)


@pytest.mark.slow
def test_a_learner_comes_to_follow_a_scripted_teammate():
    def backward(observations):
        return {"a": 2 - int(observations["a"].argmax())}

    result = quick_train(probes.Signal, 3000, BRISK | {"teams.a.script": backward})
    assert maddpg.evaluate(result.policy, probes.Signal, seats={"a": backward}).score == 1
    assert maddpg.evaluate(result.policy, probes.Signal, seats={"a": perfect}).score < 0.5
    with pytest.raises(MaddpgError, match="A script played 'a'"):
        maddpg.evaluate(result.policy, probes.Signal)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda seen: [0, 0], "must return a dict with an action for 'a'"),
        (lambda seen: dict.fromkeys(seen, 3), r"action 3, which is not in Discrete\(3\)"),
        (lambda seen: seen["c"], "failed: KeyError"),
    ],
)
def test_a_faulty_script_is_named(script, message):
    with pytest.raises(MaddpgError, match=f"The script .*{message}"):
        maddpg.evaluate(script, probes.Probe)


def test_evaluate_agrees_with_the_command_and_with_known_scores():
    assert maddpg.evaluate(perfect, probes.Probe).interval == (1, 1)
    report = maddpg.evaluate(perfect, probes.Probe, episodes=600, seats={"b": "random"})
    assert report.returns == pytest.approx({"a": 1, "b": 1 / 3}, abs=0.06)
    assert report.interval[0] < report.score == np.mean(report.scores) < report.interval[1]
    keys = "env.id=tests.probes:Probe", "seats.b=random", "episodes=600", "out=out.json"
    command("evaluate", f"run={HERE}:perfect", *keys)
    assert json.loads(Path("out.json").read_text())["scores"] == report.scores


@pytest.mark.parametrize("probe", [probes.Nested, probes.MaskInObservation, probes.Pixels])
def test_acting_for_many_copies_equals_acting_for_each(probe):
    policy = quick_train(probe, overrides={"train.eval_sample": False}).policy
    seen = [probe().reset(seed=seed)[0] for seed in range(5)]
    each = [spaces.flatten(probe.done, policy.act(one)["b"]) for one in seen]
    listed = [spaces.flatten(probe.done, one["b"]) for one in policy.act(seen)]
    np.testing.assert_allclose(listed, each, atol=1e-6)

    rows = concatenate(probe.seen, [one["b"] for one in seen], create_empty_array(probe.seen, 5))
    stacked = iterate(batch_space(probe.done, 5), policy.act({"b": rows})["b"])
    np.testing.assert_allclose([spaces.flatten(probe.done, a) for a in stacked], each, atol=1e-6)


class Scaled(torch.nn.Linear):
    def __init__(self, inputs, outputs, gain=1):
        super().__init__(inputs, outputs)
        self.gain = torch.rand(()) if gain is None else gain

    def forward(self, x):
        return super().forward(x) * self.gain


def test_a_policy_loads_only_into_code_that_gives_its_outputs():
    network = partial(Scaled, gain=10)
    run = quick_train(probes.Probe, overrides={"agent.actor_network": network}).run_dir
    assert Policy.load(run, network).agents == ["a", "b"]
    with pytest.raises(MaddpgError, match="same weights give other outputs"):
        Policy.load(run, Scaled)


def with_loss(loss):
    return {"agent.algorithm": type("Slip", (Maddpg,), {"actor_loss": loss})}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent.actor_network": partial(Scaled, gain=None)}, "not be saved.*register_buffer"),
        ({"agent.actor_network": Scaled(3, 3)}, "Pass the class Scaled"),
        (with_loss(lambda self, batch, values, *_: -values.mean()), r"shape \(2,\), not \(\)"),
        (with_loss(lambda *_: None), r"shape \(2,\), not None"),
        (with_loss(lambda self, _, q, *a: self.log("score", 1.0) or -q.mean(1)), "logs 'score'"),
    ],
)
def test_a_newcomers_slips_are_named(settings, message):
    with pytest.raises(MaddpgError, match=message):
        quick_train(probes.Probe, overrides=settings)


def spectral(inputs, outputs):
    """Each pass in training mode changes its buffers, and draws random numbers."""
    first = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(inputs, 8))
    norm = [torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.2), torch.nn.ReLU()]
    return torch.nn.Sequential(first, *norm, torch.nn.Linear(8, outputs))


@pytest.mark.parametrize("agent", ["maddpg", "mappo"])
def test_logging_changes_no_weight_buffer_or_random_stream(agent):
    own = {"agent.critic_network": spectral, "env.num_envs": 4}
    own |= {"agent.rollout_steps": 32} if agent == "mappo" else {"agent.actor_norm": "batch"}
    runs = (
        quick_train(probes.Probe, 96, own | {"train.log_every": n}, agent=agent) for n in (4, 96)
    )
    often, once = (load_file(next(run.run_dir.glob("checkpoint/*.safetensors"))) for run in runs)
    assert {name for name in once if often[name].tobytes() != once[name].tobytes()} == set()


class Counting(torch.nn.Linear):
    """It replaces its buffer. With `branch`, vmap cannot run it."""

    def __init__(self, inputs, outputs, branch=False, dropout=0.0):
        super().__init__(inputs, outputs)
        self.branch, self.dropout = branch, torch.nn.Dropout(dropout)
        self.register_buffer("passes", torch.zeros(()))

    def forward(self, x):
        self.passes = self.passes + self.training
        return super().forward(self.dropout(x if not self.branch or x.isfinite().all() else 0 * x))


def test_a_network_learns_the_same_whether_or_not_its_agents_can_be_batched():
    states = []
    for branch in (False, True):
        network = partial(Counting, branch=branch)
        keys = {"agent.actor_network": network, "agent.policy_delay": 1}
        learner = first_algorithm(build(probes.Probe, keys, steps=20))
        for _ in range(3):
            learner.step()
        assert learner.actors[0].body.batched != branch
        states.append(learner.actors[0].state())
    torch.testing.assert_close(*states)
    assert states[0]["body.module.passes"].tolist() == [6, 6]  # each update, and its target


@pytest.mark.parametrize("agent", ["maddpg", "dqn", "mappo"])
def test_a_users_dropout_acts_in_updates_and_not_in_play(agent):
    policies = []
    for dropout in (0.0, 0.5):
        own = {"agent.actor_network": partial(Counting, dropout=dropout)}
        own |= {"agent.rollout_steps": 32} if agent == "mappo" else {}
        policies.append(quick_train(probes.Probe, 128, own, agent=agent).policy)
    assert not policies[0]._actors[0].flat.equal(policies[1]._actors[0].flat)
    seen = {"a": np.ones((20, 3))}
    assert len(np.unique(policies[1].probabilities(seen)["a"], axis=0)) == 1


class Sizes(Maddpg):
    def critic_loss(self, batch, values, targets):
        self.log("width", torch.full([len(batch.agents)], batch.observations.features.shape[2]))
        return super().critic_loss(batch, values, targets)


@pytest.mark.parametrize(("teams", "mean"), [({}, 17.75), ({"x": ["odd"], "y": ["?"]}, 13.5)])
def test_a_logged_figure_is_the_mean_over_groups_and_teams(teams, mean):
    run = quick_train(Crowd, 96, {"agent.algorithm": Sizes, "env.teams": teams}).run_dir
    assert metrics(run)[-1]["width"] == mean


class Level(OffPolicy):
    reported, name, role, loss = ("critic_loss",), "actor", "critic", staticmethod(lambda x: x)

    def build(self):
        self.add(self.name, self.team_actors, self.role)

    def losses(self, nets, batch, noise, due):
        values = nets.live.actor(batch.observations).logits[0].mean(2)
        loss = self.loss((values - 1).square().mean(1))
        return {"critic_loss": loss, "values": values, "targets": torch.ones_like(values)}


@pytest.mark.parametrize(
    ("slip", "keys", "message"),
    [
        ({"name": "q"}, {}, 'under the name "actor"'),
        ({"role": "model"}, {}, "critic or actor, not 'model'"),
        ({"reported": ("typo",)}, {}, "names typo"),
        ({"loss": staticmethod(torch.sum)}, {}, "a number for each learner"),
        ({}, {"agent.mixer": "sum"}, "needs a Mixer part"),
    ],
)
def test_slips_in_a_new_algorithm_are_named(slip, keys, message):
    with pytest.raises(MaddpgError, match=message):
        quick_train(probes.Probe, 96, {"agent.algorithm": type("Slip", (Level,), slip)} | keys)


class Plain(torch.nn.Module):
    def __init__(self, inputs, outputs, skip=0, bias=True):
        super().__init__()
        self.first, self.last = torch.nn.Linear(inputs, 8, bias), torch.nn.Linear(8, outputs)
        self.skip = skip

    def forward(self, x):
        hidden = self.first(x).relu_()
        return self.last(hidden) if self.skip is None else self.last(hidden) + self.skip * x[:, :1]


@pytest.mark.parametrize(
    ("agent", "keys"),
    [
        ("maddpg", {}),
        ("maddpg", {"agent.share_parameters": True}),
        ("maddpg", {"agent.critic_scope": "own", "agent.share_parameters": True}),
        ("maddpg", {"agent.memory": "gru", "agent.infer_policies": True}),
        ("mappo", {"agent.rollout_steps": 32, "agent.critic_scope": "team"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("bias", [True, False])
def test_a_critic_that_begins_with_a_linear_layer_takes_a_short_cut_to_the_same_values(
    agent, keys, bias
):
    results = []
    for skip in (None, 0):
        network = {"agent.critic_network": partial(Plain, skip=skip, bias=bias)}
        parts = build(Crowd, ({} if agent == "mappo" else QUICK) | keys | network, agent)
        learner = first_algorithm(parts)
        while not learner.updates[0]:
            parts.step()
            parts.learn()
        assert first_critic(learner).body.entry == ("first" if skip is None else None)
        results.append((learner.latest, [each.mean for each in learner.engine.step.state.weights]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
