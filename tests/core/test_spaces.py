"""Properties of the codecs, over random nested spaces."""

import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

from maddpg.core.spaces import serialise
from maddpg.core.spaces.actions import ActionCodec
from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.observations import ImageFormat, ObservationCodec
from maddpg.networks.head import ActionHead

quick = settings(max_examples=80, deadline=None, derandomize=True, database=None)
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
small = st.integers(-3, 3)
boxes = st.builds(
    lambda shape, low, span, dtype: spaces.Box(low, low + span, shape, dtype),
    shapes,
    small,
    st.integers(0, 9),
    st.sampled_from([np.float32, np.float64, np.int32]),
)
discretes = st.one_of(
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), small),
    st.builds(
        lambda nvec, start: spaces.MultiDiscrete(nvec, start=np.full(np.shape(nvec), start)),
        st.sampled_from([[2], [3, 1, 4], [[2, 3], [4, 2]]]),
        small,
    ),
    st.sampled_from([1, 3, (2, 2)]).map(spaces.MultiBinary),
)
images = st.sampled_from([(9, 10), (9, 10, 3), (2, 9, 10)]).map(
    lambda s: spaces.Box(0, 255, s, np.uint8)
)


def nested(leaves):
    def branch(children):
        several = st.lists(children, min_size=1, max_size=3)
        return several.map(spaces.Tuple) | several.map(
            lambda s: spaces.Dict(list(zip("zax", s, strict=False)))
        )

    return st.recursive(leaves, branch, max_leaves=5)


@quick
@given(nested(boxes | discretes | images), st.integers(0, 99))
def test_an_observation_survives_encoding(space, seed):
    space.seed(seed)
    codec, value = ObservationCodec(space, "a"), space.sample()
    features, pixels = np.zeros(codec.features, np.float32), np.zeros(codec.pixels, np.uint8)
    codec.encode(value, features, pixels)
    decoded = codec.decode(features, pixels)
    np.testing.assert_allclose(
        spaces.flatten(space, decoded), spaces.flatten(space, value), atol=1e-5
    )
    if not codec.pixels:
        np.testing.assert_allclose(features, spaces.flatten(space, value), atol=1e-5)


@quick
@given(nested(boxes | discretes), st.integers(0, 99))
def test_an_action_survives_flattening_and_every_output_is_an_action(space, seed):
    space.seed(seed)
    codec, value = ActionCodec(space, "a"), space.sample()
    flat = spaces.flatten(space, value)
    np.testing.assert_allclose(
        spaces.flatten(space, codec.decode(flat.astype(np.float32))), flat, atol=1e-5
    )
    head, generator = ActionHead(codec, torch.device("cpu")), torch.Generator().manual_seed(seed)
    logits = 30 * torch.randn(codec.width, generator=generator)
    drawn = head.sample(logits, None, generator)
    for unit in (
        head.greedy(logits, None),
        head.perturb(drawn, logits),
        head.random(logits, None, generator),
    ):
        assert space.contains(codec.decode(unit.numpy() * codec.scale + codec.offset))


@quick
@given(
    nested(
        boxes | discretes | images | st.builds(lambda: spaces.Box(np.float32([-np.inf, 0]), np.inf))
    )
)
def test_a_space_survives_json(space):
    copy = serialise.from_json(json.loads(json.dumps(serialise.to_json(space), allow_nan=False)))
    assert Agent("a", copy, spaces.Discrete(2)).same_spaces(Agent("a", space, spaces.Discrete(2)))
    space.seed(0), copy.seed(0)
    assert data_equivalence(space.sample(), copy.sample())


def test_samples_follow_the_softmax_of_the_allowed_logits():
    head = ActionHead(
        ActionCodec(spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(1)]), "a"),
        torch.device("cpu"),
    )
    logits = torch.tensor([1.0, 9.0, 3.0, 4.0]).log().expand(40_000, 4)
    drawn = head.sample(
        logits, torch.tensor([True, False, True, True]), torch.Generator().manual_seed(0)
    )
    np.testing.assert_allclose(drawn.mean(0), [0.25, 0, 0.75, 0.8], atol=0.01)


@pytest.mark.parametrize(
    ("space", "shape"),
    [
        (spaces.Box(0, 255, (84, 80, 3), np.uint8), (3, 84, 80)),
        (spaces.Box(0, 255, (4, 84, 80), np.uint8), (4, 84, 80)),
        (spaces.Box(0, 1, (32, 20)), (1, 32, 20)),
        (spaces.Box(0, 30, (7, 7, 3)), None),
        (spaces.Box(-1, 1, (32, 32)), None),
        (spaces.Box(0, 255, (128,), np.uint8), None),
    ],
)
def test_what_counts_as_an_image(space, shape):
    image = ImageFormat.of(space)
    assert (image and image.shape) == shape
    if image:
        assert (image.to_pixels(space.high, "a") == 255).all()
