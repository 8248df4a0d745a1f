"""Every pair of features, through the public interface: refused clearly, or right.

A new feature is a line in FEATURES, and its keys in `settings`.
"""

import json
import random
import re
import shlex
from itertools import combinations, product
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import maddpg
from maddpg.envs.survey import Probe
from tests import combination_game as game
from tests.helpers import ON_POLICY, ROOT, command, summary, weights

FEATURES = {
    "agent": sorted(file.stem for file in (ROOT / "maddpg/conf/agent").glob("[!_]*.yaml")),
    "actions": list(game.ACTIONS),
    "masks": ["none", "infos", "observed"],
    "turns": [False, True],
    "leave": [False, True],
    "memory": [False, True],
    "entities": [False, True],
    "ensemble": [False, True],
    "teams": ["one", "two", "pool"],
    "network": [False, True],
    "start": ["none", "rule", "log"],
    "limit": [False, True],
    "talk": [False, True],
    "slots": [False, True],
}
OF_THE_GAME = ["actions", "masks", "turns", "leave"]
OF_THE_TASK = "env.kwargs", "env.teams", "env.max_agents"
BY_VALUE, IN_TURN = ["dqn", "qmix", "vdn"], ["happo", "hasac", "hatd3"]
REFUSALS = [  # two features that cannot go together, and what the message must name
    ({"agent": BY_VALUE, "actions": ["box", "nested"]}, "Discrete"),
    ({"actions": ["box"], "masks": ["infos", "observed"]}, "mask"),
    ({"agent": BY_VALUE, "limit": [True]}, "env.limits"),
    ({"agent": [*IN_TURN, "mat"], "talk": [True]}, "agent.communication"),
    ({"agent": [*IN_TURN, "maddpg_paper"], "slots": [True]}, "env.max_agents"),
    ({"agent": ["mat"], "ensemble": [True]}, "agent.ensemble"),
    ({"agent": ["mat"], "teams": ["pool"]}, "pool"),
    ({"talk": [True], "ensemble": [True]}, "agent.ensemble"),
    ({"talk": [True], "teams": ["pool"]}, "pool"),
    ({"slots": [True], "turns": [True]}, "env.max_agents"),
    ({"slots": [True], "start": ["log"]}, "env.max_agents"),
]
GAME, NETWORK = "tests.combination_game:make", "tests.combination_game:network"
STEPS, MEMBERS = 120, 2


def pairs(combination):
    return {frozenset(pair) for pair in combinations(combination.items(), 2)}


def each_of(features):
    return [dict(zip(features, values, strict=True)) for values in product(*features.values())]


REFUSED = {frozenset(pair.items()): cause for both, cause in REFUSALS for pair in each_of(both)}
EVERY_PAIR = [
    frozenset(pair.items())
    for both in combinations(FEATURES.items(), 2)
    for pair in each_of(dict(both))
]


def draw(rng, pair):
    """A combination that holds `pair`, and no other that is refused."""
    while True:
        drawn = {name: rng.choice(values) for name, values in FEATURES.items()} | dict(pair)
        if pairs(drawn) & REFUSED.keys() <= {pair}:
            return drawn


def cover(rng):
    chosen, missing = [], [pair for pair in EVERY_PAIR if pair not in REFUSED]
    while missing:
        candidates, wanted = [draw(rng, missing[0]) for _ in range(60)], set(missing)
        chosen.append(max(candidates, key=lambda candidate: len(pairs(candidate) & wanted)))
        wanted -= pairs(chosen[-1])
        missing = [pair for pair in missing if pair in wanted]
    return chosen


def acts_jointly(case):
    """One agent's record of its moves is then too little to replay them, or to name its model."""
    return case["talk"] or case["slots"] or case["agent"] == "mat"


def is_quick(case):
    """Tracing for ONNX takes most of the time. It is done for each team, and entities double it."""
    return case["teams"] == "one" and not (case["entities"] or acts_jointly(case))


def label(case):
    shown = {name: value for name, value in case.items() if value not in (False, "none", "one")}
    return "-".join(name if value is True else value for name, value in shown.items())


