import mpe2  # noqa: F401 (registers mpe/...)
import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces

import maddpg
from maddpg.benchmark import paper
from maddpg.benchmark.config import BenchmarkConfig
from maddpg.core.errors import MaddpgError
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import why_not_vectorized
from maddpg.envs.tasks.particles import TASKS, with_metrics

CASES = [
    *((env_id, {}) for env_id in TASKS),
    ("mpe/simple_spread", {"N": 5, "local_ratio": 0.2, "max_cycles": 8}),
    ("mpe/simple_spread", {"N": 1, "max_cycles": 3}),
    ("mpe/simple_adversary", {"N": 4, "max_cycles": 8}),
    ("mpe/simple_tag", {"num_good": 3, "num_adversaries": 2, "num_obstacles": 4, "max_cycles": 8}),
    ("mpe/simple_tag", {"num_adversaries": 1, "num_obstacles": 0, "max_cycles": 8}),
]


def make_real(env_id, **options):
    return with_metrics(env_id, pettingzoo.make("parallel", env_id, **options))


class Lockstep:
    """Our version and one real mpe2 environment for each of its copies, compared at every call."""

    def __init__(self, env_id, copies, **options):
        self.ours = TASKS[env_id](copies, **options)
        self.reals = [make_real(env_id, **options) for _ in range(copies)]
        self.rng = np.random.default_rng(0)

    def reset(self, indices, seeds):
        observation = self.ours.reset(np.array(indices), np.array(seeds))
        assert observation.acting.shape == (len(indices), len(self.ours.agents))
        assert observation.acting.all()
        for row, index, seed in zip(observation.features, indices, seeds, strict=True):
            self.check_features(row, self.reals[index].reset(seed=seed)[0])

    def place(self, index, positions):
        """Move the entities, agents first, to the complex `positions`."""
        self.ours.world.positions[index] = positions
        self.ours.world.measure()
        for entity, point in zip(self.world(index).entities, positions, strict=True):
            entity.state.p_pos = np.array([point.real, point.imag], float)

    def world(self, index):
        return self.reals[index].unwrapped.world

    def random_action(self, space):
        if isinstance(space, spaces.Discrete):
            return int(self.rng.integers(space.n))
        return self.rng.random(space.shape, np.float32)

    def step(self, actions=None):
        action_spaces = self.ours.action_spaces
        joint = [
            actions or {name: self.random_action(space) for name, space in action_spaces.items()}
            for _ in self.reals
        ]
        rows = [
            np.concatenate([spaces.flatten(action_spaces[n], each[n]) for n in self.ours.agents])
            for each in joint
        ]
        step = self.ours.step(np.array(rows, np.float32))
        for index, real in enumerate(self.reals):
            observations, rewards, terminated, truncated, infos = real.step(joint[index])
            self.check_features(step.observation.features[index], observations)
            np.testing.assert_allclose(step.rewards[index], self.ordered(rewards), atol=1e-6)
            assert step.terminated[index].tolist() == self.ordered(terminated)
            assert step.truncated[index].tolist() == self.ordered(truncated)
            assert step.observation.acting[index].tolist() == [n in real.agents for n in rewards]
            metrics = pytest.approx({name: row[index] for name, row in step.metrics.items()})
            expected = {} if real.agents else {"metrics": metrics}
            assert self.ordered(infos) == [expected] * len(rewards)
        return step

    def ordered(self, by_agent):
        return [by_agent[name] for name in self.ours.agents]

    def check_features(self, row, observations):
        assert row.dtype == np.float32
        np.testing.assert_allclose(row, np.concatenate(self.ordered(observations)), atol=1e-6)


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize(("env_id", "options"), CASES)
def test_our_version_plays_the_same_episodes_as_mpe2(env_id, options, continuous):
    both = Lockstep(env_id, 3, continuous_actions=continuous, **options)
    ours, real = both.ours, both.reals[0]
    assert ours.agents == real.possible_agents
    for name in ours.agents:
        assert ours.observation_spaces[name] == real.observation_space(name)
        assert ours.action_spaces[name] == real.action_space(name)

    both.reset([0, 1, 2], [0, 1, 2**40])
    both.place(1, ours.world.positions[1] * 0.1)  # crowded: bodies overlap and fly apart
    both.place(2, ours.world.positions[2] * 2.5)  # mostly out of bounds
    for _ in range(options.get("max_cycles", 25)):
        step = both.step()
    assert step.truncated.all()


