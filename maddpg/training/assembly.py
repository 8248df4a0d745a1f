"""From settings and an environment to an algorithm or a fixed behaviour for each team."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch

from maddpg.acting.behaviour import Behaviour, LineUp
from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import Player, behaviours_of
from maddpg.acting.pool import Pool
from maddpg.core.code import names_table
from maddpg.core.errors import EnvError, MaddpgError, refuse_if, suggest
from maddpg.core.schedules import Progress
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import blame, name_of, resolve
from maddpg.data.moments import Moments
from maddpg.data.replay import EXPERT_ACTIONS, Replay, table_spec
from maddpg.envs.costs import Meter
from maddpg.envs.episodes import Stream, blank_rows, check_shapes, derive
from maddpg.envs.factory import blame_env
from maddpg.envs.protocol import BatchedEnv, Observation
from maddpg.envs.scenarios import episode_ids
from maddpg.envs.teams import Score, find_teams
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.context import Context
from maddpg.networks.devices import choose_device, free_memory
from maddpg.settings.config import Config
from maddpg.settings.teams import Team, actor_networks, team_settings
from maddpg.training.collector import Collector
from maddpg.training.pretraining import Pretraining
from maddpg.training.start import Expert, find_expert, take_over

WORK_PER_THREAD = 1e8  # multiplications in an update's forward pass that repay one more thread
MAX_THREADS = 8


@dataclass
class Assembly:
    context: Context
    collector: Collector
    algorithms: dict[str, Algorithm]  # by team
    scored_team: str  # the first that learns
    score: Score  # of that team
    frozen: dict[str, Policy]  # by team
    opponents: dict[str, Player]  # by agent: who plays for it in evaluation, if not the policy
    rivals: list[str]  # the agents of other teams that learn, or are pools
    threads: int  # that its updates can use
    device_choice: str
    pretraining: Pretraining | None
    can_play: bool  # the environment has more than spaces

    def step(self) -> np.ndarray:
        """One step in every copy. Gives the (episodes, agents) returns of those that it ended."""
        trajectory, finished = self.collector.collect()
        for transition in trajectory:
            self.context.moments.observe(transition.observation)
        self.context.replay.add(trajectory)
        for algorithm in self.algorithms.values():
            for add_on in algorithm.each_add_on:
                add_on.observe(trajectory)
            if not self.collector.lesson:
                algorithm.observe(trajectory)
        return finished

    def learn(self) -> None:
        for algorithm in self.algorithms.values():
            with blame(f"The update of {name_of(type(algorithm)).rpartition(':')[2]}", MaddpgError):
                algorithm.learn()
        for behaviour in self.context.behaviours:
            behaviour.catch_up(self.context.progress)

    def policy(self, env: Mapping[str, Any]) -> Policy:
        sources: list[Algorithm | Behaviour] = [*self.algorithms.values(), *self.context.behaviours]
        return Policy(
            [actor for each in sources for actor in each.policy()], self.context.teams, env
        )

    def state(self) -> dict[str, Any]:
        """All but the replay, whose size is known only once this is restored."""
        context = self.context
        return {
            "algorithms": {team: each.state() for team, each in self.algorithms.items()},
            "behaviours": self.collector.line_up.state(),
            "collector": self.collector.state(),
            "moments": context.moments.sums,
            "generator": context.generator,
            "global_generator": {g.device.type: g for g in global_generators(context.device)},
            "rng": context.rng,
            "written": context.replay.written,
            "apprenticeship": self.pretraining and self.pretraining.stage,
        }


def global_generators(device: torch.device) -> list[torch.Generator]:
    """Those that dropout, and anything random in a user's module, draw from."""
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def wants_state(config: Config) -> bool:
    teams = (team_settings(config, team) for team in (None, *config.teams))
    return any(team.settings.needs_state() for team in teams)


def needs_no_simulator(config: Config, error: EnvError) -> bool:
    """Whether `error` says that there is none, to a run that learns from a table alone."""
    alone = names_table(config.init) and not config.train.steps
    return alone and NotImplementedError.__name__ in str(error)  # a worker passes on only text


def first_observation(env: BatchedEnv, layout: Layout, config: Config) -> Observation | None:
    """An example that shows which arrays the environment gives. None, if it need not and cannot."""
    copies = np.arange(env.num_envs)
    try:
        with blame_env("in reset()"):
            example = env.reset(
                copies, episode_ids(config.env.scenarios, config.seed, "train", copies)
            )
    except EnvError as error:
        if needs_no_simulator(config, error):
            return None
        raise
    check_shapes(layout, example, env.num_envs)
    if wants_state(config) and example.state is None:
        raise MaddpgError(
            f"agent.critic_state=true, but {config.env.id} gives no state of its own."
        )
    return example