RUNNING = cover(random.Random(0))
SAMPLE = next(case for case in RUNNING if case["agent"] == "maddpg" and is_quick(case))
# Most features keep MASVG from its model, so those that do not have cases of their own.
PLAIN = {name: values[0] for name, values in FEATURES.items()} | {
    "agent": "masvg",
    "actions": "box",
}
MODELLED = [
    PLAIN | {"teams": "one", "start": "rule", "leave": True, "limit": True},
    PLAIN | {"teams": "two", "start": "log", "network": True, "limit": True},
    PLAIN | {"teams": "pool", "leave": True, "network": True},
]


def settings(case):
    keys = {f"env.kwargs.{name}": case[name] for name in OF_THE_GAME}
    keys |= {"env.id": GAME, "env.num_envs": 2, "device": "cpu", "seed": 3, "train.steps": STEPS}
    keys |= {"train.eval_episodes": 2, "train.eval_every": STEPS, "train.snapshot_every": STEPS}
    keys |= {"agent.critic_lr": 0.02} | (
        {} if case["agent"] in BY_VALUE else {"agent.actor_lr": 0.02}
    )
    if case["agent"] in ON_POLICY:
        length = 12 if case["start"] == "rule" else 32  # its lesson takes half of the steps
        keys |= {"agent.rollout_steps": length, "agent.epochs": 1, "agent.minibatches": 2}
    else:
        keys |= {"agent.warmup_steps": 44, "agent.update_every": 12, "agent.batch_size": 8}
        keys |= {"agent.buffer_size": 100}
    if case in MODELLED:
        keys |= {"agent.horizon": 3, "agent.updates": 12}
    if case["start"] == "rule":
        keys |= {"init": f"tests.combination_game:{case['actions']}_rule"}
    if case["start"] == "log":
        keys |= {"init": "log.csv", "train.baseline": "random"}
    if case["limit"]:
        keys |= {"env.limits.cost": 2}
    if case["memory"]:
        keys |= {"agent.memory": "gru", "agent.memory_size": 4}
        keys |= {"agent.sequence_length": 4, "agent.burn_in": 2}
    if case["entities"]:
        keys |= {"agent.encoder": "entities", "agent.entity_width": 4}
    if case["ensemble"]:
        keys |= {"agent.ensemble": MEMBERS}
    if case["talk"]:
        keys |= {"agent.communication": "attention", "agent.message_loss": 0.25}
    if case["slots"]:
        keys |= {"env.max_agents": len(game.AGENTS)}
    if case["teams"] != "one":
        keys |= {"env.teams.a": ["a*"], "env.teams.b": ["b*"]}
    if case["teams"] == "pool":
        keys |= {"teams.b.pool": "a", "teams.b.pool_size": 2, "teams.b.pool_every": 24}
    if not case["network"]:
        return keys | {"agent.hidden": [8]}
    own = ["actor"] if case["agent"] in BY_VALUE else ["actor", "critic"]
    return keys | {f"agent.{part}_network": NETWORK for part in own}


def train(case, folder):
    if case["start"] == "log":
        task = {key: x for key, x in settings(case).items() if key.startswith(OF_THE_TASK)}
        maddpg.evaluate("random", GAME, episodes=4, overrides=task | {"record": "log.csv"})
    keys = (f"{key}={value}" for key, value in settings(case).items())
    command("train", "env=custom", f"agent={case['agent']}", *keys, f"run_dir={folder}")


def test_every_pair_of_features_runs_unless_it_is_refused():
    assert len(FEATURES["agent"]) > len(BY_VALUE + ON_POLICY)
    covered = set().union(*map(pairs, RUNNING))
    assert covered == set(EVERY_PAIR) - REFUSED.keys()


@pytest.mark.parametrize("pair", REFUSED, ids=lambda pair: label(dict(sorted(pair))))
def test_a_pair_that_cannot_work_is_refused(pair, monkeypatch):
    monkeypatch.setattr("maddpg.envs.factory.probe", lambda *_: Probe())
    monkeypatch.setattr("maddpg.envs.factory._probes", {})
    case = draw(random.Random(0), pair) | {"start": "none"} | dict(pair)
    with pytest.raises(maddpg.MaddpgError, match=REFUSED[pair]):
        maddpg.train(agent=case["agent"], overrides=settings(case), quiet=True)


