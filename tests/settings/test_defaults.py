"""What the default settings do as a run goes on, and that a given setting overrides it."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg.benchmark.games import Corridor, Game, Late, Signal
from maddpg.core.schedules import Progress
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.schedule import Clock
from maddpg.settings.resolve import compose
from maddpg.settings.teams import team_settings
from tests import probes
from tests.helpers import build, first_algorithm, quick_train, weights
from tests.learners import batch_at, figures_for, first_critic


def clock(progress, **keys):
    config = compose("custom", overrides={"env.id": "x", "agent": keys})
    return Clock(team_settings(config, None).settings, progress)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({"update_every": "auto"}, [0, 100, 5000, 5100]), ({}, [0, 50, 2500, 2700])],
)
def test_updates_fall_due_after_the_warm_up(keys, expected):
    own, found = clock(progress := Progress(), **keys), []
    for progress.steps in (1000, 1100, 6000, 6400):
        found.append(own.due())
    assert found == expected
    assert own.expected(6400) == expected[-1]


@pytest.mark.parametrize(
    ("updates", "progress", "keys", "pace"),
    [
        (1000, Progress(), {}, 0.25),
        (0, Progress(episodes=10), {}, 0.04),
        (9000, Progress(spent=0.5), {}, 1),
        (9000, Progress(spent=1), {}, 0.1),
        (9000, Progress(spent=1), {"lr_scale.end": 0.051}, 0.102),
        (9000, Progress(spent=1), {"lr_scale.start": 0.1, "lr_scale.end": 0.1}, 1),
        (9000, Progress(spent=1, first_length=9), {"lr_scale.end": 0.051}, 1),  # an older run's
        (0, Progress(spent=1), {"patient_actors": False}, 1),
    ],
)
def test_actors_wait_for_their_critics(updates, progress, keys, pace):
    keys = {"patient_actors": True} | keys
    assert clock(progress, **keys).actor_lr_factor(updates) == pytest.approx(pace)


class Paid(Game):
    """Pays 1, 2, 4 and so on, from step `first`. With `odd`, some episodes are a step longer."""

    sees, acts = spaces.Box(0, 9, (1,)), spaces.Box(-1, 1, (1,))
    first, odd = 0, False

    def start(self):
        self.length = 6 + self.odd * int(self.rng.integers(2))

    def advance(self, actions):
        return [2.0**self.time * (self.time >= self.first)] * 2

    def views(self):
        return [np.array([self.time], "f4")] * 2


@pytest.mark.parametrize(
    ("task", "n_step", "expected"),
    [
        ({}, "auto", [1, 2]),
        ({}, 3, [7, 14]),
        ({"odd": True}, "auto", [7, 14]),
        ({"first": 2}, "auto", [4, 4]),  # on to the first reward
        ({"first": 3}, "auto", [0, 8]),
    ],
)
def test_returns_are_long_only_where_there_is_something_to_wait_for(task, n_step, expected):
    keys = {"env.num_envs": 1, "agent.n_step": n_step, "agent.gamma": 1, "agent.reward_scale": 1}
    learner = first_algorithm(build(type("Task", (Paid,), task), keys, steps=80))
    assert batch_at(learner, np.arange(2)).returns[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("task", "n_step", "span"),
    [
        ({"delay": 0}, "auto", 1),
        ({"delay": 2}, "auto", 3),
        ({"delay": 7}, "auto", 8),
        ({"delay": 1, "shown": True}, "auto", 1),  # the critic can carry it back
        ({"delay": 7}, 2, 2),
    ],
)
def test_returns_reach_as_far_as_a_late_reward(task, n_step, span):
    keys = {"env.kwargs": task, "agent.n_step": n_step, "agent.gamma": 0.5}
    learner = first_algorithm(build(Late, keys, steps=125))
    learner.measure()
    assert batch_at(learner, np.arange(64, 72)).discounts.min() == 0.5**span


@pytest.mark.slow
def test_late_rewards_are_learned():
    result = maddpg.train(Late, 5000, overrides={"env.kwargs.delay": 4}, quiet=True)
    assert result.eval_score > 17  # the best is 20, and a constant earns 12


@pytest.mark.parametrize(
    ("odd", "forget", "oldest"), [(False, "auto", 0.4), (True, "auto", 0), (True, 0.25, 0.2)]
)
def test_early_steps_are_forgotten_unless_episodes_can_end_early(odd, forget, oldest, monkeypatch):
    parts = build(type("Task", (Paid,), {"odd": odd}), {"agent.forget": forget}, steps=60)
    learner, drawn = first_algorithm(parts), []
    parts.context.progress.spent, sample = 0.8, learner.source.batch_at
    monkeypatch.setattr(
        learner.source, "batch_at", lambda rows, *rest: drawn.append(rows) or sample(rows, *rest)
    )
    for _ in range(8):
        learner.step()
    assert np.min(drawn) / len(learner.replay) == pytest.approx(oldest, abs=0.02)


@pytest.mark.parametrize(
    ("agent", "keys", "sizes"),
    [
        ("maddpg", {}, ([64, 64], [128, 128])),
        ("maddpg", {"hidden": [64, 64]}, ([64, 64], None)),
        ("maddpg", {"hidden": [9], "critic_hidden": [7]}, ([9], [7])),
        ("maddpg_paper", {}, ([64, 64], None)),
    ],
)
def test_hidden_alone_sizes_the_critics_too(agent, keys, sizes):
    found = compose("pendulum", agent, overrides={"agent": keys}).agent
    assert (found["hidden"], found["critic_hidden"]) == sizes


@pytest.mark.parametrize(
    ("given", "end"), [({"start": 0}, 0), ({"start": 0.5}, 0.05), ({"start": 0, "end": 0.2}, 0.2)]
)
def test_noise_rises_only_when_asked_to(given, end):
    assert compose("pendulum", overrides={"agent.noise": given}).agent["noise"]["end"] == end


def test_the_actors_of_init_leave_the_critics_their_size():
    start = quick_train("pendulum", 8, {"agent.hidden": [5], "train.eval_episodes": 0}).run_dir
    found = compose("pendulum", overrides={"init": str(start)}).agent
    assert (found["hidden"], found["critic_hidden"]) == ([5], [128, 128])


def test_agents_with_one_critic_network_learn_from_their_own_rewards():
    class Greedy(Game):
        length, sees, acts = 1, spaces.Discrete(1), spaces.Box(-1, 1, (1,))

        def advance(self, actions):  # by their sum, both would play -1
            a, b = np.ravel(actions)
            return [a - 3 * b, b - 3 * a]

        def views(self):
            return [0, 0]

    policy = quick_train(Greedy, 1000, {"train.eval_episodes": 0}).policy
    assert min(np.ravel([*policy.act({"a": 0, "b": 0}).values()])) > 0.8


@pytest.mark.parametrize(
    "keys", [{}, {"share_parameters": True}, {"share_parameters": True, "critic": "invariant"}]
)
def test_a_choice_is_valued_by_its_exact_expectation(keys):
    keys = {"agent": keys | {"discrete_penalty": 0.0, "hidden": [8, 8], "choice_entropy": None}}
    learner = first_algorithm(build(probes.MaskInInfo, keys, steps=8))
    for network in (first_critic(learner), learner.actors[0]):
        network.flat.normal_(0, 0.7, generator=torch.Generator().manual_seed(0))
    batch = batch_at(learner, learner.replay.uniform(16, np.random.default_rng(0)))
    with torch.no_grad():
        logits = learner.nets.actor(batch.observations).logits[0]
        options, expected = logits.shape[2], torch.zeros(2)
        for agent, option in np.ndindex(2, options):
            own, actions = slice(agent * options, (agent + 1) * options), batch.actions.clone()
            actions[:, own] = torch.eye(options)[option]
            chances = logits[agent].masked_fill(~batch.observations.masks[:, own], -1e9).softmax(1)
            twins = learner.nets.critic(batch.observations, actions).twins
            values = (torch.minimum(*twins) if learner.categorical else twins[0])[agent]
            expected[agent] -= (chances[:, option] * values).mean()
    torch.testing.assert_close(figures_for(learner, batch)["actor_loss"], expected)


def test_dqn_values_a_rare_prize_by_its_mean():
    class Lottery(Game):
        length, sees, acts = 1, spaces.Discrete(1), spaces.Discrete(2)

        def advance(self, actions):  # 1 for sure, or a tenth of a chance of 30
            return [30.0 * (self.rng.random() < 0.1) if action else 1.0 for action in actions]

        def views(self):
            return [0, 0]

    keys = {"agent.reward_scale": 1, "agent.batch_size": 64, "train.eval_episodes": 0}
    assert quick_train(Lottery, 1200, keys, agent="dqn").policy.act({"a": 0, "b": 0}) == {
        "a": 1,
        "b": 1,
    }


def test_rates_that_had_fallen_come_back_gently_when_the_steps_are_raised(monkeypatch):
    run, scales = quick_train("pendulum", 400, {"train.eval_episodes": 0}).run_dir, []
    set_rates = Algorithm.set_rates

    def watch(learner, *arguments):
        set_rates(learner, *arguments)
        scales.append(float(learner.engine.step.rates.max()) / learner.settings.critic_lr)

    monkeypatch.setattr(Algorithm, "set_rates", watch)
    maddpg.train(steps=800, resume=run, quiet=True)
    assert 0.05 < scales[0] < 0.2 and np.diff(scales).max() < 0.1
    assert max(scales) == pytest.approx(1 - 0.95 * 440 / 800, abs=0.03)
    assert scales[-1] == pytest.approx(0.05)


def test_a_generous_time_limit_changes_nothing():
    runs = [quick_train("pendulum", 200, keys) for keys in ({}, {"train.max_seconds": 3000})]
    assert weights(runs[0].run_dir) == weights(runs[1].run_dir)


@pytest.mark.slow
def test_vdn_learns_to_signal():
    done = [lambda record, policy: record.get("eval_score") == 1]
    keys = {"train.eval_every": 2000, "train.eval_episodes": 50}
    assert maddpg.train(Signal, 30_000, agent="vdn", callbacks=done, overrides=keys).eval_score == 1


@pytest.mark.parametrize(("warmup", "finds"), [("auto", True), (True, False)])
def test_with_nothing_to_learn_from_actions_are_held_until_a_reward_is_found(warmup, finds):
    keys = {"agent.random_warmup": warmup, "agent.warmup_steps": 64, "env.num_envs": 32}
    parts = build(Corridor, keys | {"agent.update_every": 10**6}, steps=3)
    first_algorithm(parts).step()
    for _ in range(250):
        parts.step()
    assert parts.context.replay.links.rewards.any() == finds
