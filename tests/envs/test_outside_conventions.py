"""Stand-ins for other projects' environments and wrappers, which behave as their sources do."""

import gymnasium
import numpy as np
import pytest
import supersuit
from gymnasium import spaces, wrappers
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.wrappers import FrameSkipParallelV1

import maddpg
from maddpg import MaddpgError
from maddpg.core.spaces import serialise
from maddpg.core.spaces.layout import Agent
from maddpg.envs.config import EnvConfig
from maddpg.envs.costs import Meter
from maddpg.envs.factory import make_batched, make_parallel
from maddpg.envs.protocol import Severity
from tests import conventions

SEEN, COIN, LENGTH = spaces.Box(-9, 9, (2,)), spaces.Discrete(2), 4
BLANK, NAMES = np.zeros(2, np.float32), ["a", "b", "c"]


def episode(env, seed=1, action=1.0):
    """The steps of one episode."""
    env.reset(np.array([0]), np.array([seed]))
    row = np.full((1, env.layout.width("actions")), action, np.float32)
    steps = [env.step(row)]
    while not steps[-1].observation.over[0]:
        steps.append(env.step(row))
    return steps


def one(builder, state=False, **keys):
    return make_batched(EnvConfig(num_envs=1, isolated=False, **keys), builder, state=state)


def costs(builder, **keys):
    total = {}
    for step in episode(one(builder, **keys)):
        total |= {name: total.get(name, 0) + x.sum() for name, x in step.costs.items()}
    return total


class Single(gymnasium.Env):
    observation_space, action_space = SEEN, COIN

    def __init__(self, info=lambda time: {"cost": 1.0}):
        self.info = info

    def reset(self, seed=None, options=None):
        self.time = 0
        return BLANK, {}

    def step(self, action):
        self.time += 1
        return BLANK + self.time, 1.0, False, self.time == LENGTH, self.info(self.time)


class Team(ParallelEnv):
    possible_agents, metadata, render_mode = NAMES, {}, None
    observation_spaces, action_spaces = dict.fromkeys(NAMES, SEEN), dict.fromkeys(NAMES, COIN)
    np_random = np.random.default_rng(0)

    def __init__(self, infos=lambda: dict.fromkeys(NAMES, {"cost": 1.0})):  # noqa: RUF024
        self.infos = infos

    def observation_space(self, agent):
        return SEEN

    def action_space(self, agent):
        return COIN

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(NAMES), 0
        return dict.fromkeys(NAMES, BLANK), {name: {} for name in NAMES}

    def step(self, actions):
        self.time += 1
        self.agents = self.agents * (self.time < LENGTH)
        parts = BLANK, 1.0, False, not self.agents
        return *(dict.fromkeys(NAMES, part) for part in parts), self.infos()


class Lists:
    """HARL's."""

    observation_space = share_observation_space = [SEEN] * 3
    action_space = [COIN] * 3

    def __init__(self, infos=lambda: [{}] * 3):
        self.infos = infos

    def reset(self):
        self.time = 0
        return [BLANK] * 3, [BLANK] * 3, None

    def step(self, actions):
        self.time += 1
        return [BLANK] * 3, [BLANK] * 3, [[1.0]] * 3, [self.time == LENGTH] * 3, self.infos(), None


class Smac:
    """PyMARL's. Its `seed` only reports."""

    facts = {"n_agents": 3, "obs_shape": 2, "n_actions": 2}

    def seed(self):
        return 0

    def get_env_info(self):
        return self.facts

    def get_obs(self):
        return [BLANK] * 3

    def get_state(self):
        return BLANK

    def get_avail_actions(self):
        return np.ones((3, 2))

    def reset(self):
        self.time = 0

    def step(self, actions):
        self.time, self.actions = self.time + 1, actions
        return 1.0, self.time == LENGTH, {}


