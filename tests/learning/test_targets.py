"""What a critic is told and what it is asked to predict, against values worked out by hand."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from maddpg import MaddpgError
from maddpg.core.schedules import Progress
from maddpg.data.returns import ACTING, GONE, WAITING, Links, ReturnRule
from maddpg.networks.critics import MlpCritic
from maddpg.settings import resolve
from maddpg.settings.teams import team_settings
from tests import probes
from tests.helpers import build, first_algorithm, quick_train
from tests.learners import batch_at, figures_for, first_critic, spy_on, targets_of
from tests.learning.test_update import Crowd, a_batch, learner_on


def first_targets(env, steps, next_value, **settings):
    """Each agent's target for the first step, and the joint action that its target critic saw."""
    overrides = {f"agent.{key}": value for key, value in settings.items()}
    plain = {"env.num_envs": 1, "agent.reward_scale": 1, "agent.gamma": 0.5}
    plain |= {"agent.twin_critics": False, "agent.choice_entropy": None}
    learner = first_algorithm(build(env, plain | overrides, steps=steps))
    target = targets_of(learner)[first_critic(learner)]
    target.state()["body.layers.2.weight"].zero_()
    target.state()["body.layers.2.bias"].fill_(next_value)
    with pytest.MonkeyPatch.context() as monkeypatch:
        encoded = spy_on(monkeypatch, MlpCritic, "encode")
        figures = figures_for(learner, batch_at(learner, np.zeros(2, int)))
    return figures["targets"][:, 0].tolist(), [encoded[1][2]]


class OneLeaves(probes.Probe):
    """`a` earns 1 and leaves. `b` earns 2 at each of four steps."""

    length, done = 4, probes.UNIT

    def playing(self):
        return [agent for agent in super().playing() if agent == "b" or self.time < 1]

    def pay(self, agent, actions):
        return self.length * {"a": 1, "b": 2}[agent]


@pytest.mark.parametrize(("team_reward", "targets"), [(True, [8, 8]), (False, [1, 7])])
def test_one_who_leaves_shares_in_what_its_team_earns_later(team_reward, targets):
    assert first_targets(OneLeaves, 4, 10, team_reward=team_reward)[0] == targets


def test_one_who_is_cut_off_alone_has_no_next_action_for_its_teammates():
    class CutOff(OneLeaves):
        def step(self, actions):
            observations, rewards, left, _, infos = super().step(actions)
            return observations, rewards, dict.fromkeys(left, False), left, infos

    targets, (actions,) = first_targets(CutOff, 2, 10)
    assert targets == [6, 7]  # it keeps a value of its own
    assert not actions[:, 0].any() and actions[:, 1].all()


def test_one_who_waits_collects_its_rewards_until_it_next_acts():
    links, rng = Links(8, 2), np.random.default_rng(0)
    links.forward[:4] = 1, 2, 3, 4
    first, second = [ACTING, WAITING], [WAITING, ACTING]
    links.status[:5] = first, second, second, first, [GONE, GONE]
    links.rewards[:4] = [1, 10], [2, 20], [4, 40], [8, 80]
    outcomes = links.look_ahead(np.arange(4), ReturnRule(1, 0.5, np.arange(2)), rng)
    actor = np.arange(4), [0, 1, 1, 0]
    assert outcomes.weights.tolist() == [[1, 0], [0, 1], [0, 1], [1, 0]]
    assert outcomes.returns[actor].tolist() == [1 + 1 + 1, 20, 40 + 40, 8]
    assert outcomes.discounts[actor].tolist() == [0.125, 0.5, 0, 0]
    assert outcomes.ends.tolist() == [3, 2, 4, 4]


@pytest.mark.slow
def test_a_shared_critic_can_tell_agents_apart_by_a_constant_feature():
    class Roles(probes.Probe):
        seen = spaces.Box(0, 1, (2,))

        def observe(self, agent):
            return np.float32([agent == "a", agent == "b"])

        def pay(self, agent, actions):
            return float(actions[agent] == 2 * (agent == "a"))

    shared = {"agent.share_parameters": True, "agent.agent_id": False, "agent.update_every": 4}
    for seed in range(3):
        assert quick_train(Roles, 800, shared, seed=seed).eval_score == 1


def test_batch_norm_in_a_critic_leaves_a_gradient_for_the_mean_action():
    parts, learner = learner_on(Crowd, critic_norm="batch")
    batch, shift = a_batch(parts), torch.zeros((), requires_grad=True)
    critic = first_critic(learner).train()
    encoded = critic.encode(batch.observations.features, batch.actions)
    played, own = critic.finish(encoded), learner.agent_groups.groups[0].actions.take(batch.actions)
    shifted = critic.eval().with_own(encoded, batch.actions, own + shift)
    torch.testing.assert_close(shifted, played)
    assert torch.autograd.grad(shifted.mean(), shift)[0].abs() > 1e-3


def test_a_duration_wins_over_an_inherited_decay_and_is_refused_beside_a_given_one():
    given = {"agent.lr_scale.duration": 1_000_000, "agent.lr_scale.end": 0.1}
    schedule = team_settings(resolve.compose("mpe/spread", overrides=given), None)
    assert schedule.settings.lr_scale.value(Progress(1_000_000)) == pytest.approx(0.1)
    with pytest.raises(MaddpgError, match=r"lr_scale.decay or agent.lr_scale.duration, not both"):
        resolve.compose("mpe/spread", overrides=given | {"agent.lr_scale.decay": 0.5})
