"""Every automatic choice of a setting, in one table: `RULES`. docs/automatic.md is made from it.

A rule sets only keys that no preset and no user has set, and a later row wins over an earlier one.
It reads the values of the keys that it `follows`, and never whether a key was typed, the task's
name or the clock. Someone whose steps are expensive asks for few of them, so the budget tells.
"""

import json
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
WARMUP_EPISODES = 5
GAME_ENVS = {50: 128, 250: 32}  # by the longest episode for which so many pay
LARGE_TEAM, AGENTS_AT_ONCE = 10, 512
REPLAY_BYTES = 10**9
BATCHED_ENVS, ON_POLICY_ENVS, STEPS_AN_ENV = (384, 960), 32, 2000  # off-policy, and with MAPPO
LONG_RUN = 400_000


class Stage(IntEnum):
    """When a rule is decided. settings/choosing.py applies those of the first three."""

    SETTINGS = 0
    PROBE = 1
    SPACES = 2
    TRAINING = 3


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
    def isolated(self) -> bool:
        return self.probe.shared if self["env.isolated"] is None else self["env.isolated"]

    @property
    def batched(self) -> bool:
        """Whether a step of many environments costs little more than a step of one."""
        return self.probe.tensors and not (self.isolated or self.imitates)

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
    stage: Stage = Stage.SETTINGS  # if it must know more than its rule's condition does


class Rule(NamedTuple):
    name: str  # completes "Chosen for ..."
    stage: Stage
    when: str
    sets: Mapping[str, Any]  # a value or a `Formula` for each key. "agent" is the agent preset
    why: str
    holds: Callable[[Run], Any] = lambda run: False
    follows: Sequence[str] = ()  # patterns of the keys whose values it depends on
    effect: str = "Not measured."  # scores with it, and then without

    def waits(self, key: str) -> bool:
        """Whether it decides this key before a run, but only once the environment is known."""
        stage = max(self.stage, getattr(self.sets[key], "stage", self.stage))
        return stage in (Stage.PROBE, Stage.SPACES)


LEAVE: Any = ...  # from a formula: the key stays as it is


def _where(
    condition: str, holds: Callable[[Run], Any], sets: Mapping[str, Any]
) -> dict[str, Formula]:
    """Keys that a rule sets only under a further condition, which may ask for the spaces."""

    def formula(x: Any) -> Formula:
        own = x if isinstance(x, Formula) else Formula(json.dumps(x).strip('"'), lambda _: x)
        value: Any = own.value
        return Formula(
            f"{own.text}, {condition}",
            lambda run: value(run) if holds(run) else LEAVE,
            Stage.SPACES,
        )

    return {key: formula(x) for key, x in sets.items()}


