"""agent.encoder=entities: what it computes, and teams and scenes of other sizes."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

import maddpg
from maddpg import MaddpgError
from maddpg.benchmark.auction import Auction
from maddpg.core.schedules import Progress, Schedule
from maddpg.core.spaces.entities import Block
from maddpg.core.spaces.observations import ObservationCodec
from maddpg.networks.entities import Entities
from maddpg.settings import resolve
from tests import probes
from tests.algorithms.test_algorithms import OWN, train
from tests.helpers import (
    build,
    command,
    first_algorithm,
    quick_train,
    slow,
    weights,
    whole_and_part,
)
from tests.learners import batch_at, targets_of

ENTITIES = {"agent.encoder": "entities"}
PLACED = {"posts": Block(position=[0, 1]), "walkers": Block(position=[1, 2], hears=[])}


def encoder(posts=3, walkers=4, nearest=None, blocks=PLACED, **more):
    def rows(*shape):
        return spaces.Box(-np.inf, np.inf, shape)

    space = spaces.Dict(own=rows(2), posts=rows(posts, 2), walkers=rows(walkers, 3), **more)
    generator = torch.Generator().manual_seed(0)
    return Entities(ObservationCodec(space, "a"), blocks, 1, 6, nearest, generator)


def scene(seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(np.float32) for shape in (2, (3, 2), (4, 3))]


def encode(network, *parts):
    features = np.concatenate([np.ravel(part) for part in parts], dtype=np.float32)
    return network(torch.from_numpy(features)[None, None])[0, 0]


def test_it_agrees_with_a_loop_over_rows_in_values_and_gradients():
    network, (own, posts, walkers) = encoder(), map(torch.from_numpy, scene())

    def linear(layer, x):
        return x @ layer.weight[0] + layer.bias[0, 0]

    def code(kind, rows):
        outputs = [linear(kind.second, linear(kind.first, row).relu()).relu() for row in rows]
        return torch.stack(outputs).max(0).values

    walkers = [torch.cat([row, row[1:].norm()[None]]) for row in walkers]
    (messages,), heard = network.kinds[0].messages, []
    for post in posts:
        sent = [
            linear(messages.content, w) + messages.distance.flatten() * (w[1:3] - post).norm()
            for w in walkers
        ]
        heard.append(torch.cat([post, post.norm()[None], torch.stack(sent).max(0).values]))
    expected = torch.cat([own, code(network.kinds[0], heard), code(network.kinds[1], walkers)])
    found = encode(network, *scene())
    torch.testing.assert_close(found, expected)
    gradients = (
        torch.autograd.grad(x.square().sum(), network.parameters()) for x in (found, expected)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("blocks", [PLACED, {}, {"posts": Block(position=[0], hears=["posts"])}])
@pytest.mark.parametrize("seed", range(3))
def test_order_and_padding_change_nothing(blocks, seed):
    own, posts, walkers = scene(seed)
    usual = encode(encoder(blocks=blocks), own, posts, walkers)
    padded = np.insert(posts[::-1], [0, 2], 0, 0), np.insert(walkers[[2, 0, 3, 1]], 1, 0, 0)
    torch.testing.assert_close(encode(encoder(5, 5, blocks=blocks), own, *padded), usual)
    masked = encoder(3, 5, blocks=blocks, walkers_mask=spaces.MultiBinary(5))
    junk = np.insert(walkers, 1, 7, 0)
    torch.testing.assert_close(encode(masked, own, posts, junk, [1, 0, 1, 1, 1]), usual)
    nobody = encode(encoder(blocks=blocks), own, posts, 0 * walkers)
    torch.testing.assert_close(encode(encoder(3, 0, blocks=blocks), own, posts), nobody)
    assert nobody.abs().max() < 20 and not nobody[-6:].any()


def test_nearest_keeps_the_nearest_rows_that_are_there():
    own, posts, walkers = scene()
    walkers[0] = 0
    near_posts = posts[np.linalg.norm(posts, axis=1).argsort()[:2]]
    near_walkers = walkers[np.linalg.norm(walkers[:, 1:], axis=1).argsort()[1:3]]
    expected = encode(encoder(2, 2), own, near_posts, near_walkers)
    torch.testing.assert_close(encode(encoder(nearest=2), own, posts, walkers), expected)


def test_positions_keep_their_origin_and_share_one_scale():
    parts = build("mpe/spread", {"env.num_envs": 64}, steps=5)
    learner = first_algorithm(parts)
    learner.measure()
    mean, scale = learner.actors[0].statistics()
    assert mean[:4].all() and not mean[4:].any()
    assert scale[4:14].tolist() == pytest.approx([(2 / 3) ** -0.5] * 10, rel=0.1)  # of U(-1, 1)s
    assert len(set(scale[4:14].tolist())) == 1
    assert torch.equal(targets_of(learner)[learner.actors[0]].statistics()[1], scale)


@pytest.mark.parametrize("agent", ["maddpg", "masac"])
def test_an_actor_that_borrows_its_encoder_plays_as_it_was_trained(agent):
    learner = first_algorithm(build("mpe/spread", {"env.num_envs": 8}, agent, steps=9))
    actors, layer = learner.nets.actor, learner.actors[0].entities.kinds[0].first
    before = layer.weight.clone()
    learner.step()
    joint = batch_at(learner, np.arange(16)).observations
    assert actors.borrowed and not before.equal(layer.weight)
    torch.testing.assert_close(
        actors(joint, learner.nets.critic.view(joint)).logits, actors(joint).logits
    )


SMALL = {"env.num_envs": 8, "agent.nearest": 3}


@pytest.mark.parametrize(
    ("env", "settings", "key", "sizes"),
    [
        slow("mpe/spread", SMALL, "N", (1, 2, 7)),
        slow(
            Auction,
            ENTITIES | {"agent.share_parameters": True, "agent.agent_id": False},
            "lots",
            (1, 9),
        ),
    ],
)
def test_it_plays_and_exports_for_any_number_of_entities(env, settings, key, sizes):
    run = quick_train(env, overrides=settings | {"agent.actor_lr": 0.01})
    command("export", f"run={run.run_dir}", "out=out")
    session = onnxruntime.InferenceSession("out/agent_0.onnx")
    for size in sizes:
        world = Auction(size) if env is Auction else maddpg.envs.make(env, N=size)
        observations, _ = world.reset(seed=0)
        actions = run.policy.act(observations)
        own = observations["agent_0"]
        feed = (
            {f"observation.{k}": v for k, v in own.items()}
            if env is Auction
            else {"observation": own}
        )
        exported, _ = session.run(None, {name: value[None] for name, value in feed.items()})
        np.testing.assert_allclose(exported[0], actions["agent_0"], atol=1e-4)
        report = maddpg.evaluate(run.policy, env, episodes=2, overrides={f"env.kwargs.{key}": size})
        assert report.returns.keys() == actions.keys()


def test_entities_are_declared_on_the_command_line():
    task = "env.id=maddpg.benchmark.auction:Auction", "agent.encoder=entities", "train.steps=8"
    command("train", *task, "env.entities.lots.position=[0,1]", "run_dir=run")
    assert maddpg.Policy.load("run")._actors[0].entities.positions == {"lots": [0, 1]}


def test_one_call_may_hold_scenes_of_several_sizes():
    policy = quick_train(Auction, overrides=ENTITIES).policy
    scenes = [Auction(lots).reset(seed=lots)[0] for lots in (2, 8, 5)]
    for together, alone in zip(policy.act(scenes), map(policy.act, scenes), strict=True):
        np.testing.assert_allclose([*together.values()], [*alone.values()], atol=1e-6)
    scenes[0]["agent_0"]["lots"] = np.ones((2, 9))
    with pytest.raises(MaddpgError, match="lots"):
        policy.act(scenes)


def test_a_larger_team_starts_from_a_smaller_ones_weights():
    small = quick_train("mpe/spread", overrides=SMALL)
    large = quick_train("mpe/spread", 8, {"env.kwargs.N": 5, "env.num_envs": 8}, init=small.run_dir)
    # The range of its inputs is no weight, and grows with what the larger team sees.
    unranged = {"0/range.values": None}
    assert weights(large.run_dir) | unranged == weights(small.run_dir) | unranged


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        ("mappo", Auction, {"agent.memory": "gru"}),
        slow("masac", Auction, OWN | {"agent.ensemble": 2, "agent.curiosity": 1}),
        ("qmix", "mpe/spread", {"env.kwargs.continuous_actions": False, "env.num_envs": 8}),
        slow("maddpg", "mpe/tag", {"env.num_envs": 8}),
    ],
)
def test_it_trains_and_resumes_under_any_algorithm(agent, env, settings):
    settings = settings | ENTITIES
    whole, part = whole_and_part(lambda: train(env, agent, 200, settings), 120)
    before, code = weights(part), {key: value for key, value in settings.items() if key in OWN}
    maddpg.train(env if callable(env) else None, 200, resume=part, overrides=code, quiet=True)
    assert weights(part) == weights(whole) != before


@pytest.mark.parametrize("name", ["adversary", "push", "spread", "tag"])
def test_the_presets_positions_are_offsets_to_other_bodies(name):
    parts = build(f"mpe/{name}", ENTITIES | {"env.num_envs": 1})
    features = parts.collector.env.reset(np.arange(1), np.arange(1)).features[0]
    layout, checked = parts.context.layout, 0
    for actor in (actor for each in parts.algorithms.values() for actor in each.actors):
        own = features[layout.span("features", actor.names[0])]
        offsets = parts.collector.env.world.offsets[0, layout.index[actor.names[0]]]
        for part, span, _ in actor.entities._read(actor.entities.parts):
            for row in own[span].reshape(-1, part.width) if part.role == "rows" else ():
                assert np.abs(offsets - complex(*row)).min() < 1e-6
                checked += 1
    assert checked >= 3


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (probes.Probe, {}, "found no rows"),
        (Auction, {"agent.nearest": 2}, r"set env\.entities\.NAME\.position"),
        (Auction, {"env.entities.lot.position": [0]}, "Did you mean 'lots'"),
        (Auction, {"env.entities.lots.position": [7]}, "past the end"),
        (Auction, {"env.entities.lots.hears": ["bids"]}, "hears has 'bids'"),
        (probes.Probe, {"env.entities.x": {"rows": "n", "width": 2}}, "add up to the 3 numbers"),
        (probes.Probe, {"env.entities.x": {"rows": "2n", "width": 1}}, r"env\.entities\.x\.rows"),
    ],
)
def test_a_wrong_declaration_is_refused(env, settings, message):
    with pytest.raises(MaddpgError, match=message):
        build(env, ENTITIES | settings)


@pytest.mark.parametrize(
    ("agent", "settings", "expected"),
    [
        (None, {}, ("sum", "entities")),
        ("facmac", {}, ("monotonic", "entities")),
        ("mappo", {}, ("none", "entities")),
        ("ddpg", {}, ("none", "entities")),
        (None, {"agent.critic": "invariant"}, ("none", "entities")),
        (None, {"agent.critic": "mlp", "env.id": "mpe/simple_spread"}, ("sum", "entities")),
        (None, OWN, ("none", "auto")),
        (None, {"env.kwargs.num_agent_neighbors": 1}, ("sum", "auto")),
    ],
)
def test_spreads_mixer_and_entities_give_way_to_what_the_user_chose(agent, settings, expected):
    config = resolve.compose("mpe/spread", agent, None, settings)
    assert (config.agent["mixer"], config.agent["encoder"]) == expected


def test_a_schedule_follows_whichever_budget_ends_the_run():
    assert Schedule(start=1, end=0.2, unit="run").value(Progress(spent=0.25)) == 0.8
    rates = []

    class Watched(maddpg.algorithms.Maddpg):
        def set_rates(self, pace):
            super().set_rates()
            rates.append(self.engine.step.rates[-1].item() / self.settings.actor_lr)

    settings = {"agent.algorithm": Watched, "agent.lr_scale": {"end": 0, "unit": "run"}}
    for budget in ({"train.max_seconds": 1.5}, {"train.episodes": 200}, {"train.steps": 200}):
        quick_train(probes.Probe, None, settings | {"train.steps": 10**9} | budget)
        assert rates[-1] < 0.05 < max(rates)
        rates.clear()
