"""From settings and an environment to an algorithm or a fixed behaviour for each team."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch

from maddpg.acting.exploration import Explorer, OnPolicy
from maddpg.acting.policy import Policy
from maddpg.acting.policy_mapping import Player
from maddpg.core.code import names_table
from maddpg.core.errors import EnvError, MaddpgError, refuse_if
from maddpg.core.schedules import Progress
from maddpg.core.spaces.layout import Layout
from maddpg.core.user_code import blame
from maddpg.data.moments import Moments
from maddpg.data.replay import EXPERT_ACTIONS, Replay, table_spec
from maddpg.envs.episodes import Stream, blank_rows, check_shapes, derive
from maddpg.envs.factory import blame_env
from maddpg.envs.protocol import BatchedEnv, Observation
from maddpg.envs.scenarios import training_ids
from maddpg.envs.teams import Score, find_teams
from maddpg.learning.algorithm import Algorithm
from maddpg.learning.context import Context
from maddpg.networks.devices import choose_device, free_memory
from maddpg.networks.network import seeded_by
from maddpg.settings.config import Config
from maddpg.settings.teams import team_settings
from maddpg.training.collector import Collector
from maddpg.training.players import Players
from maddpg.training.pretraining import STAGE, Pretraining
from maddpg.training.start import Expert, find_expert, needs_no_simulator, take_over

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
        """One step in every environment. Gives the (episodes, agents) returns of those ended."""
        if not self.collector.chosen[0]:
            self.settle()
        trajectory, finished = self.collector.collect()
        for transition in trajectory:
            self.context.moments.observe(transition.observation)
        self.context.replay.add(trajectory)
        for algorithm in self.algorithms.values():
            with _blame(algorithm, "observe()"):
                for add_on in algorithm.each_add_on:
                    add_on.observe(trajectory)
                if not self.collector.demonstration:
                    algorithm.observe(trajectory)
        return finished

    def learn(self, overlap: bool = True) -> None:
        """With `overlap`, the updates may still be running when this returns."""
        context, algorithms = self.context, self.algorithms.values()
        # A script could fail between a round's sample and its updates, where no resume can begin.
        scripted = self.collector.rule or not all(x.predictable for x in context.behaviours)
        willing = all(getattr(each.settings, "overlap", False) for each in algorithms)
        overlaps = overlap and willing and self.can_play and not scripted
        if overlaps:
            self.collector.start_episodes()
        context.before_updates = self.collector.choose if overlaps else lambda: None
        context.plays_meanwhile = overlaps and not self.rivals  # who would read its actors
        for algorithm in algorithms:
            with _blame(algorithm, "The update"):
                algorithm.learn()
        for behaviour in self.context.behaviours:
            behaviour.catch_up(self.context.progress)

    def settle(self) -> None:
        for algorithm in self.algorithms.values():
            with _blame(algorithm, "The update"):
                algorithm.settle()

    def after_validation(self, scores: np.ndarray, costs: dict[str, float]) -> None:
        if self.pretraining:
            self.pretraining.watch(scores)
        with _blame(algorithm := self.algorithms[self.scored_team], "after_validation()"):
            for add_on in algorithm.each_add_on:
                add_on.after_validation(costs)

    def ask(self, method: str) -> dict[str, Any]:
        """What this method of each team's algorithm gives, with that of its add-ons."""
        self.settle()
        answers = {}
        for team, algorithm in self.algorithms.items():
            with _blame(algorithm, f"{method}()"):
                answers[team] = getattr(algorithm, method)()
        return answers

    def policy(self, env: Mapping[str, Any]) -> Policy:
        groups = [*self.ask("policy").values(), *(x.policy() for x in self.context.behaviours)]
        return Policy([actor for group in groups for actor in group], self.context.teams, env)

    def state(self) -> dict[str, Any]:
        """All but the replay, whose size is known only once this is restored."""
        context = self.context
        return {
            "algorithms": self.ask("state"),
            "behaviours": self.collector.joint_behaviour.state(),
            "collector": self.collector.state(),
            "moments": context.moments.sums,
            "generator": context.generator,
            "global_generator": {g.device.type: g for g in global_generators(context.device)},
            "rng": context.rng,
            "written": context.replay.written,
            STAGE: self.pretraining and self.pretraining.stage,
        }


def _blame(algorithm: Algorithm, what: str) -> AbstractContextManager[None]:
    return blame(f"{what} of {type(algorithm).__qualname__}", MaddpgError)


def global_generators(device: torch.device) -> list[torch.Generator]:
    """Those that dropout, and anything random in a user's module, use."""
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]


def wants_state(config: Config) -> bool:
    teams = (team_settings(config, team) for team in (None, *config.teams))
    return any(team.settings.needs_state() for team in teams)