def _game_envs(run: Run) -> int:
    paying = max((n for longest, n in GAME_ENVS.items() if run.length <= longest), default=0)
    return max(run["env.num_envs"], min(paying, run["train.steps"] // 400))


def _more_envs(run: Run) -> int:
    paying = run["train.steps"] // max(STEPS_AN_ENV, FEW_EPISODES * run.length)
    on_policy = run.family == "mappo"
    most = BATCHED_ENVS[on_policy] if run.batched else ON_POLICY_ENVS * on_policy
    return max(run["env.num_envs"], min(most, paying))


def _for_each_env(key: str, amount: float) -> dict[str, Formula]:
    """Raises a number. Any other value gives way if there are many environments."""

    def value(run: Run) -> int:
        least = run[key] if isinstance(run[key], int) else 4
        return wanted if (wanted := int(amount * run["env.num_envs"])) > least else LEAVE

    return {key: Formula(f"at least {amount:,} for each environment", value)}


def _interval(key: str, parts: int, each_env: int) -> dict[str, Formula]:
    def value(run: Run) -> int:
        return max(run[key], run.steps // parts, each_env * run["env.num_envs"] * run.batched)

    text = f"at least 1/{parts} of the budget, and {each_env} steps of a torch simulator's batch"
    return {key: Formula(text, value)}


def _fewer_envs(run: Run) -> int:
    most = run["env.num_envs"]
    if run.isolated or run.expensive:
        most = max(2, run["env.workers"])
    if run.plays:
        agents = AGENTS_AT_ONCE * (8 if run.batched else 1)
        most = min(most, agents // run.probe.agents, run.steps // (2 * run.length))
    return LEAVE if most == run["env.num_envs"] else max(most, run["env.workers"], 1)


def _validation_episodes(run: Run) -> int:
    return max(500 // run.length, 2)


def _evaluation_share(run: Run) -> float:
    asked = run["train.eval_every"] != 10_000
    asked |= run["train.eval_episodes"] > _validation_episodes(run)
    return LEAVE if asked else min(max(round(3000 / run.steps, 1), 0.1), 1.0)


def _warmup(run: Run) -> int:
    covering = min(WARMUP_EPISODES * run.length, run.steps // 30)
    share = run.steps // (10 if run.expensive else 2)
    return min(max(run["agent.warmup_steps"], covering), max(share, FIRST_UPDATE))


def _rollout(run: Run) -> int:
    return min(run["agent.rollout_steps"], max(run.steps // 100, FIRST_UPDATE))


def _every_step(run: Run) -> int:
    few = run.steps < SMALL_BUDGET and not run.layout.width("pixels")
    return 1 if few and run["agent.update_every"] in (1, 2) else LEAVE


def _suits_invariant_critic(run: Run) -> bool:
    unsuited = any(run[f"agent.{k}"] for k in ("critic_network", "infer_policies", "action_layer"))
    shared = run["agent.share_parameters"] and run["agent.batch_of"] != "agents"
    return run.central and shared and not unsuited


def _follows_model(run: Run) -> bool:
    return bool(run["agent.horizon"] and run.teams) and run.only_boxes


def _imitators_rate(run: Run) -> float:
    rates = (1e-3, 3e-3) if _follows_model(run) else (1e-4, 3e-4)
    return rates[run.start == "table"]


def _fitting_replay(run: Run) -> int:
    fitting = max(REPLAY_BYTES // run.row_bytes, 1000)
    return LEAVE if run.layout.width("pixels") else min(run["agent.buffer_size"], fitting)


def _encoder(run: Run) -> str:
    planes = (shape for agent in run.agents for shape in agent.observation.planes)
    return "grid" if any(min(shape[1:]) >= 16 for shape in planes) else LEAVE


def discount(progress: Progress, is_game: bool) -> float:
    """gamma=auto."""
    if is_game and not progress.time_limit and progress.steps < 50 * progress.episodes:
        return 0.999
    return 1 - 1 / min(max(0.4 * progress.time_limit or 100, 10), 100)


BUDGET = ("train.steps", "train.max_seconds", "env.max_steps")
TEAMS = ("env.teams*", "teams.*.agent", "teams.*.run", "teams.*.script", "teams.*.pool")
OPPOSED = "two teams or more learn"
EXPENSIVE = "steps are expensive"

SELF_PLAY: dict[str, dict[str, Any]] = {  # by family: what only an opponent that learns calls for
    "maddpg": {
        "agent.self_play": True,
        "agent.epsilon.start": 0.0,
        "agent.epsilon.end": 0.0,
        "agent.discrete_penalty": 0.0,
        "agent.choice_entropy": None,
        "agent.forget": "auto",
    },
    "mappo": {
        "agent.self_play": True,
        "agent.entropy_bonus": 0.0,
        "agent.logit_penalty": 0.01,
        "agent.share_parameters": False,
        "agent.lr_scale.end": 0.1,
        "agent.adam_decay": 0.95,
        "agent.hidden": [128, 128],
        "agent.critic_hidden": [64, 64],
        "agent.gae_lambda": 0.9,
        "agent.rollout_steps": 2048,
        "agent.epochs": 2,
        "agent.minibatches": 2,
    },
}
NO_ENTROPY_TARGET = {
    "agent.choice_entropy": Formula(
        "null, except in MASAC", lambda run: LEAVE if "agent.box_entropy" in run.settings else None
    )
}
MANY_GAMES = {
    "env.num_envs": Formula(
        "up to 32 for episodes of at most 250 steps, or 128 for 50", _game_envs, Stage.PROBE
    )
}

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
        effect="CityLearn -121, against -140. Towers -441, against -450. Inventory loses 1.3%.",
    ),
    Rule(
        "self-play with MADDPG",
        Stage.SETTINGS,
        when=f"{OPPOSED}, with MADDPG or MASAC",
        holds=lambda run: run.opposed and run.family == "maddpg",
        sets=SELF_PLAY["maddpg"]
        | NO_ENTROPY_TARGET
        | MANY_GAMES
        | _where(
            "for discrete actions with no rule or log",
            lambda run: not (run.imitates or run.only_boxes),
            {
                "agent.batch_size": 256,
                "agent.tau": 0.2,
                "agent.policy_delay": 1,
                "agent.actor_lr": 3e-3,
                "agent.critic_lr": 3e-3,
                "agent.update_every": Formula(
                    "1/3,000 of the budget, from 16 to 64",
                    lambda run: min(max(run.steps // 3000, 16), 64),
                ),
            },
        ),
        why="Other exploration than the log barrier's would shift the equilibrium, and since "
        "opponents change, fresh episodes count for more than updates do.",
        follows=(*TEAMS, *BUDGET, "init"),
        effect="Kuhn poker's exploitability is 0.034, against 0.155. That of biased "
        "rock-paper-scissors is 0.51, against 4.3.",
    ),
    Rule(
        "self-play with MAPPO",
        Stage.SETTINGS,
        when=f"{OPPOSED}, with MAPPO",
        holds=lambda run: run.opposed and run.family == "mappo",
        sets=SELF_PLAY["mappo"] | MANY_GAMES,
        why="The log barrier explores, and rare positions must be learned as well as common ones.",
        follows=(*TEAMS, *BUDGET),
        effect="Kuhn poker's exploitability is 0.050, against 0.222. That of biased "
        "rock-paper-scissors is 5.6, against 44.",
    ),
    Rule(
        "a start from a rule or a log",
        Stage.SETTINGS,
        when="`init` is a script or a table, with MADDPG, MASAC or MASVG",
        holds=lambda run: run.imitates and run.family == "maddpg",
        sets={
            "agent.actor_lr": Formula(
                "0.0001 for a script and 0.0003 for a table; ten times that with a model",
                _imitators_rate,
            ),
            "agent.critic_lr": 1e-3,
            **NO_ENTROPY_TARGET,
            "agent.discrete_penalty": 1e-3,
            "agent.noise.start": 0.4,
            "agent.noise.end": 0.25,
        }
        | _where("with a model", _follows_model, {"agent.team_reward": True}),
        why="What is left to gain is small, so actors move slowly and explore widely. Selfish "
        "agents can end below a rule that serves them all.",
        follows=["init", "agent.horizon"],
        effect="Towers -441, against -452. Cooling -8.71, against -8.73. Traffic loses 0.4%.",
    ),
    Rule(
        "cheap steps",
        Stage.PROBE,
        when=f"the budget is over {LONG_RUN:,} steps, the algorithm is MAPPO, or a batched "
        "simulator gives torch tensors and `init` is no rule or log",
        holds=lambda run: run.steps > LONG_RUN or run.family == "mappo" or run.batched,
        sets={
            "train.steps": Formula(
                "2 million in a torch simulator", lambda run: 2 * 10**6 if run.batched else LEAVE
            ),
            "env.num_envs": Formula(
                f"up to {BATCHED_ENVS[0]} in a torch simulator; with MAPPO, {BATCHED_ENVS[1]} "
                f"there and {ON_POLICY_ENVS} elsewhere; if each gets {STEPS_AN_ENV:,} steps and "
                f"{FEW_EPISODES} episodes",
                _more_envs,
            ),
        }
        | _interval("train.log_every", 200, 20)
        | _interval("train.eval_every", 40, 300)
        | _where(
            "in a torch simulator",
            lambda run: run.batched,
            {"train.eval_episodes": 32, "agent.epochs": 2, "agent.minibatches": 8}
            | {"agent.n_step": "auto", "agent.noise.start": 0.4, "agent.logit_penalty": 5e-5}
            | _for_each_env("agent.update_every", 0.125)
            | _for_each_env("agent.warmup_steps", 20)
            | _for_each_env("agent.rollout_steps", 16),
        )
        | _where(
            "in one with no images",
            lambda run: run.batched and not run.layout.width("pixels"),
            _for_each_env("agent.buffer_size", 2000),
        ),
        why="Such a simulator steps hundreds of environments in little more time than one. Its "
        "steps are then fresh enough for longer returns, and cheap enough for bolder play. MAPPO "
        "needs many steps and few updates. A long run needs no more records than others.",
        effect="After 15 s, VMAS balance has 40, against 15. With MAPPO, Foraging gets as far in "
        "13% less time, but LunarLander has 15 after 15 s, against 35.",
        follows=(*BUDGET, "env.num_envs", "env.isolated", "init"),
    ),
    Rule(
        "costly environments",
        Stage.PROBE,
        when=f"{EXPENSIVE}, each environment has its own process, one would not finish two "
        f"episodes, or over {AGENTS_AT_ONCE} agents act, or 8 times as many in a torch simulator",
        holds=lambda run: _fewer_envs(run) is not LEAVE,
        sets={
            "env.num_envs": Formula(
                "2 in the first two cases, and as few as the others need, but at least "
                "`env.workers`",
                _fewer_envs,
            )
        },
        why="The ends of episodes must be seen, and processes take time and memory.",
        follows=(*BUDGET, "env.isolated", "env.workers"),
        effect="Pendulum and Inventory score no better. It bounds the processes and the memory.",
    ),
    Rule(
        "expensive steps",
        Stage.PROBE,
        when=EXPENSIVE,
        holds=lambda run: run.expensive,
        sets={
            "train.eval_episodes": Formula("those in 500 steps, at least 2", _validation_episodes),
            "train.eval_share": Formula(
                "3,000 / the budget, from 0.1 to 1, unless you ask for another interval or more "
                "episodes",
                _evaluation_share,
            ),
        }
        | _where(
            f"under {SMALL_BUDGET:,} steps",
            lambda run: run.steps < SMALL_BUDGET,
            {"train.log_every": 100},
        ),
        why="Evaluation would take longer than training.",
        follows=(*BUDGET, "train.eval_every", "train.eval_episodes"),
        effect="CityLearn's 2,000 steps take 41 s, against 83. Inventory takes 3.6 s, against 5.6.",
    ),
    Rule(
        "a global state",
        Stage.PROBE,
        when="the environment follows SMAC's convention, and `init` is no table",
        holds=lambda run: run.probe.own_state and run.start != "table",
        sets={"agent.critic_state": True},
        why="Its state holds what no observation does.",
        effect="With agents that see only their own joints, HalfCheetah has 4,516, against 1,167. "
        "Hopper is unchanged.",
        follows=["init"],
    ),
    Rule(
        "the start of learning",
        Stage.SPACES,
        when="the budget leaves few updates, or episodes are long",
        holds=lambda run: run.plays,
        sets={
            "agent.warmup_steps": Formula(
                f"raised to the steps of {WARMUP_EPISODES} episodes, up to 1/30 of the budget; cut "
                f"to 1/2 of it, or 1/10 if steps are expensive, but not below {FIRST_UPDATE}",
                _warmup,
            ),
            "agent.rollout_steps": Formula(
                f"cut to 1/100 of the budget, but not below {FIRST_UPDATE}", _rollout
            ),
            "agent.update_every": Formula(
                f"1 in place of 2 under {SMALL_BUDGET:,} steps, with no images", _every_step
            ),
        },
        why="A short run must learn too. Actors that start before much of an episode has been "
        "seen settle on the first trick that pays.",
        follows=BUDGET,
        effect="CartPole with MAPPO 500, against 130. Pendulum is unchanged. Without it, a run "
        "that is shorter than the warm-up makes no update. HalfCheetah 8,826, against 2,094 on "
        "its back.",
    ),
    Rule(
        "a large team",
        Stage.SPACES,
        when=f"{LARGE_TEAM} or more teammates have the same spaces, or `env.max_agents` is set",
        holds=lambda run: run.largest_group >= LARGE_TEAM or run["env.max_agents"],
        sets={
            "agent.share_parameters": True,
            "agent.agent_id": Formula(
                "false with `env.max_agents`", lambda run: False if run["env.max_agents"] else LEAVE
            ),
            "agent.batch_size": Formula(
                f"{AGENTS_AT_ONCE} / their number, at least 8",
                lambda run: max(AGENTS_AT_ONCE // run.largest_group, 8),
            ),
        }
        | _where(
            "if the other keys allow",
            _suits_invariant_critic,
            {
                "agent.critic": Formula(
                    "options for `Discrete` actions with MADDPG or MASAC, and else invariant",
                    lambda run: (
                        "options" if run.family == "maddpg" and run.only_discrete else "invariant"
                    ),
                )
            },
        )
        | _where(
            "for `Discrete` actions and a centralised critic",
            lambda run: run.central and run.only_discrete,
            {"agent.epsilon.start": 1.0, "agent.epsilon.end": 0.05, "agent.epsilon.unit": "run"},
        ),
        why="A critic that reads everyone side by side grows with the square of their number. In "
        "a crowd, agents that stop trying an action early never learn when it pays.",
        follows=(
            *(*TEAMS, "env.max_agents"),
            *("agent.critic_scope", "agent.mixer", "agent.share_parameters", "agent.batch_of"),
            *("agent.critic_network", "agent.infer_policies", "agent.action_layer"),
        ),
        effect="After 20 s, Reacher has 38, against 23, and 12 agents on spread -66, against -72.",
    ),
    Rule(
        "wide observations",
        Stage.SPACES,
        when="a replay with no images would take over 1 GB, or an observation has wide planes",
        holds=lambda run: True,
        sets={
            "agent.buffer_size": Formula("what 1 GB holds", _fitting_replay),
            "agent.encoder": Formula("grid, for planes of 16 cells a side or more", _encoder),
        },
        why="The replay must fit in memory, and a flat network is slow to learn a wide grid.",
        follows=TEAMS,
    ),
    Rule(
        "the episodes' length",
        Stage.TRAINING,
        when="`agent.gamma=auto`",
        sets={
            "agent.gamma": Formula(
                "a horizon 1 / (1 - gamma) of 40% of the time limit, from 10 to 100 steps; 0.99 "
                "until an episode reaches that limit; 0.999 in self-play with no time limit and no "
                "curiosity, if episodes take under 50 steps"
            )
        },
        why="A long horizon is slow to learn, but a discount changes a game's equilibrium.",
        effect="Spread -18.3, against -18.8 with 0.99. Cooling -8.94, against -9.07.",
    ),
    Rule(
        "new actors",
        Stage.TRAINING,
        when="`agent.logit_penalty=auto`",
        sets={
            "agent.logit_penalty": Formula(
                "falls from 0.01 to 0.0005, where it starts after a rule or a log"
            )
        },
        why="Early actors stay off the bounds, and late ones can reach them.",
        effect="Tennis 2.36, against 0.20 with 0.0005 throughout. LunarLander is unchanged, and "
        "HalfCheetah starts later: 359 after 25,000 steps, against 1,359.",
    ),
    Rule(
        "episodes that end early",
        Stage.TRAINING,
        when="`agent.climbs=auto`",
        sets={"agent.climbs": Formula("the twins' mean, and the lower once lengths vary")},
        why="Caution keeps a robot from actions that fell it. It also holds back a Box that "
        "changes the value by little.",
        effect="On two tuning seeds, the mean alone leaves Ant at 898 and 1,213 after 120,000 of "
        "its steps, where the lower has over 2,300. The lower alone leaves Batteries at 77% and "
        "81% of its rule's gain, where the mean has 98%. HalfCheetah, Towers and Cooling are "
        "level.",
    ),
    Rule(
        "late rewards",
        Stage.TRAINING,
        when="`agent.n_step=shortest`",
        sets={"agent.n_step": Formula("1, or d + 1 if rewards come d steps late")},
        why="One-step returns cannot credit a delay that the observation hides.",
        effect="A task that pays four steps late scores 12.8, against 8.6. Nine is no better.",
    ),
    Rule(
        "rewards that never differ",
        Stage.TRAINING,
        when="`agent.random_warmup=auto`, with `reward_scale=auto`, no curiosity and no `init`",
        sets={
            "agent.random_warmup": Formula(
                "play stays random, with held actions, until two returns differ"
            )
        },
        why="Until then there is nothing to learn, and fresh random actions cancel.",
        effect="MountainCar -101, against -196. Acrobot -88, against -500. MountainCarContinuous "
        "stays unsolved either way.",
    ),
]
