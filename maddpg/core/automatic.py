"""Every automatic choice of a setting, in one table: `RULES`. docs/automatic.md is made from it.

A rule sets only keys that no preset and no user has set, and a later row wins over an earlier one.
It reads the values of the keys that it `follows`, and never whether a key was typed, the task's
name or the clock. Someone whose steps are expensive asks for few of them, so the budget tells.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from gymnasium import spaces

from maddpg.core.schedules import Progress
from maddpg.core.spaces.layout import Agent, Layout

UNKNOWN_LENGTH = 50_000  # stands for an episode that outlasted the probe
STEPS_A_SECOND = 3300  # of a fast run, to turn `train.max_seconds` into a budget
SMALL_BUDGET, LONG_EPISODE, FEW_EPISODES = 20_000, 90, 20
FIRST_UPDATE = 256  # steps, before which no budget brings it
GAME_ENVS = {50: 128, 250: 32}  # by the longest episode for which so many pay
LARGE_TEAM, AGENTS_AT_ONCE = 10, 512
REPLAY_BYTES = 10**9
EAGER_STEPS, LATER_EVERY = 5000, 4  # of update_every=auto


class Stage(IntEnum):
    """When a rule is decided. settings/choosing.py applies those of the first three."""

    SETTINGS = 0
    PROBE = 1
    SPACES = 2
    DEFINITION = 3
    TRAINING = 4


@dataclass
class Run:
    """What a rule may know. `run[key]` is a key's value so far, or None if there is no such key."""

    settings: dict[str, Any]  # by dotted key. The agent keys are those of `teams`
    family: str  # of their algorithm
    start: str | None  # what `init` names: "script", "table" or "policy"
    opposed: bool  # two teams or more learn against each other, and this is no reference recipe
    probe: Any = None  # the `Probe` of the environment
    layout: Layout = None  # type: ignore[assignment]
    teams: Sequence[Sequence[str]] = ()  # the learners that these agent keys serve
    row_bytes: int = 0  # of a step in the replay

    def __getitem__(self, key: str) -> Any:
        return self.settings.get(key)

    @property
    def agents(self) -> list[Agent]:
        return [self.layout[name] for team in self.teams for name in team]

    @cached_property
    def largest_group(self) -> int:
        return max(len(group) for team in self.teams for group in self.layout.groups(team))

    @property
    def steps(self) -> int:
        """The budget. If a time limit ends the run first, a power of two."""
        possible = (self["train.max_seconds"] or math.inf) * STEPS_A_SECOND
        steps = self["train.steps"]
        return steps if possible > steps else 2 ** int(math.log2(1 + possible))

    @property
    def length(self) -> int:
        """Of an episode."""
        if not self.probe.agents:
            return max(GAME_ENVS)
        return self.probe.length or self["env.max_steps"] or UNKNOWN_LENGTH

    @property
    def plays(self) -> bool:
        return bool(self.probe.agents and self.steps)

    @property
    def expensive(self) -> bool:
        few = self.steps < max(SMALL_BUDGET, FEW_EPISODES * self.length)
        return self.plays and self.length >= LONG_EPISODE and few

    @property
    def imitates(self) -> bool:
        return self.start in ("script", "table")

    @property
    def central(self) -> bool:
        """Whether its critics see other agents."""
        return self["agent.critic_scope"] not in (None, "own") and self["agent.mixer"] == "none"

    @property
    def only_discrete(self) -> bool:
        return all(isinstance(agent.action.space, spaces.Discrete) for agent in self.agents)

    @property
    def only_boxes(self) -> bool:
        return all(agent.action.continuous.all() for agent in self.agents)


class Formula(NamedTuple):
    text: str  # for the manual
    value: Callable[..., Any] | None = None  # of a `Run`, before training


class Rule(NamedTuple):
    name: str  # completes "Chosen for ..."
    stage: Stage
    when: str
    sets: Mapping[str, Any]  # a value or a `Formula` for each key. "agent" is the agent preset
    why: str
    holds: Callable[[Run], Any] = lambda run: False
    follows: Sequence[str] = ()  # patterns of the keys whose values it depends on


def _defined(sets: dict[str, str], when: str, why: str, follows: Sequence[str] = ()) -> Rule:
    """A key that another defines, as the layers are merged in settings/."""
    formulas = {key: Formula(text) for key, text in sets.items()}
    return Rule("", Stage.DEFINITION, when, formulas, why, follows=follows)


