"""Opposed teams: the regulariser's maths, convergence, and OpenSpiel's games."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyspiel
import pytest
import torch
from gymnasium import spaces
from open_spiel.python import policy as tabular
from open_spiel.python.algorithms import exploitability as reference

import maddpg
from maddpg.benchmark.games import Game
from maddpg.core.spaces.actions import ActionCodec
from maddpg.envs.config import EnvConfig
from maddpg.evaluation.exploitability import GameTree, NotExact
from maddpg.networks.distribution import Distribution
from maddpg.networks.head import ActionHead
from maddpg.settings.resolve import compose
from maddpg.settings.stored import read_config
from tests.helpers import build, command, first_algorithm, metrics, quick_train

KUHN, TEAMS = "openspiel/kuhn_poker", {"env.teams": {"row": ["a"], "column": ["b"]}}
PAYOFFS = np.array([[0, -1, 2], [1, 0, -1], [-2, 1, 0]])  # its equilibrium is 1/4, 1/2, 1/4


class Lopsided(Game):
    length, sees, acts = 1, spaces.Discrete(1), spaces.Discrete(3)

    def advance(self, actions):
        return [PAYOFFS[tuple(actions)], -PAYOFFS[tuple(actions)]]

    def views(self):
        return [0, 0]


def choice(chances, allowed):
    head = ActionHead(ActionCodec(spaces.Discrete(len(chances)), "a"), torch.device("cpu"))
    return Distribution(head, torch.tensor([[chances]]).log(), torch.tensor([[allowed]]), None)


def test_the_pull_and_the_barrier_count_only_allowed_options():
    allowed = [True, False, True]
    own, magnet = choice([0.1, 0.6, 0.3], allowed), choice([0.2, 0.6, 0.2], allowed)
    divergence = 0.25 * math.log(0.25 / 0.5) + 0.75 * math.log(0.75 / 0.5)
    assert own.discrete_divergence(magnet).item() == pytest.approx(divergence)
    assert own.rarity().item() == pytest.approx(-(math.log(0.25) + math.log(0.75)) / 2)


def test_the_cutoff_is_a_share_of_the_likeliest_allowed_option():
    own = choice([0.9, 0.08, 0.019, 0.001], [False, True, True, True])
    pruned = own._replace(logits=own.head.pruned(own.logits, own.masks, 0.05))
    assert pruned.chances().flatten().tolist() == pytest.approx([0, 80 / 99, 19 / 99, 0])


def test_the_average_weighs_update_k_by_its_square():
    learner = first_algorithm(build(Lopsided, TEAMS))
    for update in range(1, 201):
        learner.actors[0].flat.fill_(update)
        learner.updates[0] = update
        learner.active_add_ons["self_play"].after_updates()
    assert learner.policy()[0].flat.mean().item() == pytest.approx(150.5, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "steps", "most"), [("mappo", 80_000, 0.25), ("maddpg", 22_000, 0.25)]
)
def test_a_mixed_equilibrium_is_approached(agent, steps, most):
    """Uniform play gives up 1/3 a round, and any one move 1 or 2."""
    keys = TEAMS | {"train.eval_episodes": 0, "agent.hidden": [32]}
    on_policy = {"agent.rollout_steps": 512, "env.num_envs": 32}
    keys |= on_policy if agent == "mappo" else {"agent.update_every": 32, "agent.batch_size": 128}
    policy = maddpg.train(Lopsided, steps, agent=agent, overrides=keys, quiet=True).policy
    for chances in policy.probabilities({"a": 0, "b": 0}).values():
        assert (PAYOFFS @ chances).max() < most


@pytest.mark.parametrize(
    ("agent", "keys", "expected"),
    [
        ("maddpg", TEAMS, True),
        ("ippo", TEAMS | {"teams.column.pool": "row"}, True),
        ("maddpg", {}, False),
        ("mappo", TEAMS | {"teams.column.agent": "random"}, False),
        ("maddpg_paper", TEAMS, False),
    ],
)
def test_it_is_the_default_only_where_opponents_adapt(agent, keys, expected):
    assert compose("custom", agent, None, keys).agent["self_play"] is expected


def test_a_run_warns_when_it_loses_to_its_past():
    def plant(record, policy):
        """A snapshot that always plays the second option, which beats a policy of the first."""
        if record["env_steps"] == 8:
            for actor in policy._actors:
                actor.body.layers[-1].bias.data[..., 1] = 50
            policy.save("run/policies/step_1")

    start = quick_train(Lopsided, 8, TEAMS).policy
    for actor in start._actors:
        actor.body.layers[-1].bias.data[..., 0] = 20
    start.save("start")
    keys = TEAMS | {"train.log_every": 8, "train.eval_episodes": 8, "train.snapshot_every": 1000}
    run = quick_train(Lopsided, 16, keys, init="start", callbacks=[plant], run_dir="run")
    assert metrics("run")[-1]["lead_over_snapshot/latest"] == -1
    assert any("loses to its own snapshot" in each for each in run.summary["warnings"])


def test_exact_exploitability_agrees_with_openspiels_python(capsys):
    run = quick_train(KUHN, 256, {"agent.actor_lr": 0.05}, run_dir="run")
    game = pyspiel.load_game("kuhn_poker")
    table = tabular.TabularPolicy(game)
    for row, state in zip(table.action_probability_array, table.states, strict=True):
        name = f"player_{state.current_player()}"
        infos = {name: {"action_mask": np.int8(state.legal_actions_mask())}}
        row[:] = run.policy.probabilities({name: state.information_state_tensor()}, infos)[name]
    expected = reference.exploitability(game, table)
    assert metrics("run")[-1]["exploitability"] == pytest.approx(expected, abs=1e-6)
    command("best_response", "run=run", "out=result.json")
    result = json.loads(Path("result.json").read_text())
    assert result["exploitability"] == pytest.approx(expected, abs=1e-6)
    assert "run_dir" not in result and "exactly" in capsys.readouterr().out

    command("best_response", "run=run", "team=player_0", "train.steps=64", "run_dir=reply")
    both = json.loads(Path("reply/best_response.json").read_text())
    assert both["exploitability_at_least"] <= both["exploitability_by_team"]["player_0"]
    assert not read_config(Path("reply"))["agent"]["self_play"]


@pytest.mark.parametrize(
    ("game", "kwargs", "uniform"),
    [
        ("leduc_poker", {}, 2.3736),
        ("matrix_brps", {}, 25 / 3),
        ("goofspiel", {"num_cards": 3, "imp_info": True, "points_order": "descending"}, 2 / 3),
    ],
)
def test_the_exploitability_of_uniform_play(game, kwargs, uniform):
    policy = quick_train(f"openspiel/{game}", 8, {"env.kwargs": kwargs}).policy
    for actor in policy._actors:
        actor.architecture = replace(actor.architecture, random=True)
    tree = GameTree(EnvConfig(id=f"openspiel/{game}", kwargs=kwargs))
    assert tree.exploitability(policy).mean == pytest.approx(uniform, abs=1e-3)


def test_a_player_who_loses_before_its_first_move_brings_no_warning():
    run = quick_train("openspiel/pig", 200, {"env.kwargs.winscore": 4, "train.eval_episodes": 0})
    assert run.summary["warnings"] == []


def test_a_large_game_has_no_exact_figure():
    with pytest.raises(NotExact, match="over 1,000,000 histories"):
        GameTree(EnvConfig(id="openspiel/connect_four"))


def test_a_seed_deals_the_cards_and_a_cooperative_game_is_one_team():
    env = maddpg.envs.make("openspiel/leduc_poker")
    hands = [env.reset(seed=seed)[0]["player_0"].tobytes() for seed in [*range(40), 0]]
    assert len({*hands}) == 6 and hands[0] == hands[-1]
    assert compose("custom", None, None, {"env.id": "openspiel/tiny_hanabi"}).env.teams == {}


@pytest.mark.parametrize(
    ("game", "kwargs", "cause"),
    [
        ("mfg_crowd_modelling", {}, "mean-field"),
        ("negotiation", {}, "sampled chance"),
        ("kuhn_pokr", {}, "kuhn_poker"),
        ("kuhn_poker", {"player": 3}, "env.kwargs.player is no parameter"),
    ],
)
def test_a_game_that_cannot_be_played_is_refused_by_name(game, kwargs, cause):
    with pytest.raises(maddpg.MaddpgError, match=cause):
        maddpg.train(f"openspiel/{game}", 8, overrides={"env.kwargs": kwargs})
