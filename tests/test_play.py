"""A policy knows how it plays: whether it draws, and whether it needs masks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg.core.spaces.layout import Agent
from maddpg.networks.actor import Actor, Architecture

SEEN = {"a": np.ones(2, np.float32), "b": np.ones(2, np.float32)}


def untrained(actions, draws=(), masked=(), **plan):
    agents = [Agent(name, spaces.Box(-1, 1, (2,)), actions) for name in SEEN]
    actor = Actor(agents, Architecture([8], draws="everything", **plan), torch.Generator())
    with torch.no_grad():
        actor.flat.normal_(0, 0.5, generator=torch.Generator().manual_seed(0))
    return maddpg.Policy([actor], {"all": list(SEEN)}, {}, draws, masked)


def test_a_saved_policy_draws_with_the_chances_that_it_states(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    actions = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1), spaces.MultiBinary(2)])
    untrained(actions, draws=SEEN, masked=SEEN).save("~/kept")
    policy = maddpg.Policy.load(tmp_path / "home/kept")
    seen = {"a": np.ones((2000, 2), np.float32)}
    infos = {"a": {"action_mask": np.tile([True, False, True, True, False], (2000, 1))}}
    for sample in (None, False):
        stated = policy.probabilities(seen, infos, sample=sample)["a"][0]
        choice, _, bits = policy.act(seen, infos, sample=sample)["a"]
        assert np.r_[np.eye(3)[choice].mean(0), bits.mean(0)] == pytest.approx(stated, abs=0.04)
        assert stated[1] == stated[4] == 0
        assert (0.1 < stated[0] < 0.9) == (sample is None)
    for missing in (None, {"a": {}}):
        with pytest.raises(maddpg.MaddpgError, match=r"act\(observations, infos\)"):
            policy.act(SEEN, missing)


def test_asking_for_probabilities_changes_nothing_and_episodes_differ():
    def episodes(asks):
        policy, played = untrained(spaces.Discrete(5), draws=SEEN, memory=4, ensemble=2), []
        for _ in range(2):
            policy.reset()
            for _ in range(6):
                if asks:
                    policy.probabilities([SEEN, SEEN])
                played.append(policy.act([SEEN, SEEN]))
        return played[:6], played[6:]

    first, second = episodes(asks=True)
    assert (first, second) == episodes(asks=False)
    assert first != second
