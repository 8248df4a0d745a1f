"""Probing an environment: what decides its episodes, and whether instances disturb each other.

It runs in a process of its own, so that nothing of it is left behind, and a crash is an answer.
Counts of steps and resets bound the work, so a busy machine finds what an idle one does.
"""

import random
import sys
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain, cycle, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from maddpg.core.errors import EnvError
from maddpg.core.spaces.layout import Layout
from maddpg.envs.episodes import seed_globals
from maddpg.envs.protocol import BatchedEnv, Observation
from maddpg.envs.tensors import OnHost
from maddpg.envs.workers import Subprocess

Build = Callable[[], BatchedEnv]

BUDGET_SHARE, FEWEST_STEPS, MOST_STEPS = 0.05, 600, 5000  # of a run's steps
REPLAYED_STEPS, RESET_STEPS, MOST_REPLAYS = 1200, 5, 16  # a reset counts as so many steps
AGENTS_A_STEP, PIXELS_A_STEP = 8, 5000  # so many count as one more step
DISTURBED_STEPS, NOISY_STEPS = 20, 50  # of an episode
ROUNDS, EVIDENCE = 6, 12  # chance passes either about once in 4,000 times
COMPARED = 64  # features of a step, beside a checksum of them all
# Seconds of silence: after which a fork may be stuck, and after which anything is.
FORK_PATIENCE, LONGEST_START, HANG = 3.0, 600.0, 30.0


class Probe(NamedTuple):
    length: int | None = None  # of an episode at random, if it ended
    agents: int = 0  # 0: it could not be played
    own_state: bool = False  # its convention gives critics a state
    shared: bool = False  # two instances in one process disturb each other
    # What decides an episode, beside the actions: its seed; its seed and the global generators of
    # `random` and NumPy; how many episodes the instance has played; or none of these.
    decided_by: Literal["seed", "global", "order", "chance"] = "seed"
    crashed: bool = False  # or hung, before the probe's end
    tensors: bool = False  # it is a batched simulator that gives tensors


class Plan(NamedTuple):
    build: Build
    build_scored: Build | None  # if evaluation has other settings. `decided_by` is then its own
    ids: Sequence[int]  # of episodes. The first is replayed, and the others disturb it
    steps: int
    limits: Collection[str]  # metrics that count as costs. Any other may be a time


def budget(run_steps: int) -> int:
    """Someone whose steps are expensive asks for few of them."""
    return min(max(int(BUDGET_SHARE * run_steps), FEWEST_STEPS), MOST_STEPS)


def probe(plan: Plan) -> Probe:
    """An environment's faults are left for training to report.

    A fork is quick, but waits for ever on a pool of threads that its parent had started, as
    polars does. So one that falls silent gives way to a new interpreter, if that can do the work.
    """
    work, found = partial(_examine, plan), Probe(decided_by="chance", crashed=True)
    for fork, patience in (True, FORK_PATIENCE), (False, LONGEST_START), (True, LONGEST_START):
        with suppress(EnvError), closing(Subprocess(work, fork)) as child:
            try:
                while patience:
                    found, patience = child.receive(patience) or (found, patience)
            except TimeoutError:
                if patience == FORK_PATIENCE:
                    print("Trying a few steps of the environment...", file=sys.stderr, flush=True)
                    continue
                break
        if fork or found.agents:
            break
    return found


