"""From settings and an environment to a replay and a player for each team."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import psutil
import torch

from maddpg.acting.players import Player, Pool
from maddpg.acting.policy import Policy, seat
from maddpg.algorithms.dqn import Dqn
from maddpg.algorithms.learner import Learner, World
from maddpg.algorithms.maddpg import Maddpg
from maddpg.core.errors import MaddpgError, suggest
from maddpg.core.spaces.layout import Layout
from maddpg.data.moments import Moments
from maddpg.data.replay import Replay, table_spec
from maddpg.envs.episodes import Stream, check_shapes, derive, episode_seeds
from maddpg.envs.factory import blame_env
from maddpg.envs.protocol import BatchedEnv, Observation
from maddpg.envs.teams import Score, find_teams
from maddpg.runs.config import AgentConfig, Config, TeamConfig
from maddpg.runs.presets import team_settings
from maddpg.training.collector import Collector

WORK_PER_THREAD = 5e7  # parameters times batch size that repay one more thread
MAX_THREADS = 8


@dataclass
class Assembly:
    world: World
    collector: Collector
    teams: dict[str, list[str]]
    learners: list[Learner]
    score: Score  # of the first team that learns
    frozen: dict[str, Policy]

    def useful_threads(self) -> int:
        """Small networks run fastest on one thread."""
        work = max(
            learner.config.batch_size * sum(o.weights.flat.numel() for o in learner.optimizers)
            for learner in self.learners
        )
        cores = min(torch.get_num_threads(), psutil.cpu_count(logical=False) or 1, MAX_THREADS)
        return int(np.clip(work // WORK_PER_THREAD, 1, cores))


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise MaddpgError(f"device={name}, but torch sees {count} GPUs. Use device=cpu or auto.")
    return device


def wants_state(config: Config) -> bool:
    settings = [team_settings(config, team)[1] for team in config.teams]
    return any(agent.critic_state for agent in (config.agent, *settings))


def first_observation(env: BatchedEnv, layout: Layout, config: Config) -> Observation:
    """An example that shows which arrays the environment gives."""
    copies = np.arange(env.num_envs)
    with blame_env("in reset()"):
        example = env.reset(copies, episode_seeds(config.seed, Stream.TRAINING, copies))
    check_shapes(layout, example, env.num_envs)
    if wants_state(config) and example.state is None:
        raise MaddpgError(
            f"agent.critic_state=true, but {config.env.id} gives no state of its own."
        )
    return example


def assemble(
    config: Config,
    env: BatchedEnv,
    load_frozen: Callable[[str, str], Policy] = lambda team, path: Policy.load(path),
) -> Assembly:
    device, layout = pick_device(config.device), Layout.of(env)
    teams = find_teams(config.env, layout.names)
    for team in config.teams.keys() - teams.keys():
        raise MaddpgError(f"teams.{team} is not a team in env.teams. {suggest(team, teams)}")
    settings = {team: team_settings(config, team) for team in teams}
    learning = {team: agent for team, (source, agent) in settings.items() if _learns(source)}
    if not learning:
        raise MaddpgError("No team learns: each is frozen, random or a pool. Use evaluate instead.")
    for agent in learning.values():
        _check_combination(agent, env.num_envs)
        _check_size(agent, layout)
    if config.train.cuda_graph and device.type != "cuda":
        raise MaddpgError("train.cuda_graph=true needs a GPU.")
    frozen = {team: load_frozen(team, s.run) for team, (s, _) in settings.items() if s.run}
    fixed = {
        team: seat(frozen.get(team), teams[team], layout, device)
        for team, (source, _) in settings.items()
        if source.run or source.agent == "random"
    }

    example = first_observation(env, layout, config)
    tickets = (
        any(agent.ensemble > 1 for agent in learning.values())
        or any(source.pool for source, _ in settings.values())
        or any(actor.shape.ensemble > 1 for actors in fixed.values() for actor in actors)
    )
    spec = table_spec(layout, example, config.env.frame_stack, tickets)
    if not wants_state(config):
        spec.pop("state", None)
    capacity = max(agent.buffer_size for agent in learning.values())
    world = World(
        layout,
        Replay(layout, spec, capacity, config.env.frame_stack, device),
        Moments(layout, spec["state"][0] if "state" in spec else 0),
        env.num_envs,
        initializer=torch.Generator().manual_seed(derive(config.seed, Stream.WEIGHTS)),
        generator=torch.Generator(device).manual_seed(derive(config.seed, Stream.NOISE)),
        rng=np.random.default_rng(derive(config.seed, Stream.SAMPLING)),
        cuda_graph=config.train.cuda_graph,
    )

    learners: dict[str, Learner] = {
        team: (Dqn if agent.algorithm == "dqn" else Maddpg)(agent, teams[team], world)
        for team, agent in learning.items()
    }
    world.players += learners.values()
    world.players += [Player(actors, layout, world.generator) for actors in fixed.values()]
    for team, (source, _) in settings.items():
        if source.pool is not None:
            if source.pool not in learners:
                raise MaddpgError(
                    f"teams.{team}.pool must name a team that learns: {', '.join(learners)}."
                )
            world.players.append(
                Pool(learners[source.pool], teams[team], layout, source, world.rng)
            )
    collector = Collector(env, world, example, config.seed)
    score = Score(config.env, layout.names, next(iter(learners)))
    return Assembly(world, collector, teams, list(learners.values()), score, frozen)


def _learns(source: TeamConfig) -> bool:
    return source.run is None and source.pool is None and source.agent != "random"


def _check_combination(agent: AgentConfig, num_envs: int) -> None:
    layers = len(agent.critic_hidden or agent.hidden)
    invariant = agent.critic == "invariant" and agent.algorithm == "maddpg"
    for broken, message in (
        (
            not (agent.update_every or agent.update_every_episodes),
            "Set agent.update_every or agent.update_every_episodes, or nothing is learned.",
        ),
        (
            agent.buffer_size < 4 * num_envs,
            f"agent.buffer_size must be {4 * num_envs} or more: 4 times env.num_envs.",
        ),
        (
            agent.action_layer >= layers,
            f"agent.action_layer must be below {layers}, the number of hidden layers.",
        ),
        (
            invariant and not agent.share_parameters,
            "agent.critic=invariant needs agent.share_parameters=true.",
        ),
        (
            invariant and agent.action_layer > 0,
            "agent.critic=invariant needs agent.action_layer=0.",
        ),
        (
            invariant and agent.critic_scope == "own",
            "agent.critic=invariant cannot have agent.critic_scope=own.",
        ),
        (
            agent.infer_policies
            and (invariant or agent.critic_scope == "own" or agent.algorithm == "dqn"),
            "agent.infer_policies needs agent.critic=mlp and a critic that sees other agents.",
        ),
    ):
        if broken:
            raise MaddpgError(message)


def _check_size(agent: AgentConfig, layout: Layout) -> None:
    """A lower bound: the hidden layers, each with its gradient, target and two moments."""
    sets = 1 if agent.share_parameters else len(layout.names)
    actor, critic = (
        sum(a * b for a, b in pairwise(sizes))
        for sizes in (agent.hidden, agent.critic_hidden or agent.hidden)
    )
    needed = 20 * sets * (agent.ensemble * actor + critic)
    if needed > psutil.virtual_memory().total:
        raise MaddpgError(
            f"agent.hidden={agent.hidden} needs over {needed / 1e9:.0f} GB. Use smaller layers."
        )