@pytest.mark.parametrize("env_id", TASKS)
def test_partial_reset_restarts_only_the_named_copies(env_id):
    both = Lockstep(env_id, 3, max_cycles=4)
    both.reset([0, 1, 2], [3, 4, 5])
    for index in range(3):  # crowded, so that there are totals to forget or keep
        both.place(index, both.ours.world.positions[index] * 0.02)
    both.step()
    both.reset([2, 0], [6, 7])
    ends = []
    for turn in range(8):
        over = np.flatnonzero(both.step().truncated[:, 0]).tolist()
        ends.append(over)
        if over:
            both.reset(over, [10 * turn + index for index in over])
    assert ends == [[], [], [1], [0, 2]] * 2


@pytest.mark.parametrize(
    ("prey", "penalty"), [(0.85, 0), (0.95j, 0.5), (-1.5, np.e), (400 - 0.92j, 10.2)]
)
def test_prey_pay_for_leaving_the_arena(prey, penalty):
    both = Lockstep("mpe/simple_tag", 1, num_adversaries=1, num_obstacles=0)
    both.reset([0], [0])
    both.place(0, [0, prey])
    with np.errstate(over="ignore"):  # in mpe2
        assert both.step().rewards[0] == pytest.approx([0, -penalty])


@pytest.mark.parametrize(
    ("env", "moved"), [("mpe/adversary", [0, 0.05]), ("deception", [0.05, 0.1375])]
)
def test_a_push_acts_a_step_late_in_mpe2_and_at_once_in_the_paper(env, moved):
    game = maddpg.envs.make(env)
    start, right = game.reset(seed=0)[0]["agent_0"][0], dict.fromkeys(game.agents, 2)
    gaps = [game.step(right)[0]["agent_0"][0] for _ in moved]  # from the agent to its goal
    assert start - np.array(gaps) == pytest.approx(moved, abs=1e-6)


def test_an_ensembles_member_gets_a_single_policys_experience_in_the_papers_benchmark():
    ours = {one.task: paper.run_of(one, 0, BenchmarkConfig()) for one in paper.matchups()}
    single, three = ours["push"], ours["push_ensembles"]
    assert 3 in (team.get("ensemble") for team in three.teams.values())
    assert three.train.steps == 3 * single.train.steps
    assert three.agent["batch_size"] == 3 * single.agent["batch_size"]
    assert three.agent["update_every"] == 3 * single.agent["update_every"]
    with pytest.raises(MaddpgError, match="needs an agent with a replay"):
        paper.run_of(next(paper.matchups()), 0, BenchmarkConfig(agent="mappo"))


def test_continuous_actions_are_clipped_and_silence_is_free_as_in_mpe2():
    both = Lockstep("mpe/simple_crypto", 1, continuous_actions=True)
    both.reset([0], [0])
    wild = np.array([3, -2, 0.5, 1], np.float32)
    step = both.step({"eve_0": np.zeros(4, np.float32), "bob_0": wild, "alice_0": wild})
    assert step.rewards[0, 0] == 0
    assert step.observation.features[0, :4].tolist() == [1, 0, 0.5, 1]


