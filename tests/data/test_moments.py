"""The scales by which networks read their inputs."""

import numpy as np
import pytest
import torch

from maddpg.data.moments import Moments
from maddpg.envs import Observation
from tests.helpers import build
from tests.simulators import Spikes


@pytest.fixture(scope="module")
def layout():
    return build(Spikes).context.layout


def scale_of(layout, readings, acting=None):
    """The first agent's second feature, and the state, both of which hold `readings`."""
    moments, features = Moments(layout, 1), np.ones((len(readings), 4), np.float32)
    features[:, 1] = readings
    acts = np.ones((len(readings), 2), bool)
    acts[:, 0] = True if acting is None else acting
    moments.observe(Observation(features, acts, state=features[:, 1:2]))
    return moments.mean_and_scale(np.array([[1, 4]]))[1].tolist()


@pytest.mark.parametrize(
    ("readings", "size"),
    [
        ([3, -3] + [0] * 18, 4.5**0.5),  # a variance of 0.9, over twice a share of 0.1
        ([3, -3] + [0] * 198, 4.5**0.5),  # however rare they are
        ([3, -3, 0, 0], 4.5**0.5),  # from a half on, it is the standard deviation
        ([3, -3, 3, -3], 3),
        ([1] + [0] * 9, 0.3),  # as it is for a flag
        ([1.25] + [0] * 9, 0.375 / 0.2**0.125),  # a quarter of the way from a flag
        ([1.5, 0.5, 0.5, 0.5] + [0] * 36, (0.069375 / 0.2) ** 0.5),  # x^2 sums as a flag's would
        ([0] * 10, 1),
    ],
)
def test_spikes_are_scaled_by_their_size(layout, readings, size):
    assert scale_of(layout, readings) == pytest.approx([1 / size] * 2)


def test_steps_on_which_an_agent_does_not_act_are_no_zeros(layout):
    own, state = scale_of(layout, [3, -3] + [0] * 18, [True] * 2 + [False] * 18)
    assert (own, state) == pytest.approx((1 / 3, 4.5**-0.5))


def test_an_inherited_flag_stays_one(layout):
    moments, columns = Moments(layout, 0), np.array([[1]])
    moments.assume(columns[0], torch.tensor([0.1]), torch.tensor([1 / 0.3]), 10)
    features = np.float32([[1] * 4] + [[0] * 4] * 9)
    moments.observe(Observation(features, np.ones((10, 2), bool)))
    assert moments.mean_and_scale(columns)[1].item() == pytest.approx(1 / 0.3, rel=1e-4)
