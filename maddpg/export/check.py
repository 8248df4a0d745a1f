"""Compares an exported model, as onnxruntime runs it, with the policy on random observations."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from maddpg.acting.policy import Policy
from maddpg.core.errors import MaddpgError, require
from maddpg.core.spaces.masks import Mask
from maddpg.core.spaces.tree import assemble, pick
from maddpg.export.messages import HEARD, MESSAGES
from maddpg.export.model import ACTING, FAMILIAR, MASK, MEMBER, NEXT_MEMORY, PROBABILITIES, Deployed
from maddpg.networks.actor import MEMORY, Actor

SAMPLES = 64
ROUNDS = 64  # on each observation, by a model that samples
TOLERANCE = 1e-4  # rounding stays far below it, and a wrong graph lands far above
SIGMAS = 7  # so that chance alone fails no model
FAULTS = np.nan, np.inf, -np.inf, 1e38, -1e38, -9999


Feed = dict[str, np.ndarray]
Run = Callable[[Feed], list[np.ndarray]]


def runner(model: bytes) -> Run:
    runtime = require("onnxruntime", "export")
    options = runtime.SessionOptions()
    options.log_severity_level = 3  # it warns of every optional input
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None)


def check_model(model: Run, deployed: Deployed, policy: Policy, names: Sequence[str] = ()) -> float:
    """The largest difference in a continuous output that is not sampled.

    With a team's `names`, `model` runs each agent's own, which is shaped as `deployed` is.
    """
    agent, plan, sample = deployed.agent, deployed.actor.architecture, deployed.noise is not None
    team_axis, rng = [len(names)] if names else deployed.team_axis, np.random.default_rng(0)
    names = names or deployed.actor.names
    name, count = agent.name, SAMPLES * len(names)
    # Those that only pass between a team's own models.
    inputs = [port for port in deployed.inputs if port.name not in (MESSAGES, HEARD)]

    def run(feed: Feed) -> list[np.ndarray]:
        """Arrays have a row for each agent of each sample."""
        feed = {key: x.reshape(SAMPLES, *team_axis, *x.shape[1:]) for key, x in feed.items()}
        return [x.reshape(count, *x.shape[1 + len(team_axis) :]) for x in model(feed)]

    by_agent = [_sample_observations(*policy._lookup.rows[each], rng) for each in names]
    observations = [each for team in zip(*by_agent, strict=True) for each in team]
    given: dict[str, np.ndarray] = {
        MASK: rng.integers(2, size=(count, (~agent.action.continuous).sum()), dtype=np.int8),
        MEMBER: rng.integers(plan.ensemble, size=count),
        MEMORY: rng.uniform(-1, 1, (count, plan.ensemble * plan.memory)).astype(np.float32),
        ACTING: np.ones(count, bool),
    }
    feed = {
        port.name: given[port.name]
        if port.path is None
        else np.array([pick(each, port.path) for each in observations], port.dtype)
        for port in inputs
    }
    infos = [{MASK: mask > 0} if MASK in feed else {} for mask in given[MASK]]
    keys, state = [(name, env) for env in range(SAMPLES) for name in names], policy._inference
    memories = torch.from_numpy(given[MEMORY]).view(count, plan.ensemble, plan.memory)

    def ask(method: Any) -> list[Any]:
        state.memories = dict(zip(keys, memories, strict=True))
        state.members = dict(zip(keys, given[MEMBER].tolist(), strict=True))
        return _ask(partial(method, sample=sample), names, observations, infos)

    rounds = range(ROUNDS if sample else 1)
    exact = {FAMILIAR: _ask(policy.familiar, names, observations)}
    exact[PROBABILITIES] = ask(policy.probabilities) if sample else []
    actions = [ask(policy.act) for _ in rounds]
    exact[NEXT_MEMORY] = [state.memories[key].flatten().numpy() for key in keys]
    results = map(np.stack, zip(*(run(feed) for _ in rounds), strict=True))
    masks = list(map(agent.mask, observations, infos))

    largest, leaves = 0.0, iter(agent.action.leaves)
    for port, got in zip(deployed.outputs, results, strict=True):
        space, columns = next(leaves, (spaces.Box(-1, 1), slice(0)))
        if port.path is None:
            expected = np.array([exact[port.name]], float)
        else:
            expected = np.array([[pick(a, port.path) for a in each] for each in actions], float)
        got, expected = (x.reshape(len(x), count, -1) for x in (got, expected))
        if port.name == PROBABILITIES and deployed.actor.in_turn:
            # Later agents' depend on what the earlier ones sampled, so their actions stand in.
            got, expected = got[:, :: len(names)], expected[:, :: len(names)]
        slack, difference = TOLERANCE, np.abs(got - expected)
        if is_real := got.dtype.kind == "f":
            reach = max(1.0, *(float(np.abs(bound).max()) for bound in (space.low, space.high)))
            slack = max(TOLERANCE, float(np.finfo(got.dtype).eps)) * reach
        fault = f"differs from Policy.act by {difference.max():.3g}"
        if sample and port.path is not None:
            fault = "samples otherwise than Policy.act"
            agrees = _sampled_alike(
                np.stack([got, expected]).reshape(2, ROUNDS, SAMPLES, -1), slack
            )
        elif is_real:
            agrees, largest = difference.max() <= slack, max(largest, float(difference.max()))
        else:
            # Rounding may settle a near tie either way, and later agents may then follow it.
            agrees = difference.reshape(len(got), SAMPLES, -1).any(2).sum() <= 1
        if agrees and not isinstance(space, spaces.Box):
            fault = "plays what its mask forbids"
            rows = zip(got.swapaxes(0, 1), masks, strict=True)
            agrees = all(_is_legal(space, columns, row, mask) for row, mask in rows if mask)
        if not agrees:
            raise MaddpgError(
                f"The ONNX model of {name!r} {fault} in {port.name}, so nothing was written."
            )
    _check_faults(run, feed, deployed, policy, names, rng)
    return largest


def _ask(method: Any, names: Sequence[str], *columns: list[Any]) -> list[Any]:
    """Calls a method of `Policy`. Each list has a row for each agent of each sample."""
    envs = (
        [dict(zip(names, rows[i:], strict=False)) for i in range(0, len(rows), len(names))]
        for rows in columns
    )
    return [answer[name] for answer in method(*envs) for name in names]


def _check_faults(
    run: Run, feed: Feed, deployed: Deployed, policy: Policy, names: Sequence[str], rng: Any
) -> None:
    """With faulty values in its inputs, from one to all, every output must be in its space."""
    agent, feed = deployed.agent, {name: x.copy() for name, x in feed.items()}
    observed = [port.name for port in deployed.inputs if port.path is not None]
    masks, count = agent.mask.path, SAMPLES * len(names)  # masks are not readings
    for port in (port for port in deployed.inputs if port.dtype.startswith("float")):
        if port.name in feed and not (masks and port.path and port.path[: len(masks)] == masks):
            x = feed[port.name].reshape(SAMPLES, -1)
            shares = np.geomspace(1 / max(x.shape[1], 2), 1, SAMPLES)[:, None]
            faulty = (rng.random(x.shape) < shares) & (rng.random((SAMPLES, 1)) < 0.5)
            with np.errstate(over="ignore"):
                x[:] = np.where(faulty, np.resize(FAULTS, (SAMPLES, 1)), x)
    *outputs, familiar = run(feed)
    rows = zip(*(feed[name] for name in observed), strict=True)
    observations = [assemble(agent.observation.space, iter(row)) for row in rows]
    expected = np.array(_ask(policy.familiar, names, observations))
    if MEMORY in feed:
        together = 1 if deployed.actor.decentralised else len(names)
        expected &= np.isfinite(feed[MEMORY]).reshape(count // together, -1).all(1).repeat(together)
    leaves = zip(agent.action.leaves, outputs, strict=False)
    is_safe = all(np.isfinite(x).all() for x in outputs) and all(
        space.contains(x[row, ...]) for (space, _), x in leaves for row in range(count)
    )
    if not is_safe or (familiar != expected).any():
        fault = "differs from Policy.familiar" if is_safe else "leaves its bounds"
        raise MaddpgError(
            f"The ONNX model of {agent.name!r} {fault} on faulty inputs, so nothing was written."
        )


def _sampled_alike(both: np.ndarray, slack: float) -> bool:
    """Whether two sets of (rounds, samples, columns) have the same means and deviations."""
    root = SAMPLES**0.5
    for x in (both, np.abs(both - both.mean((0, 1)))):
        z = np.subtract(*x.mean(1)) / (x.std((0, 1)) * np.sqrt(2 / ROUNDS) + slack)
        # A sum finds a small error in all samples, and a norm finds errors of either sign.
        bias, size = np.abs(z.sum(0)) / root, np.linalg.norm(z, axis=0) - root
        if not np.max([bias, size]) < SIGMAS:
            return False
    return True


def _is_legal(space: Any, columns: slice, actions: np.ndarray, mask: Mask) -> bool:
    """A choice with no allowed option has no wrong answer."""
    allowed = mask.allowed[columns]
    if isinstance(space, spaces.MultiBinary):
        fixed = 0 if mask.fixed_on is None else mask.fixed_on[columns]
        return bool((allowed | (actions == fixed)).all())
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    firsts = counts.cumsum() - counts
    chosen = firsts + actions.astype(int) - np.ravel(space.start)
    return bool((allowed[chosen] == np.logical_or.reduceat(allowed, firsts)).all())


def _sample_observations(actor: Actor, row: int, rng: np.random.Generator) -> list[Any]:
    """Boxes are sampled near what training saw: far outside it, saturation would hide an error."""
    codec, columns = actor.agents[0].observation, []
    features = rng.standard_normal((SAMPLES, codec.features))
    if actor.range is not None:
        low, high, *_ = actor.range.of_agent(row).numpy()[:, actor.range.slots()]
        features = (low + high) / 2 + features * (high - low) / 2
    elif actor.architecture.normalize:
        mean, scale = (x.numpy() for x in actor.statistics(row))
        features = mean + features / np.where(scale > 0, scale, 1)
    for leaf in codec.leaves:
        space = leaf.space
        if isinstance(space, spaces.Box) and not leaf.image:
            values = features[:, leaf.columns].reshape(SAMPLES, *space.shape)
            columns.append(list(values.clip(space.low, space.high).astype(space.dtype)))
        else:
            space.seed(int(rng.integers(2**31)))
            columns.append([space.sample() for _ in range(SAMPLES)])
    return [assemble(codec.space, iter(values)) for values in zip(*columns, strict=True)]