@pytest.mark.parametrize(
    "case",
    [pytest.param(SAMPLE, id="sample")]
    + [pytest.param(case, id=label(case), marks=pytest.mark.slow) for case in RUNNING + MODELLED],
)
def test_what_is_played_is_what_was_trained(case, capsys):
    game.illegal.clear()
    train(case, "run")
    assert not game.illegal
    scored = check_scores(case, capsys.readouterr().out)[:6]  # a limit's test has many more
    check_resume(case)

    command("export", "run=run", "out=onnx", *(f"{k}={v}" for k, v in own_actor(case).items()))
    if acts_jointly(case):  # export has checked its models against the policy
        return
    policy = maddpg.Policy.load("run", game.network if case["network"] else None)
    models = {agent: Model(agent, case) for agent in game.AGENTS}
    assert {agent for agent in models if models[agent].draws} == policy.draws
    check_loop(case, policy, models)
    players = game.AGENTS[:2] if case["teams"] == "pool" else game.AGENTS  # the rest are random
    turns = [(models[agent], episode.moves[agent]) for episode in scored for agent in players]
    if policy.draws:
        check_draws(turns, game.CHOICES[case["actions"]])
    else:
        assert all(model.explains(moves) for model, moves in turns)
    assert not game.illegal


def own_actor(case):
    return {"agent.actor_network": NETWORK} if case["network"] else {}


def newly_finished():
    """The episodes since the last call, without the repeats of copies that had nothing to play."""
    episodes = {episode.seed: episode for episode in reversed(game.finished)}
    game.finished.clear()
    return list(episodes.values())


def check_scores(case, printed):
    """The printed score is the printed command's, Python's and the game's. Gives its episodes."""
    score, words = summary("run")["eval_score"], shlex.split(printed.splitlines()[-1])
    assert re.search(r"Evaluation score: (\S+)", printed)[1] == f"{score:.3f}"
    newly_finished()
    command(*words[words.index("evaluate") :], "out=result.json")
    result = json.loads(Path("result.json").read_text())
    assert result["score"]["mean"] == score

    episodes = newly_finished()
    team = game.AGENTS if case["teams"] == "one" else game.AGENTS[:2]
    how = np.sum if case["slots"] else np.mean
    paid = [how([episode.returns[agent] for agent in team]) for episode in episodes]
    assert sorted(paid) == pytest.approx(sorted(result["scores"]), abs=1e-4)

    terms = {key: result[key] for key in ("episodes", "seed", "seats")}
    keys = own_actor(case) | {"split": result["split"]}
    report = maddpg.evaluate("run", game.make, overrides=keys, **terms)
    assert report.scores == pytest.approx(result["scores"], abs=1e-4)
    return episodes


def check_resume(case):
    """From Python, with a stop half way, and with logs at two other rates."""
    keys, stops = settings(case), [True]

    def stop_once(record, policy):
        return (
            record["env_steps"] > STEPS * 0.6 and record["updates"] and bool(stops) and stops.pop()
        )

    def run(**arguments):
        return maddpg.train(callbacks=[stop_once], quiet=True, **arguments).summary

    half = run(agent=case["agent"], run_dir="halves", overrides=keys | {"train.log_every": 6})
    code = {key: value for key, value in keys.items() if str(value).startswith("tests.")}
    before = weights("halves")
    whole = run(resume="halves", overrides=code | {"train.log_every": 14})
    assert 0 < half["updates"] < whole["updates"] == summary("run")["updates"]
    assert before != weights("halves") == weights("run")