def assemble(
    config: Config,
    env: BatchedEnv,
    kept_copy: Callable[[str], Any] = lambda team: None,
    saved: Mapping[str, Any] | None = None,
) -> Assembly:
    """`kept_copy` gives the folder of a frozen team's policy, if the run has its own copy.

    `saved` holds the plain values of the checkpoint that the run goes on from.
    """
    layout = Layout.of(env)
    teams = find_teams(config.env, layout.names)
    members, plans = _divide(config, teams)
    learning = {team: plan for team, plan in plans.items() if plan.seat.learns}
    for plan in learning.values():
        plan.settings.check(env.num_envs)
    costs = [plan.settings.cost(layout, members[team]) for team, plan in learning.items()]
    memory, work = np.sum(costs, 0)
    device, reason = choose_device(config.device, work)
    _check_room(memory, device, layout, config)

    networks = actor_networks(config)
    frozen = {
        team: Policy.load(kept_copy(team) or plan.seat.run, networks)
        for team, plan in plans.items()
        if plan.seat.run
    }
    opponents: dict[str, Player] = {}  # a pool's seats get random play, which never changes
    for team, (seat, *_) in plans.items():
        if not seat.learns:
            script = None if seat.script is None else resolve(seat.script, f"teams.{team}.script")
            opponents |= dict.fromkeys(members[team], frozen.get(team, script))
    pools = {team: plan.seat for team, plan in plans.items() if plan.seat.pool is not None}

    own, *rivals = learning
    payers = layout.columns("agents", teams[own])
    learners = [name for team in learning for name in members[team]]
    logged = None if saved is None else saved.get("apprenticeship", {}).get("logged", 0)
    refuse_if(
        names_table(config.init) and wants_state(config),
        "agent.critic_state=true needs state(), which a table of steps does not hold.",
    )
    expert = find_expert(config, layout, learners, payers, logged)
    example = first_observation(env, layout, config)
    can_play = example is not None
    example = example or blank_rows(layout, env.num_envs)
    ensembles = (
        bool(pools)
        or any(plan.settings.ensemble > 1 for plan in learning.values())
        or any(a.architecture.ensemble > 1 for p in frozen.values() for a in p._actors)
    )
    context = _context(config, layout, teams, device, example, ensembles, learning, expert)
    if config.env.limits:
        context.limits, context.limited = config.env.limits, members[own]
    algorithms = {}
    for team, plan in learning.items():
        with blame(f"Building {plan.algorithm.__name__}", MaddpgError):
            algorithms[team] = plan.algorithm(plan.settings, members[team], context)
        if config.init is not None and saved is None and not expert:
            take_over(config.init, networks, algorithms[team])
        context.behaviours += algorithms[team].behaviours()
    pooled = {name for team in pools for name in members[team]}
    fixed = {name: player for name, player in opponents.items() if name not in pooled}
    context.behaviours += behaviours_of(fixed, layout, context.generator, device)
    for team, seat in pools.items():
        context.behaviours += _pools(team, members[team], seat, algorithms, context)

    line_up = LineUp(context.behaviours, layout, env.num_envs, device)
    meter = Meter(config.env.limits, payers)
    rule = expert.rule if expert else None
    collector = Collector(
        env,
        line_up,
        example,
        context.progress,
        config.seed,
        config.env.scenarios,
        ensembles,
        meter,
        rule,
    )
    pretraining = None
    if expert:
        pretraining = Pretraining([*algorithms.values()], collector)
        if expert.log:
            firsts = np.roll(expert.log.last, 1)
            seen = {k: x[firsts] for k, x in vars(expert.log.observation).items() if x is not None}
            collector.logged_starts.add(Observation(**seen))
            pretraining.read(expert.log)
    score = Score(config.env, layout.names, own)
    if config.train.eval_opponent == "random":
        opponents |= {name: None for team in rivals for name in members[team]}
    cores = min(torch.get_num_threads(), psutil.cpu_count(logical=False) or 1, MAX_THREADS)
    threads = int(np.clip(max(cost.work for cost in costs) // WORK_PER_THREAD, 1, cores))
    choice = f"{device} ({reason})"
    return Assembly(
        context,
        collector,
        algorithms,
        own,
        score,
        frozen,
        opponents,
        [name for team in (*rivals, *pools) for name in members[team]],
        threads,
        choice,
        pretraining,
        can_play,
    )


def _divide(
    config: Config, teams: Mapping[str, list[str]]
) -> tuple[dict[str, list[str]], dict[str, Team]]:
    """Each team's agents, less any that `teams.AGENT` hands to another player, and its plan."""
    agents = [name for names in teams.values() for name in names]
    apart = [name for name in config.teams if name not in teams]
    for name in (name for name in apart if name not in agents):
        hint = suggest(name, [*teams, *agents])
        raise MaddpgError(f"teams.{name} is not a team in env.teams, nor an agent. {hint}")
    members = {team: [name for name in names if name not in apart] for team, names in teams.items()}
    members = {team: names for team, names in members.items() if names} | {n: [n] for n in apart}
    plans = {team: team_settings(config, team) for team in members}
    for name in (name for name in apart if plans[name].seat.learns):
        raise MaddpgError(
            f"teams.{name} names one agent, so it takes script=, run= or agent=random. To give it "
            "settings of its own, make it a team in env.teams."
        )
    if not any(plan.seat.learns for plan in plans.values()):
        raise MaddpgError(
            "No team learns: each is frozen, scripted, random or a pool. Use evaluate instead."
        )
    return members, plans


def _check_room(needed: float, device: torch.device, layout: Layout, config: Config) -> None:
    if config.env.workers_on == "ray" and not config.env.workers:
        raise MaddpgError("env.workers_on=ray needs env.workers, the number of Ray actors.")
    if needed > (free := free_memory(device)):
        raise MaddpgError(
            f"agent.hidden={config.agent.get('hidden')} needs over {needed / 1e9:,.0f} GB for "
            f"{len(layout.names)} agents who observe {layout.width('features'):,} numbers, and "
            f"{free / 1e9:.0f} GB are free. Use smaller layers or batches, or for a large team "
            "agent.critic=invariant agent.share_parameters=true."
        )


def _context(
    config: Config,
    layout: Layout,
    teams: dict[str, list[str]],
    device: torch.device,
    example: Observation,
    ensembles: bool,
    learning: Mapping[str, Team],
    expert: Expert | None,
) -> Context:
    spec = table_spec(layout, example, config.env.frame_stack, ensembles)
    if not wants_state(config):
        spec.pop("state", None)
    shape = len(example.acting), config.env.frame_stack
    capacity = max(plan.settings.replay_size(*shape) for plan in learning.values())
    if expert:  # a log has room of its own, and a lesson needs only to fit
        spec[EXPERT_ACTIONS] = spec["actions"]
        capacity = max(capacity, expert.rows) if expert.rule else capacity + expert.rows
    return Context(
        layout,
        teams,
        device,
        Progress(),
        Moments(layout, spec["state"][0] if "state" in spec else 0),
        Replay(layout, spec, capacity, *shape, device, len(config.env.limits)),
        initializer=torch.Generator().manual_seed(derive(config.seed, Stream.PARAMETERS)),
        generator=torch.Generator(device).manual_seed(derive(config.seed, Stream.NOISE)),
        rng=np.random.default_rng(derive(config.seed, Stream.SAMPLING)),
        learning_groups=sum(len(layout.groups(teams.get(team, ()))) for team in learning),
        warm_start=config.init is not None,
        imitates=expert is not None,
        train=config.train,
        entities=config.env.entities,
    )


def _pools(
    team: str, names: list[str], seat: Any, algorithms: Mapping[str, Algorithm], context: Context
) -> list[Pool]:
    if seat.pool not in algorithms:
        raise MaddpgError(
            f"teams.{team}.pool must name a team that learns: {', '.join(algorithms)}."
        )
    layout, sources = context.layout, algorithms[seat.pool].actors
    groups = layout.groups(names)
    if len(groups) != len(sources) or not all(
        len(group) == len(actor.agents) and layout[group[0]].same_spaces(actor.agents[0])
        for group, actor in zip(groups, sources, strict=False)
    ):
        raise MaddpgError("A pool needs two teams with the same number of agents and spaces.")
    keys = {"size": seat.pool_size, "every": seat.pool_every, "random_share": seat.pool_random}
    return [
        Pool(algorithms[seat.pool], index, group, layout, context.generator, context.rng, **keys)
        for index, group in enumerate(groups)
    ]