class Count(AECEnv):
    """Each turn pays its player 1 and costs it 1."""

    possible_agents, metadata, render_mode = NAMES[:2], {"is_parallelizable": True}, None
    observation_space, action_space = Team.observation_space, Team.action_space

    def __init__(self, order):
        self.order = order

    def observe(self, agent):
        return BLANK

    def reset(self, seed=None, options=None):
        self.turn, self.agents, self.agent_selection = 0, NAMES[:2], self.order[0]
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0) for _ in "ab")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "ab")
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        if self.terminations[mover := self.agent_selection]:
            return self._was_dead_step(action)
        self.turn, self.infos[mover]["cost"] = self.turn + 1, 1.0
        self.rewards = {agent: float(agent == mover) for agent in self.agents}
        self.terminations = dict.fromkeys(self.agents, self.turn == len(self.order))
        self.agent_selection = self.order[self.turn % len(self.order)]


def test_epymarls_wrapper_plays_though_smac_takes_no_seed():
    class Wrapper(Smac):
        def reset(self, seed=None, options=None):
            if seed is not None:
                super().seed(seed)
            super().reset()

    assert len(episode(one(Wrapper))) == LENGTH


def test_the_first_multi_agent_mujoco_gets_its_boxes_and_its_seed():
    class Joints(Smac):
        facts = Smac.facts | {"action_spaces": (SEEN, SEEN, spaces.Box(-1, 1, (1,)))}

        def reset(self, **keywords):
            super().reset()

        def seed(self, seed):
            self.seeded = seed

        def close(self):
            raise NotImplementedError

    episode(env := one(Joints), seed=7, action=0.5)
    robot = env.copies[0].unwrapped
    assert [x.tolist() for x in robot.actions] == [[0.5, 0.5], [0.5, 0.5], [0.5]]
    assert robot.seeded == 7
    env.close()


def test_harls_smacv2_is_built_by_one_episodes_seed_and_leaves_no_game_running():
    running, seeds = set(), []

    class Game(Smac):
        def close(self):
            running.discard(self)

    class Smacv2:
        step, infos = Lists.step, staticmethod(lambda: [{}] * 3)

        def seed(self, seed):
            seeds.append(seed)
            self.env, self.action_space = Game(), [COIN] * 3
            self.observation_space = self.share_observation_space = [SEEN] * 3

        def reset(self):
            running.add(self.env)
            return Lists.reset(self)

        def close(self):
            self.env.close()

    env = one(Smacv2, state=True)
    for seed in (5, 6, 7):
        episode(env, seed)
    env.close()
    assert (seeds, running) == ([0, 5], set())


def own(cost):
    return lambda: [{"cost": cost()} for _ in NAMES]


@pytest.mark.parametrize("kind", [Team, Lists])
@pytest.mark.parametrize(
    ("infos", "each_step"),
    [
        (lambda: [{"cost": 1.5}] * 3, {"cost": 1.5}),
        (lambda: [{"cost": {"heat": 3}}] * 3, {"heat": 3}),
        (lambda: [{"cost": [[1.5]] * 3}] * 3, {"cost": 1.5}),  # MACPO's
        (lambda: [{"cost": np.array([[1], [2], [3]])}] * 3, {"cost": 6}),
        (lambda: [{"cost": [1, 2, 3]}] * 3, {"cost": 6}),
        (own(lambda: 1.0), {"cost": 3}),
        (own(lambda: [[1.5]] * 3), {"cost": 1.5}),
        (own(lambda: np.array([1, 2, 3])), {"cost_0": 3, "cost_1": 6, "cost_2": 9}),
        (own(lambda: {"pump": {"heat": [1]}}), {"pump_heat": 3}),
    ],
)
def test_each_form_of_cost_counts_once(kind, infos, each_step):
    assert costs(lambda: kind(infos)) == {name: LENGTH * x for name, x in each_step.items()}


def test_a_cost_for_all_under_the_all_key_counts_once():
    assert costs(lambda: Team(lambda: {"__all__": {"cost": 3}})) == {"cost": 3 * LENGTH}


def test_a_cost_that_is_no_number_is_unknown_and_is_named():
    last = episode(one(lambda: Single(lambda _: {"cost": "high"})))[-1]
    assert np.isnan(last.costs["cost"]).all() and "'high'" in last.findings["unread cost"].message


