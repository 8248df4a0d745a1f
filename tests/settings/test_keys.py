"""Every `agent` key that is set changes what a run learns, or is refused.

A new key needs another value in OTHER, unless it is a flag or any smaller number will do.
"""

import tempfile
from functools import cache

import pytest

import maddpg
from maddpg.algorithms import ALGORITHMS
from maddpg.core.checks import flatten
from maddpg.settings.resolve import built_in_defaults, compose
from tests import combination_game as game
from tests.helpers import ON_POLICY, weights

NETWORK, TEAMS = "tests.combination_game:network", {"a": ["a*"], "b": ["b*"]}
KEYS = {str(key): value for keys in built_in_defaults() for key, value in flatten(keys)}
del KEYS["name"], KEYS["algorithm"]
del KEYS["rare_share"]  # this game pays at every step
OTHER = {
    **{"hidden": (6,), "activation": "tanh", "actor_norm": "layer", "dropout": 0.3},
    **{"actor_network": NETWORK, "encoder": "entities", "nearest": 1, "memory": "gru"},
    **{"burn_in": 0, "ensemble": 2, "weight_init": "fan_out", "gamma": 0.5, "reward_clip": 0.1},
    **{"time_limits": "terminal", "mixer": "sum", "curiosity": 1, "optimizer": "rmsprop"},
    **{"weight_decay": 0.1, "grad_clip": 1e-3, "grad_clip_by": "value", "precision": "bf16"},
    **{"grad_clip_of": "critics", "reward_scale": 3, "target_every": 3, "policy_delay": 3},
    **{"buffer_size": 16, "batch_of": "agents", "priority.beta_steps": 2, "updates": 2},
    **{"update_clock": "episode", "update_every_episodes": 1, "critic": "invariant"},
    **{"critic_hidden": (6,), "critic_norm": "none", "critic_network": NETWORK},
    **{"critic_scope": "own", "action_layer": 1, "target_noise": 0.3, "target_noise_clip": 0.01},
    **{"teammate_actions": "played", "discrete_variety": 0.5, "noise.kind": "ou"},
    **{"noise.draws": "uniform", "noise.reset": "update", "noise.stored": "unclipped"},
    **{"rollout_steps": 48, "choice_entropy": 1.0, "infer_entropy": 10.0},
    **{"max_kl": 1e-9, "clip": 1e-4, "initial_std": 0.2, "epsilon.start": 0.7, "epsilon.end": 0.9},
    **{f"{name}.duration": 8 for name in ("lr_scale", "epsilon", "noise")},
    **{f"{name}.decay": 0.5 for name in ("lr_scale", "epsilon", "noise")},
    **{"lr_scale.unit": "episodes", "noise.unit": "steps", "epsilon.unit": "run", "n_step": 2},
    **{"forget": 0.9, "logit_penalty": 0.1, "gumbel_temperature": 1.0, "update_every": 3},
    **{"random_warmup": False, "entropy_bonus": 0.5, "entropy_cap": 3.0, "climbs": "lower"},
}
# What else lets a key show its effect in so short a run.
BESIDE = {
    "entity_width nearest": {"encoder": "entities"},
    "memory_size sequence_length burn_in": {"memory": "gru"},
    "agent_id critic": {"share_parameters": True},
    "critic_state": {"mixer": "monotonic"},
    "rmsprop_decay rmsprop_epsilon": {"optimizer": "rmsprop"},
    "lr_scale.duration lr_scale.decay lr_scale.unit": {"lr_scale.end": 0.1},
    "grad_clip_by grad_clip_of": {"grad_clip": 1e-6},
    "priority.alpha priority.beta priority.beta_steps priority.floor": {"priority.enabled": True},
    "epsilon.duration epsilon.decay epsilon.unit": {"epsilon.start": 1.0},
    "epsilon.end": {"epsilon.start": 0.1, "epsilon.duration": 8},
    "target_noise_clip": {"target_noise": 0.3},
    "noise.theta noise.sigma noise.reset": {"noise.kind": "ou"},
    "noise.stored": {"noise.start": 3.0},
    "infer_entropy": {"infer_policies": True, "critic_lr": 0.1, "actor_lr": 0.1},
    "target_actor": {"actor_lr": 0.1, "patient_actors": False},
    "double_dqn": {"critic_lr": 0.1},
}
SAMPLE = [
    *(("maddpg", "noise.theta"), ("masac", "choice_entropy"), ("masac", "noise.start")),
    *(("dqn", "lr_scale.decay"), ("mappo", "entropy_bonus"), ("mappo", "n_step")),
]
CASES = [
    pytest.param(agent, key, marks=[] if (agent, key) in SAMPLE else [pytest.mark.slow])
    for agent in ({"haddpg": "hatd3"}.get(name, name) for name in ALGORITHMS)  # as presets
    for key in KEYS
]


def small(agent):
    replay = {"warmup_steps": 16, "batch_size": 8, "update_every": 6, "buffer_size": 200}
    return {"hidden": (8, 8)} | ({"rollout_steps": 32} if agent in ON_POLICY else replay)


@cache
def outcome(agent, actions, keys):
    """The weights, or the refusal."""
    task = {"actions": actions, "masks": "none", "turns": False, "leave": False}
    overrides = {
        "env": {"kwargs": task, "num_envs": 2, "teams": TEAMS},
        "agent": small(agent) | dict(keys),
        "train.eval_episodes": 0,
    }
    if "actor_network" in dict(keys):
        del overrides["agent"]["hidden"]
    with tempfile.TemporaryDirectory() as run:
        try:
            maddpg.train(game.make, 64, agent=agent, overrides=overrides, run_dir=run, quiet=True)
        except maddpg.MaddpgError as refusal:
            return str(refusal)
        return weights(run)


@pytest.mark.parametrize(("agent", "key"), CASES)
def test_a_key_changes_the_weights_or_is_refused(agent, key):
    usual = (
        KEYS
        | dict(flatten(compose("custom", agent, None, {"env.teams": TEAMS}).agent))
        | small(agent)
    )[key]
    value = OTHER.get(key)
    if value is None:
        value = not usual if type(usual) is bool else type(usual)(usual * 0.6)
    beside = next((keys for names, keys in BESIDE.items() if key in names.split()), {})
    only_choices = agent == "dqn" or (key == "self_play" and agent not in ON_POLICY)
    for actions in ("discrete",) if only_choices else ("box", "discrete"):
        before = outcome(agent, actions, tuple(beside.items()))
        after = outcome(agent, actions, (*beside.items(), (key, value)))
        assert isinstance(outcome(agent, actions, ()), dict)
        if isinstance(after, str):  # it names this key, or what that needs
            assert any(f"agent.{k}" in after for k in (key, *beside)) or "agent=" in after, after
        else:
            assert after != before, f"no effect on {actions} actions"