def _auto(key: str, becomes: str, why: str, when: str = "auto") -> Rule:
    """What is decided as a run goes on, by the functions below or where the key is read."""
    return Rule("", Stage.TRAINING, when, {key: Formula(becomes)}, why)


def _parallel(run: Run, wanted: int) -> int:
    return max(wanted, run["env.workers"], 1)


def _game_envs(run: Run) -> int:
    paying = max((n for longest, n in GAME_ENVS.items() if run.length <= longest), default=0)
    return max(run["env.num_envs"], min(paying, run["train.steps"] // 400))


def _most_envs(run: Run) -> int:
    return min(AGENTS_AT_ONCE // run.probe.agents, run.steps // (2 * run.length))


def _validation_episodes(run: Run) -> int:
    return max(500 // run.length, 2)


def _first_update(key: str, parts: int, parts_if_expensive: int) -> Formula:
    def value(run: Run) -> int:
        share = run.steps // (parts_if_expensive if run.expensive else parts)
        return min(run[key], max(share, FIRST_UPDATE))

    shares = f"1/{parts} of the budget, or 1/{parts_if_expensive} if steps are expensive"
    return Formula(f"cut to {shares}, but not below {FIRST_UPDATE}", value)


def _suits_invariant_critic(run: Run) -> bool:
    unsuited = any(run[f"agent.{k}"] for k in ("critic_network", "infer_policies", "action_layer"))
    return run["agent.share_parameters"] and run["agent.batch_of"] != "agents" and not unsuited


def discount(progress: Progress, is_game: bool) -> float:
    """gamma=auto."""
    if is_game and not progress.time_limit and progress.steps < 50 * progress.episodes:
        return 0.999
    return 1 - 1 / min(max(0.4 * progress.time_limit or 100, 10), 100)


def return_steps(progress: Progress, last_epsilon: float, delay: int = 0) -> tuple[int, bool]:
    """n_step=auto: the most steps in a return, and whether it ends at its first reward."""
    steps = 1 if last_epsilon >= 0.5 else 3
    return max(steps, delay + 1), steps > 1 and not (delay or progress.lengths_vary)


def forgotten_share(progress: Progress, prioritised: bool) -> float:
    """forget=auto."""
    return 0 if progress.lengths_vary or prioritised else 0.5


def logit_penalty(spent: Any, imitates: bool) -> Any:
    """logit_penalty=auto, when this share of the run is `spent`."""
    return 5e-4 if imitates else 5e-4 + 1e-2 * (1 - spent) ** 6


def actor_patience(progress: Progress, updates: float, lr_scale: float) -> float:
    """patient_actors: a factor of their rate. `lr_scale` is a share of its first value."""
    return min(1, max(updates / 2000, progress.episodes / 50)) ** 2 * min(1, 2 * lr_scale)


BUDGET = ("train.steps", "train.max_seconds", "env.max_steps")
TEAMS = ("env.teams*", "teams.*.agent", "teams.*.run", "teams.*.script", "teams.*.pool")
CRITICS = ("agent.critic_scope", "agent.mixer")
OPPOSED = "two teams or more learn"
EXPENSIVE = "steps are expensive"
LARGE = f"{LARGE_TEAM} or more teammates have the same spaces"

# A rule that sets "agent" goes first, since the others read the settings of the preset.
RULES = [
    Rule(
        "a start from a rule or a log, with Box actions",
        Stage.SPACES,
        when="`init` is a script or a table, all actions are Boxes, and no `agent=` is named",
        holds=lambda run: run.imitates and run.only_boxes,
        sets={"agent": "masvg"},
        why="A critic is too coarse for gains of a few percent, and a model needs fewer steps.",
        follows=["init"],
    ),
    Rule(
        "self-play with MADDPG",
        Stage.SETTINGS,
        when=f"{OPPOSED}, with MADDPG or MASAC",
        holds=lambda run: run.opposed and run.family == "maddpg",
        sets={
            "agent.self_play": True,
            "agent.epsilon.start": 0.0,
            "agent.epsilon.end": 0.0,
            "agent.discrete_penalty": 0.0,
            "agent.choice_entropy": None,
        },
        why="The log barrier explores. Any other exploration would shift the equilibrium.",
        follows=TEAMS,
    ),
    Rule(
        "self-play with MAPPO",
        Stage.SETTINGS,
        when=f"{OPPOSED}, with MAPPO",
        holds=lambda run: run.opposed and run.family == "mappo",
        sets={
            "agent.self_play": True,
            "agent.entropy_bonus": 0.0,
            "agent.actor_norm": "layers",
            "agent.lr_scale.end": 0.1,
            "agent.lr_scale.unit": "run",
            "agent.actor_lr": 2e-3,
            "agent.critic_lr": 2e-3,
            "agent.adam_decay": 0.95,
            "agent.critic_hidden": [64, 64],
            "agent.gae_lambda": 0.9,
            "agent.epochs": 2,
            "agent.minibatches": 2,
        },
        why="The log barrier explores, and rare positions must be learned as well as common ones.",
        follows=TEAMS,
    ),
    Rule(
        "a start from a rule or a log",
        Stage.SETTINGS,
        when="`init` is a script or a table, with MADDPG or MASAC",
        holds=lambda run: run.imitates and run.family == "maddpg",
        sets={
            "agent.actor_lr": Formula(
                "0.0001 for a script, 0.0003 for a table",
                lambda run: 1e-4 if run.start == "script" else 3e-4,
            ),
            "agent.critic_lr": 1e-3,
            "agent.choice_entropy": None,
            "agent.noise.start": 0.4,
            "agent.noise.end": 0.25,
        },
        why="What is left to gain is small, so actors move slowly and explore widely.",
        follows=["init"],
    ),
    Rule(
        "a team that improves on its rule",
        Stage.SPACES,
        when="`init` is a script or a table, with MASVG, Box actions and a horizon",
        holds=lambda run: run.imitates and run["agent.horizon"] and run.only_boxes,
        sets={
            "agent.team_reward": True,
            "agent.actor_lr": Formula(
                "0.001 for a script, 0.003 for a table; a tenth applies while the horizon is 0",
                lambda run: 1e-3 if run.start == "script" else 3e-3,
            ),
        },
        why="Selfish agents can end below a rule that serves them all, and a model is precise.",
        follows=["init", "agent.horizon"],
    ),
    Rule(
        "a short game",
        Stage.PROBE,
        when=f"{OPPOSED}, not with DQN, and episodes take at most 250 steps",
        holds=lambda run: run.opposed and run.family != "dqn",
        sets={"env.num_envs": Formula("up to 32, or 128 for 50 steps or fewer", _game_envs)},
        why="A mixed strategy is learned from many fresh episodes.",
        follows=(*TEAMS, *BUDGET),
    ),
    Rule(
        "isolated environments",
        Stage.PROBE,
        when="each environment has its own process",
        holds=lambda run: run.probe.shared if run["env.isolated"] is None else run["env.isolated"],
        sets={"env.num_envs": Formula("2, or `env.workers`", lambda run: _parallel(run, 2))},
        why="Processes are slow to start and take memory.",
        follows=["env.isolated", "env.workers"],
    ),
    Rule(
        "expensive steps",
        Stage.PROBE,
        when=EXPENSIVE,
        holds=lambda run: run.expensive,
        sets={
            "env.num_envs": Formula("2, or `env.workers`", lambda run: _parallel(run, 2)),
            "train.eval_episodes": Formula("those in 500 steps, at least 2", _validation_episodes),
            "train.log_every": Formula(
                f"100 under {SMALL_BUDGET:,} steps",
                lambda run: 100 if run.steps < SMALL_BUDGET else run["train.log_every"],
            ),
        },
        why="Few steps must still make whole episodes.",
        follows=(*BUDGET, "env.workers"),
    ),
    Rule(
        "expensive evaluation",
        Stage.PROBE,
        when=f"{EXPENSIVE}, and you ask for no other interval and no more episodes",
        holds=lambda run: (
            run.expensive
            and run["train.eval_every"] == 10_000
            and run["train.eval_episodes"] <= _validation_episodes(run)
        ),
        sets={
            "train.eval_share": Formula(
                "3,000 / the budget, from 0.1 to 1",
                lambda run: min(max(round(3000 / run.steps, 1), 0.1), 1.0),
            )
        },
        why="Evaluation would take longer than training.",
        follows=(*BUDGET, "train.eval_every", "train.eval_episodes"),
    ),
    Rule(
        "few episodes or many agents",
        Stage.PROBE,
        when=f"an environment would not finish two episodes, or over {AGENTS_AT_ONCE} agents act",
        holds=lambda run: run.plays and _most_envs(run) < run["env.num_envs"],
        sets={
            "env.num_envs": Formula(
                "fewer, but at least `env.workers`", lambda run: _parallel(run, _most_envs(run))
            )
        },
        why="The ends of episodes must be seen, and a step must stay quick.",
        follows=(*BUDGET, "env.workers"),
    ),
    Rule(
        "a global state",
        Stage.PROBE,
        when="the environment follows SMAC's convention, and `init` is no table",
        holds=lambda run: run.probe.own_state and run.start != "table",
        sets={"agent.critic_state": True},
        why="Its state holds what no observation does.",
        follows=["init"],
    ),
    Rule(
        "a small budget",
        Stage.SPACES,
        when="the first update would come late in the budget",
        holds=lambda run: run.plays,
        sets={
            "agent.warmup_steps": _first_update("agent.warmup_steps", 2, 10),
            "agent.rollout_steps": _first_update("agent.rollout_steps", 4, 100),
        },
        why="A short run must learn too.",
        follows=BUDGET,
    ),
    Rule(
        "few expensive steps",
        Stage.SPACES,
        when=f"{EXPENSIVE} and fewer than {SMALL_BUDGET:,}, with no images",
        holds=lambda run: (
            run.expensive and run.steps < SMALL_BUDGET and not run.layout.width("pixels")
        ),
        sets={"agent.update_every": 1},
        why="An update costs less than a step.",
        follows=BUDGET,
    ),
    Rule(
        "mixed strategies",
        Stage.SPACES,
        when=f"{OPPOSED} discrete actions with MADDPG or MASAC, and not from a rule or a log",
        holds=lambda run: (
            run.opposed
            and run.family == "maddpg"
            and not run.imitates
            and not all(agent.action.continuous.all() for agent in run.agents)
        ),
        sets={
            "agent.batch_size": 256,
            "agent.tau": 0.2,
            "agent.actor_lr": 3e-3,
            "agent.critic_lr": 3e-3,
            "agent.update_every": Formula(
                "1/3,000 of the budget, from 16 to 64",
                lambda run: min(max(run.steps // 3000, 16), 64),
            ),
        },
        why="Opponents change, so fresh steps count for more than updates do.",
        follows=(*TEAMS, *BUDGET, "init"),
    ),
    Rule(
        "a large team",
        Stage.SPACES,
        when=LARGE,
        holds=lambda run: run.largest_group >= LARGE_TEAM,
        sets={
            "agent.share_parameters": True,
            "agent.batch_size": Formula(
                f"{AGENTS_AT_ONCE} / their number, at least 8",
                lambda run: max(AGENTS_AT_ONCE // run.largest_group, 8),
            ),
        },
        why="One network learns from them all, and each sample holds them all.",
        follows=TEAMS,
    ),
    Rule(
        "a large team's critic",
        Stage.SPACES,
        when=f"{LARGE}, and their other keys allow this critic",
        holds=lambda run: (
            run.largest_group >= LARGE_TEAM and run.central and _suits_invariant_critic(run)
        ),
        sets={
            "agent.critic": Formula(
                "options for `Discrete` actions with MADDPG or MASAC, and else invariant",
                lambda run: (
                    "options" if run.family == "maddpg" and run.only_discrete else "invariant"
                ),
            )
        },
        why="A critic that reads everyone side by side grows with the square of their number.",
        follows=(
            *TEAMS,
            *CRITICS,
            *("agent.share_parameters", "agent.batch_of", "agent.critic_network"),
            *("agent.infer_policies", "agent.action_layer"),
        ),
    ),
    Rule(
        "a large team's exploration",
        Stage.SPACES,
        when=f"{LARGE}, `Discrete` actions and a centralised critic",
        holds=lambda run: run.largest_group >= LARGE_TEAM and run.central and run.only_discrete,
        sets={"agent.epsilon.start": 1.0, "agent.epsilon.end": 0.05, "agent.epsilon.unit": "run"},
        why="In a crowd, agents that stop trying an action early never learn when it pays.",
        follows=(*TEAMS, *CRITICS),
    ),
    Rule(
        "wide planes",
        Stage.SPACES,
        when="an observation has planes of 16 cells a side or more",
        holds=lambda run: any(
            min(shape[1:]) >= 16 for agent in run.agents for shape in agent.observation.planes
        ),
        sets={"agent.encoder": "grid"},
        why="On a CPU, smaller ones are learned sooner without it.",
        follows=TEAMS,
    ),
    Rule(
        "wide observations",
        Stage.SPACES,
        when="a replay with no images would take over 1 GB",
        holds=lambda run: not run.layout.width("pixels"),
        sets={
            "agent.buffer_size": Formula(
                "what 1 GB holds",
                lambda run: min(run["agent.buffer_size"], max(REPLAY_BYTES // run.row_bytes, 1000)),
            )
        },
        why="It must fit in memory.",
    ),
    _defined(
        {"agent.critic_hidden": "the same"},
        when="`agent.hidden` is given alone",
        why="One key sizes both.",
        follows=["agent.hidden"],
    ),
    _defined(
        {"agent.*.unit": "steps, not run", "agent.*.decay": "null for a duration"},
        when="you give a schedule a `duration` or a `decay`",
        why="A schedule is either linear or exponential.",
        follows=["agent.*.duration", "agent.*.decay"],
    ),
    _defined(
        {"agent.*.end": "at most the start"},
        when="you give only the `start` of a schedule over the whole run",
        why="It rises only if you say so.",
        follows=["agent.*.start"],
    ),
    _defined(
        {"agent.*": "those that shape its actors", "env.entities": "its own"},
        when="`init` is a run or a policy",
        why="Its weights must fit.",
        follows=["init"],
    ),
    _defined(
        {"env.name": "tennis, with that preset's keys; with an `env.id`, custom"},
        when="no `env=` is given",
        why="Your environment should not inherit another's tuning.",
        follows=["env.id"],
    ),
    _defined({"env.teams": "the game's"}, "an OpenSpiel game", "Its rules say so.", ["env.id"]),
    _defined(
        {"agent.mixer": "none", "agent.encoder": "auto"},
        when="you set a key that the `env=` preset lists for it under `unless`",
        why="The preset's value would be refused beside yours.",
    ),
    _auto(
        "agent.gamma",
        "a horizon 1 / (1 - gamma) of 40% of the time limit, from 10 to 100 steps; 0.99 until an "
        "episode reaches that limit; 0.999 in self-play with no time limit and no curiosity, if "
        "episodes take under 50 steps",
        why="A long horizon is slow to learn, but a discount changes a game's equilibrium.",
    ),
    _auto(
        "agent.n_step",
        "3, but a return ends at its first reward until episodes vary in length; 1 if "
        "`epsilon.end` is 0.5 or more; at least d + 1 if rewards come d steps late",
        why="Long returns bring a crash back sooner, but hold what older policies did next.",
    ),
    _auto(
        "agent.forget",
        "0.5 until episodes vary in length; 0 from then on, and with prioritised replay; in "
        "self-play, all but the latest 3% to 20%",
        why="Early blunders drown small differences, unless they warn of an early end.",
    ),
    _auto(
        "agent.update_every",
        f"1 for the first {EAGER_STEPS:,} steps, and then {LATER_EVERY}",
        why="Early steps are each new.",
    ),
    _auto(
        "agent.logit_penalty",
        "falls from 0.01 to 0.0005, where it starts after a rule or a log",
        why="Early actors stay off the bounds, and late ones can reach them.",
    ),
    _auto(
        "agent.horizon",
        "up to 96 steps, as far as the model passes its tests on held-out steps; 0 if it fails "
        "within 16",
        why="A poor model misleads more than a critic does.",
    ),
    _auto(
        "agent.random_warmup",
        "true, but false with `init`. With `reward_scale=auto` and no curiosity, play then stays "
        "random, with held actions, until two returns differ",
        why="Until then there is nothing to learn, and fresh random actions cancel.",
    ),
    _auto("agent.reward_scale", "returns are standardised", "Their size should not matter."),
    _auto(
        "agent.actor_lr",
        "rises over 2,000 updates or 50 episodes, and falls faster once `lr_scale` has halved",
        why="Actors that outrun their critics form poor habits early, and chase noise late.",
        when="`agent.patient_actors`",
    ),
    _auto(
        "agent.actor_lr",
        "rises over 2,000 updates instead, or 200 with MAPPO",
        why="New critics would spoil trained actors.",
        when="`init` is given",
    ),
    _auto("agent.encoder", "nature from 64x64 pixels up, or small", "Large strides need room."),
    _auto("agent.gumbel_temperature", "an expectation if cheap, or 0.3", "That is exact.", "null"),
    _auto("env.isolated", "true if instances disturb each other", "Scores would be wrong.", "null"),
    _auto("train.eval_sample", "true with opponents, or by validation", "Bluffs can pay.", "null"),
    _auto("train.compile", "true from 1,000 updates, or 15,000 on a GPU", "Compiling takes time."),
    _auto("device", "a GPU from 50 million multiplications an update", "Less gains nothing there."),
    _auto("train.threads", "one for each 100 million, up to 8", "Threads have a cost.", "null"),
]