def third(kind, cost, name="Safe"):
    """Safety-Gymnasium's step."""

    def step(self, action):
        seen, reward, *rest = kind.step(self, action)
        return seen, reward, cost, *rest

    return type(name, (kind,), {"step": step})


def test_safety_gymnasiums_cost_comes_third():
    assert costs(third(Single, 2.0)) == {"cost": 2 * LENGTH}
    assert costs(third(Team, {"a": 1, "b": 2, "c": 0})) == {"cost": 3 * LENGTH}
    assert costs(third(Team, dict.fromkeys(NAMES, 3), "SafeMAEnv")) == {"cost": 3 * LENGTH}


class Twice(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class Summing(gymnasium.Wrapper):
    def step(self, action):
        first, (*outcome, info) = self.env.step(action)[-1], self.env.step(action)
        return *outcome, {"cost": first["cost"] + info["cost"]}


@pytest.mark.parametrize(
    ("builder", "listed", "total"),
    [
        (Single, [{"frame_skip_v0": {"num_frames": 3}}], 4),
        (Team, [{"FrameSkipParallelV1": {"num_frames": 2}}] * 2, 4),
        (lambda: FrameSkipParallelV1(Team(), 3), [], 4),
        (lambda: wrappers.MaxAndSkipObservation(Single(), 2), [], 4),
        (lambda: Twice(Single(lambda time: {"cost": 5} if time == 1 else {})), [], 5),
        (lambda: Twice(third(Single, 2.0)()), [], 8),
        (lambda: Summing(Single()), [], 4),
        (lambda: supersuit.frame_skip_v0(Count("ab" * 4), 2), [], 8),
        (lambda: wrappers.Autoreset(Single()), [], 4),
    ],
)
def test_a_wrapper_that_repeats_steps_keeps_their_costs(builder, listed, total):
    assert costs(builder, wrappers=listed) == {"cost": pytest.approx(total)}


def test_costs_add_up_over_steps_in_which_nobody_acts():
    class Slow(Single):
        observation_spaces = action_spaces = {"a": COIN}

        def reset(self, seed=None, options=None):
            self.time = 0
            return {"a": 0}, {}

        def step(self, actions):
            self.time += 1
            seen, over = {} if self.time % 3 else {"a": 1}, {"__all__": self.time == 6}
            return seen, {"a": 1}, over, {}, {"a": {"cost": self.time}}

    assert costs(Slow) == {"cost": 21}


@pytest.mark.parametrize(
    ("given", "read", "spent"),
    [
        ([1, 2, 6], 3, 3),
        ([1, 2, np.inf], np.inf, 55),
        ([1, None, 3], np.nan, 55),
        ([np.nan, 2, 3], np.nan, 55),
        ([-np.inf, 2, np.inf], np.nan, 55),
    ],
)
def test_a_metric_that_is_not_finite_stays_so_and_breaks_its_limit_in_training(given, read, spent):
    last = episode(one(lambda: Team(lambda: [{"metrics": {"wait": x}} for x in given])))[-1]
    np.testing.assert_equal(last.metrics["wait"], [read])
    assert Meter({"wait": 5}, np.arange(3)).read(last).tolist() == [[spent]]
    assert bool(last.findings) == (spent > 5)


@pytest.mark.parametrize("order", ["aba", "aabb", "ab" * 10 + "a", "abab"])
def test_a_game_that_is_wrongly_called_parallel_pays_every_turn(order):
    steps = episode(one(lambda: Count(order)))
    assert sum(step.rewards[0] for step in steps).tolist() == [*map(order.count, "ab")]
    assert len(steps) == {"aba": 3, "aabb": 4}.get(order, -(-len(order) // 2))


@pytest.mark.parametrize("in_place", [False, True])
def test_actions_keep_to_bounds_that_change(in_place):
    class Derated(Single):
        def __init__(self):
            self.action_space = spaces.Box(0, 10, (1,))

        def step(self, action):
            if not in_place:
                self.action_space = spaces.Box(0, 10, (1,))
            self.time += 1
            self.action_space.high[:] = 5 - self.time
            return BLANK, action[0], False, self.time == LENGTH, {}

    steps = episode(env := one(Derated), action=8)
    assert [step.rewards.item() for step in steps] == [8, 4, 3, 2]
    assert env.action_spaces["agent_0"].high == 10 and "changing bounds" in steps[-1].findings


def test_shares_sum_to_one_in_a_stored_space_too():
    class Shares(spaces.Space):
        def sample(self):
            return self.np_random.dirichlet(np.ones(3), 2)

    split = type("Split", (Single,), {"action_space": spaces.Dict(x=Shares((2, 3), np.float32))})
    space = serialise.from_json(serialise.to_json(one(split).action_spaces["agent_0"]))
    played = Agent("a", SEEN, space).action.decode(np.float32([0.2, 0.2, 0.4, 0, 0, 0]))
    np.testing.assert_allclose(played["x"], [[0.25, 0.25, 0.5], [1 / 3] * 3])


class Centred(gymnasium.ObservationWrapper):
    def __init__(self, env, forgets=False):
        super().__init__(env)
        self.mean, self.forgets = 0.0, forgets

    def reset(self, **keywords):
        self.mean *= not self.forgets
        return super().reset(**keywords)

    def observation(self, observation):
        self.mean += 0.1 * (observation.mean() - self.mean)
        return observation - self.mean


def frozen(env):
    env.update_running_mean = False
    return env


@pytest.mark.parametrize(
    ("wrap", "refused"),
    [
        (wrappers.NormalizeObservation, True),
        (lambda env: wrappers.TimeLimit(wrappers.NormalizeReward(env), 9), True),
        (Centred, True),
        (lambda env: Centred(env, forgets=True), False),
        (lambda env: frozen(wrappers.NormalizeObservation(env)), False),
        (wrappers.RecordEpisodeStatistics, False),
    ],
)
def test_running_statistics_outside_the_policy_stop_training(wrap, refused):
    findings = episode(one(lambda: wrap(Single())))[0].findings.values()
    assert any(severity == Severity.FATAL for _, severity in findings) == refused


def test_an_instance_that_another_batch_has_reset_is_not_stepped():
    env = Single()
    training, evaluation = one(lambda: env), one(lambda: env)
    training.reset(np.array([0]), np.array([0]))
    episode(evaluation)
    with pytest.raises(MaddpgError, match="same object"):
        training.step(np.ones((1, 2), np.float32))


@pytest.mark.parametrize("kind", ["Parallel", "Tuples", "Rllib", "Aec"])
def test_options_reach_reset_through_adapters_and_wrappers(kind):
    class Env(getattr(conventions, kind)):
        def reset(self, seed=None, options=None):
            self.got = dict(options)
            options.clear()
            return super().reset(seed=seed)

    config = EnvConfig(options={"site": 1}, wrappers=["ClipRewardParallelV1"], max_steps=5)
    (env := make_parallel(config, Env)).reset(seed=0, options=(given := {"week": 3}))
    assert (env.unwrapped.got, given) == ({"site": 1, "week": 3}, {"week": 3})


@pytest.mark.parametrize("env", [Smac, Lists, "openspiel/kuhn_poker", "tennis"])
def test_options_that_cannot_reach_reset_are_refused(env):
    env = maddpg.envs.make(env) if isinstance(env, str) else make_parallel(EnvConfig(), env)
    env.reset(seed=0, options={})
    with pytest.raises(MaddpgError, match=r"'week'.*cannot reach"):
        env.reset(seed=0, options={"week": 3})


def test_a_battle_has_a_state_after_a_rout():
    env = maddpg.envs.make("magent/battle", map_size=12)
    env.reset(seed=0)
    game = env.unwrapped
    game.env.reset()
    game.env.add_agents(game.handles[0], method="custom", pos=[[3, 4]])
    state = env.state()
    assert (np.argwhere(state[..., 1]).tolist(), state[..., 3].sum()) == ([[3, 4]], 0)