# Two steps without a push. A body first moves on the second step, and only if it was overlapping.
@pytest.mark.parametrize(
    ("env_id", "positions", "expected"),
    [
        # The first two overlap by 0.01, so each is then pushed 0.01 away and they part.
        ("spread", [0, 0.29, 2j, -0.01, 0.6, 2.6j], {"distance": 0.3, "collisions": 1}),
        ("speaker_listener", [0, 1.14, 0, 1, 2], {"target_reached": 1, "distance": 0.14}),
        ("speaker_listener", [1, 1.155, 1.15, 1, 2], {"target_reached": 0, "distance": 0.155}),
        ("adversary", [0, 3, 1.155, 0, 1], {"agent_success": 1, "adversary_success": 0}),
        ("adversary", [1.155, 0, 1.165, 0, 1], {"agent_success": 0, "adversary_success": 1}),
        # Two predators squeeze the prey, and the third touches only an obstacle.
        ("tag", [-0.12, 0.12, 2j, 0, 2.2j, 5], {"touches": 2}),
        ("push", [1.165, 0.845, 1.165, 1], {"adversary_on_goal": 0, "agent_on_goal": 2}),
        ("push", [1, 0, 0, 1], {"adversary_on_goal": 2, "agent_on_goal": 0}),
    ],
)
def test_metrics_of_hand_built_states(env_id, positions, expected):
    both = Lockstep(f"mpe/simple_{env_id}", 1, max_cycles=2)
    both.reset([0], [1 if env_id == "speaker_listener" else 0])
    assert both.ours.world.goal[0] == (env_id not in ("spread", "tag"))  # the second landmark
    both.place(0, positions)
    for _ in range(2):
        metrics = both.step(dict.fromkeys(both.ours.agents, 0)).metrics
    assert {name: row[0] for name, row in metrics.items()} == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("bob", "eve"), [(1, 0), (3, 1)])
def test_crypto_scores_only_the_last_utterance(bob, eve):
    both = Lockstep("mpe/simple_crypto", 1, max_cycles=2)
    both.reset([0], [0])
    assert both.ours.world.goal[0] == 1
    both.step({"eve_0": bob, "bob_0": eve, "alice_0": 0})
    metrics = both.step({"eve_0": eve, "bob_0": bob, "alice_0": 1}).metrics
    assert (metrics["bob_success"][0], metrics["eve_success"][0]) == (bob == 1, eve == 1)


def test_real_task_reports_metrics_when_it_terminates_early():
    env = make_real("mpe/simple_tag", terminate_on_success=True, benchmark_data=True, radius=0.5)
    env.reset(seed=0)
    agents = env.unwrapped.world.agents
    agents[0].state.p_pos = agents[-1].state.p_pos + 0.05
    _, _, terminated, _, infos = env.step(dict.fromkeys(env.agents, 0))
    assert terminated["agent_0"]
    assert infos["adversary_0"] == {"benchmark_data": 1, "metrics": {"touches": 1.0}}


def test_other_tasks_are_not_wrapped():
    env = pettingzoo.make("parallel", "mpe/simple_reference")
    assert with_metrics("mpe/simple_reference", env) is env


@pytest.mark.parametrize("env_id", TASKS)
def test_returned_arrays_are_not_reused(env_id):
    ours = TASKS[env_id](2, continuous_actions=True, max_cycles=2)
    width = sum(space.shape[0] for space in ours.action_spaces.values())
    rng = np.random.default_rng(0)
    ours.reset(np.arange(2), np.arange(2))
    ours.world.positions *= 0.02
    ours.world.measure()
    step = ours.step(rng.random((2, width), np.float32))
    arrays = [step.observation.features, step.rewards, step.truncated, *step.metrics.values()]
    copies = [array.copy() for array in arrays]
    ours.step(rng.random((2, width), np.float32))
    ours.reset(np.arange(2), np.array([8, 9]))
    np.testing.assert_equal(arrays, copies)


def test_missing_options_are_those_our_version_lacks():
    options = {"N": 4, "max_cycles": 9, "curriculum": True}
    for task, missing in (("spread", "curriculum"), ("tag", "N, curriculum")):
        config = EnvConfig(id=f"mpe/simple_{task}", kwargs=options)
        assert why_not_vectorized(config) == f"the vectorized version lacks {missing}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"N": 0}, "N=0 is not valid.* greater than or equal to 1"),
        ({"max_cycles": 2.5}, "max_cycles=2.5 is not valid.* integer"),
        ({"local_ratio": 1.5}, "local_ratio=1.5 is not valid.* less than or equal to 1"),
        ({"local_ratio": np.nan}, "local_ratio=nan is not valid"),
        ({"continuous_actions": "no"}, "continuous_actions=no is not valid.* boolean"),
        ({"max_cycle": 5}, "Did you mean 'max_cycles'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(MaddpgError, match=message):
        TASKS["mpe/simple_spread"](2, **options)