def first_observation(env: BatchedEnv, layout: Layout, config: Config) -> Observation | None:
    """An example that shows which arrays the environment gives. None, if it need not and cannot."""
    envs, scenarios = np.arange(env.num_envs), config.env.scenarios
    bare = scenarios.has_options and not scenarios.train
    try:
        with blame_env(
            "in reset()" + ", with no options since env.scenarios.train is empty" * bare
        ):
            ids = training_ids(scenarios, config.seed, envs, env.consecutive_seeds)
            example = env.reset(envs, ids)
    except EnvError as error:
        if needs_no_simulator(config, error):
            return None
        raise
    check_shapes(layout, example, env.num_envs)
    refuse_if(
        wants_state(config) and example.state is None,
        f"agent.critic_state=true, but {config.env.id} gives no state of its own.",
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
    players = Players(config, teams, kept_copy)
    device, device_choice, threads = _hardware(config, layout, players)
    own, *rivals = learning = players.learning
    payers = layout.columns("agents", teams[own])
    refuse_if(
        names_table(config.init) and wants_state(config),
        "agent.critic_state=true needs state(), which a table of steps does not hold.",
    )
    refuse_if(
        names_table(config.init) and config.env.max_agents,
        "A table of steps holds one life for each agent in an episode, so it cannot go with "
        "env.max_agents. Start from a rule or a policy.",
    )
    expert = find_expert(config, layout, players.agents_of(*learning), payers, saved)
    seen = first_observation(env, layout, config)
    example = seen or blank_rows(layout, env.num_envs)
    context = _context(config, layout, teams, device, example, players, expert)

    algorithms = {}
    for team, plan in learning.items():
        seeded = seeded_by(context.initializer.clone_state())  # for a user's plain modules
        with blame(f"Building {plan.algorithm.__name__}", MaddpgError), seeded:
            algorithms[team] = plan.algorithm(plan.settings, players.members[team], context)
        if config.init is not None and saved is None and not expert:
            take_over(config, algorithms[team])
        for behaviour in algorithms[team].behaviours():
            context.behaviours.append(behaviour)
            if isinstance(behaviour, Explorer | OnPolicy):
                behaviour.play.is_compiled = algorithms[team].engine.compiles_play
    context.behaviours += players.behaviours(algorithms, context)

    rule = expert.rule if expert else None
    collector = Collector(env, config, context, example, payers, rule)
    pretraining = Pretraining([*algorithms.values()], collector, expert.log) if expert else None
    random = players.agents_of(*rivals) if config.train.eval_opponent == "random" else []
    return Assembly(
        context,
        collector,
        algorithms,
        own,
        Score(config.env, layout.names, own),
        players.frozen,
        players.fixed | dict.fromkeys(random),
        players.agents_of(*rivals, *players.pools),
        threads,
        device_choice,
        pretraining,
        can_play=seen is not None,
    )


def _hardware(config: Config, layout: Layout, players: Players) -> tuple[torch.device, str, int]:
    """The device, the same with its reason, and the threads. What cannot fit is refused."""
    costs = []
    for team, plan in players.learning.items():
        plan.settings.check(config.env.num_envs)
        costs.append(plan.settings.cost(layout, players.members[team]))
    needed, work = np.sum(costs, 0)
    device, reason = choose_device(config.device, work)
    if config.env.workers_on == "ray" and not config.env.workers:
        raise MaddpgError("env.workers_on=ray needs env.workers, the number of Ray actors.")
    if needed > (free := free_memory(device)):
        raise MaddpgError(
            f"agent.hidden={config.agent.get('hidden')} needs over {needed / 1e9:,.0f} GB for "
            f"{len(layout.names)} agents who observe {layout.width('features'):,} numbers, and "
            f"{free / 1e9:.0f} GB are free. Use smaller layers or batches, or for a large team "
            "agent.critic=invariant agent.share_parameters=true."
        )
    cores = min(torch.get_num_threads(), psutil.cpu_count(logical=False) or 1, MAX_THREADS)
    threads = np.clip(max(cost.work for cost in costs) // WORK_PER_THREAD, 1, cores)
    return device, f"{device} ({reason})", int(threads)


def _context(
    config: Config,
    layout: Layout,
    teams: dict[str, list[str]],
    device: torch.device,
    example: Observation,
    players: Players,
    expert: Expert | None,
) -> Context:
    learning = players.learning
    spec = table_spec(layout, example, config.env.frame_stack, players.have_ensembles())
    if not wants_state(config):
        spec.pop("state", None)
    shape = len(example.acting), config.env.frame_stack
    capacity = max(plan.settings.replay_size(*shape) for plan in learning.values())
    if expert:  # a log has room of its own, and a rule's steps need only to fit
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
        limits=config.env.limits,
        limited=players.members[next(iter(learning))] if config.env.limits else (),
        entities=config.env.entities,
    )