class _Player:
    """Plays an instance at random. A row holds a step's outcome, with its metrics last."""

    def __init__(self, env: BatchedEnv, plan: Plan, on_step: Callable[[], None]) -> None:
        self.env, self.layout, self.plan, self._on_step = env, Layout.of(env), plan, on_step
        self.simulator, self._episodes = OnHost(env), 0

    def table(self, steps: int, other: "_Player | None" = None, turn: int = 0) -> np.ndarray:
        """The start of the replayed episode, while `other` plays its `turn` of the others."""
        ids = np.roll(self.plan.ids[1:], -turn)
        moves = chain.from_iterable(map(other.rows, cycle(ids))) if other else None
        rows = []
        for row in islice(self.rows(self.plan.ids[0]), steps + 1):
            rows.append(row)
            if moves and len(rows) <= DISTURBED_STEPS and row[0]:
                with _generators_kept():
                    list(islice(moves, 1 + (turn + 1) % 3))  # one pace might cancel out
        return np.pad(rows, ((0, steps + 1 - len(rows)), (0, 0)))

    def rows(self, episode: int) -> Iterator[np.ndarray]:
        """In a batch it takes each place in turn, beside episodes that differ each time."""
        env, ids, self._episodes = self.env, self.plan.ids[1:], self._episodes + 1
        own, seeds = self._episodes % env.num_envs, np.resize(np.roll(ids, self._episodes), 2)
        seeds[own] = episode
        rngs = [np.random.default_rng(seed) for seed in seeds]
        seed_globals(episode)
        seen = self.simulator.reset(np.arange(env.num_envs), seeds[: env.num_envs])
        outcome: list = [np.zeros(len(env.agents)), 0, 0]
        while True:
            self._on_step()
            views = [_row(seen, index) for index in range(env.num_envs)]
            features = seen.features[own, :: 1 + seen.features.shape[1] // COMPARED]
            over = seen.over
            row: list[Any] = [not over[own], zlib.crc32(digest(views[own])), features, *outcome]
            yield np.nan_to_num(np.hstack(row, dtype=np.float64), posinf=1e30, neginf=-1e30)
            if over[own]:
                return
            for index in np.flatnonzero(over):
                views[index] = self.simulator.reset(np.array([index]), seeds[[index]])
            actions = map(partial(random_actions, self.layout), views, rngs)
            step = self.simulator.step(np.concatenate(list(actions)))
            seen, limited = step.observation, {*self.plan.limits} & {*step.metrics}
            costs = [*step.costs.values(), *(step.metrics[name] for name in sorted(limited))]
            sums = (sum(np.nansum(x[own]) for x in xs) for xs in (costs, step.metrics.values()))
            outcome = [step.rewards[own], *sums]


def _examine(plan: Plan, tell: Callable[[Any], None]) -> None:
    """It tells what holds if no more is heard within so many seconds, or None as a sign of life."""
    with ExitStack() as stack:

        def player(build: Build) -> _Player:
            return _Player(stack.enter_context(closing(build())), plan, partial(tell, None))

        began, first = time.monotonic(), player(plan.build)
        alone, found = _alone(first)
        patience, steps = HANG + 10 * (time.monotonic() - began), len(alone[0]) - 1
        tell((found._replace(shared=True, crashed=True), patience))
        if plan.build_scored:
            before = [*alone, *(first.table(steps) for _ in range(4 - len(alone)))]
            scored = player(plan.build_scored)
            change = _t_values(np.sum(before, 1), [first.table(steps).sum(0) for _ in range(4)])
            first, (alone, theirs) = scored, _alone(scored)
            leaks = bool((abs(change[:-1]) > 10).any())
            found = found._replace(shared=leaks, decided_by=theirs.decided_by)
            tell((found._replace(shared=True, crashed=True), patience))
        found = _together(player(plan.build_scored or plan.build), first, alone, found)
        tell((found, patience))  # closing them may fail too
    tell((found, 0))


def _alone(player: _Player) -> tuple[np.ndarray, Probe]:
    """Replays of one episode, many if it is short, and what they show."""
    env, plan = player.env, player.plan
    size = len(env.agents) // AGENTS_A_STEP + player.layout.width("pixels") // PIXELS_A_STEP
    room = min(plan.steps, REPLAYED_STEPS) // (env.num_envs + size)
    seed_globals(plan.ids[0])
    untouched, steps = _generator_states(), max(room // 4, 8)
    tables = [player.table(steps)]
    length = int(tables[0][:, 0].sum())
    cost = 2 * (length + RESET_STEPS + min(length, DISTURBED_STEPS))  # alone, and disturbed
    tables += [player.table(steps) for _ in range(min(room // cost, MOST_REPLAYS) - 2)]
    # Only the last goes further, so that another instance can cheaply play the same sequence.
    tables.append((last := player.table(plan.steps if length > steps else steps))[: steps + 1])
    length = int(last[:, 0].sum()) if length > steps else length
    alone, now = np.array(tables), _generator_states()
    found = Probe(
        length if length <= plan.steps else None, len(env.agents), getattr(env, "own_state", False)
    )._replace(tensors=player.simulator.gives_tensors)
    if (alone != alone[0])[..., :-1].any() or now[2:] != untouched[2:]:  # no seed reaches torch's
        return alone, found._replace(decided_by="chance")
    return alone, found._replace(decided_by="seed" if now == untouched else "global")


def _together(new: _Player, other: _Player, alone: np.ndarray, found: Probe) -> Probe:
    """A `new` instance plays what `other` played `alone`, while that one disturbs it."""
    steps, varies = len(alone[0]) - 1, (alone != alone[0]).any((0, 1))
    differs = np.array([new.table(steps, other, turn) for turn in range(len(alone))]) != alone
    differs[..., -1] &= not varies[-1]
    if not differs.any():
        return found._replace(decided_by="order") if varies[:-1].any() else found
    turn, row, _ = np.argwhere(differs)[0]
    if not varies[:-1].any():
        columns = slice(-1 if varies[-1] else None)

        def as_usual(*disturbance: Any) -> bool:
            return bool((new.table(row, *disturbance) == alone[0, : row + 1])[:, columns].all())

        if all(as_usual() and not as_usual(other, turn) for _ in range(ROUNDS)):
            return found._replace(shared=True)
    if not differs[..., :-1].any():
        return found._replace(decided_by="order") if varies[:-1].any() else found
    steps = min(int(alone[..., 0].sum(1).max()), steps, NOISY_STEPS)
    shared = found.shared or _shifts(new, other, steps, turn)
    return found._replace(shared=shared, decided_by="chance")


def _shifts(player: _Player, other: _Player, steps: int, turn: int) -> bool:
    """Whether `other` shifts a noisy outcome. The clearest one gets a sequential sign test."""
    rng = np.random.default_rng(0)
    plays = max(min(player.plan.steps, REPLAYED_STEPS) // (2 * ROUNDS * (steps + RESET_STEPS)), 1)

    def pair() -> np.ndarray:
        """Alone and disturbed, played in a random order, so that no trend passes for a shift."""
        sums: list[Any] = [0, 0]
        for disturbed in rng.permutation([0, 1] * plays):
            sums[disturbed] += player.table(steps, other if disturbed else None, turn)
        both = np.array(sums)[..., :-1]
        return np.hstack([both, both.cumsum(1)]).reshape(2, -1)

    shifts = _t_values(*np.stack([pair() for _ in range(ROUNDS)], 1))
    best = abs(shifts).argmax()
    evidence = 3 * (abs(shifts[best]) > 3)
    for _ in range(4 * EVIDENCE):
        if not 0 < evidence < 3 + EVIDENCE:
            break
        evidence += 1 if np.diff(pair()[:, best])[0] * shifts[best] > 0 else -2.5
    return bool(evidence >= 3 + EVIDENCE)


def _t_values(before: Any, after: Any) -> np.ndarray:
    """Welch's, for each column."""
    before, after = np.subtract(before, before[0]), np.subtract(after, before[0])
    error = np.sqrt(sum(x.var(0, ddof=1) / len(x) for x in (before, after)))
    return np.asarray((after.mean(0) - before.mean(0)) / (error + 1e-12))


def _generator_states() -> list[Any]:
    numpy: Any = np.random.get_state()
    states = [random.getstate(), (numpy[0], numpy[1].tolist(), *numpy[2:])]
    torch = sys.modules.get("torch")
    return [*states, torch.get_rng_state().numpy().tobytes()] if torch else states


@contextmanager
def _generators_kept() -> Iterator[None]:
    """Instances that share only a library's random numbers need no processes of their own."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    yield
    random.setstate(states[0])
    np.random.set_state(states[1])
    if torch:
        torch.set_rng_state(states[2])


def _row(seen: Observation, index: int) -> Observation:
    return Observation(**{k: x[index : index + 1] for k, x in vars(seen).items() if x is not None})


def random_actions(layout: Layout, seen: Observation, rng: np.random.Generator) -> np.ndarray:
    """(1, A), for one environment."""
    rows = []
    for agent, acts in zip(layout.agents, seen.acting[0], strict=True):
        allowed = np.ones(agent.action.width, bool)
        if seen.masks is not None and acts:
            allowed = seen.masks[0, layout.span("actions", agent.name)]
        rows.append(agent.action.random(rng, allowed))
    return np.concatenate(rows, dtype=np.float32)[None]


def digest(seen: Observation) -> bytes:
    return b"".join(array.tobytes() for array in vars(seen).values() if array is not None)