def check_loop(case, policy, models):
    """A loop over `Policy.act` plays as the models do, and as `evaluate` does without chance."""
    newly_finished()
    maddpg.evaluate(policy, game.make, episodes=2, sample=False)
    for greedy in newly_finished():
        looped, chances = plain_loop(case, policy, greedy.seed)
        assert looped.returns == plain_loop(case, policy, greedy.seed)[0].returns
        for agent, model in models.items():
            assert model.explains(looped.moves[agent], chances[agent])
        if policy.draws:
            drawn, (looped, _) = looped, plain_loop(case, policy, greedy.seed, sample=False)
            assert case["actions"] == "discrete" or drawn.returns != looped.returns
        if not case["ensemble"]:
            assert looped.returns == pytest.approx(greedy.returns, abs=1e-3)


def plain_loop(case, policy, seed, sample=None):
    """One episode as the manual plays it, and each agent's probabilities at its moves."""
    env = maddpg.envs.make(GAME, **{key: case[key] for key in OF_THE_GAME})
    observations, infos = env.reset(seed=seed)
    policy.reset(seed=seed)
    chances = {agent: [] for agent in game.AGENTS}
    while env.agents:
        observations = {agent: observations[agent] for agent in env.agents}
        for agent, odds in policy.probabilities(observations, infos).items():
            chances[agent].append(odds)
        observations, _, _, _, infos = env.step(policy.act(observations, infos, sample=sample))
    return game.finished[-1], chances


def check_draws(turns, choices):
    """The likeliest options were taken as often as the models say, whichever members played."""
    excess, variance = np.zeros(2), 0.0
    for (model, moves), choice in product(turns, choices):
        odds = np.array([chances[:, choice] for _, chances in model.replays(moves)])
        likeliest = odds.max(2)
        hits = (odds.argmax(2) == model.flat(moves)[:, choice].argmax(1)) - likeliest
        excess += hits.sum(1).min(), hits.sum(1).max()
        variance += (likeliest * (1 - likeliest)).sum(1).max()
    assert max(excess[0], -excess[1]) < 4 * variance**0.5 + 1


class Model:
    """An agent's ONNX file, used as its manifest says."""

    def __init__(self, agent, case):
        entry = json.loads(Path("onnx/manifest.json").read_text())["agents"][agent]
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, 1
        self.session = onnxruntime.InferenceSession(f"onnx/{entry['file']}", options)
        self.entry, self.draws = entry, entry["draws"]
        self.space, self.members = game.ACTIONS[case["actions"]](), range(entry["members"])
        self.needs = [port.name for port in self.session.get_inputs()]
        assert any("action_mask" in name for name in self.needs) == (case["masks"] != "none")
        assert len(self.members) == (MEMBERS if case["ensemble"] else 1)

    def replay(self, moves, member):
        """Its flat actions, and any probabilities, on what an agent saw in an episode."""
        shapes = {port["name"]: port["shape"][1:] for port in self.entry["inputs"]}
        memory, actions, chances = np.zeros(shapes.get("memory", 0), "f4"), [], []
        for seen, mask, _ in moves:
            given = {f"observation.{key}": value for key, value in seen.items()}
            given |= {"action_mask": mask.astype("i1"), "member": member, "memory": memory}
            answers = self.session.run(None, {name: np.array([given[name]]) for name in self.needs})
            ports = [port["name"] for port in self.entry["outputs"]]
            out = {
                name.removeprefix("action."): x[0] for name, x in zip(ports, answers, strict=True)
            }
            action = out["action"] if "action" in out else {key: out[key] for key in self.space}
            assert game.is_legal(self.space, action, mask)
            actions.append(game.flat(self.space, action))
            chances.append(out.get("probabilities", []))
            memory = out.get("next_memory")
        return np.array(actions), np.array(chances)

    def replays(self, moves):
        return [self.replay(moves, member) for member in self.members]

    def flat(self, moves):
        return np.array([game.flat(self.space, action) for _, _, action in moves])

    def explains(self, moves, chances=None):
        """Whether one member gives all these actions, or their probabilities if it draws."""
        if self.draws:
            return any(np.allclose(own, chances, atol=1e-4) for _, own in self.replays(moves))
        return any(np.allclose(own, self.flat(moves), atol=1e-3) for own, _ in self.replays(moves))
