"""The options that make a task the one that others have published results on."""

import numpy as np
import pytest

from maddpg import MaddpgError
from maddpg.envs.registry import find


def test_with_the_full_state_a_robot_stays_split_and_each_part_sees_all_of_it():
    split, whole = find("mamujoco/Hopper")(agent_conf="3x1", full_state=True), find("Hopper-v5")()
    split.reset(seed=3)
    whole.reset(seed=3)
    pushes = np.array([[0.5], [-1], [0.25]], np.float32)
    seen, *_ = split.step(dict(zip(split.agents, pushes, strict=True)))
    state, *_ = whole.step(pushes[:, 0])
    assert len(seen) == 3
    for name, own in seen.items():
        assert own == pytest.approx(state) and own in split.observation_space(name)


def test_a_robot_splits_joint_by_joint_in_the_order_of_its_motors():
    make = find("mamujoco/Walker2d")
    split, whole = make(agent_conf="6x1", full_state=True), find("Walker2d-v5")()
    split.reset(seed=3)
    whole.reset(seed=3)
    pushes = np.linspace(-1, 1, 6, dtype=np.float32)
    seen, *_ = split.step(dict(zip(split.agents, pushes[:, None], strict=True)))
    assert seen["agent_5"] == pytest.approx(whole.step(pushes)[0])
    with pytest.raises(Exception, match="5x1"):
        make(agent_conf="5x1")
    with pytest.raises(MaddpgError, match=r"env\.kwargs\.agent_conf"):
        make()


@pytest.mark.slow
def test_an_hour_in_cologne_has_360_steps_of_ten_seconds():
    pytest.importorskip("sumo")
    env, steps = find("sumo/cologne8")(step_seconds=10, yellow_seconds=3, jitter=0), 0
    env.reset(seed=0)
    while env.agents:
        env.step(dict.fromkeys(env.agents, steps % 2))
        steps += 1
    env.close()
    assert steps == 360
