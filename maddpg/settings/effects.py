"""A key that the user set has its effect, or is refused with the reason."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from maddpg.core.errors import MaddpgError
from maddpg.core.schedules import Schedule
from maddpg.core.spaces.layout import Agent
from maddpg.core.user_code import name_of
from maddpg.settings.config import Config, LoggerConfig
from maddpg.settings.teams import Team, seat_of, team_settings

# Each team that learns, with its agents once they are known. None stands for all with no entry.
Learners = Mapping[Any, Sequence[Agent]]


def unused_by(plan: Team, agents: Sequence[Agent], any_memory: bool) -> dict[str, str]:
    unused = plan.settings.unused(agents)
    for name, schedule in (pair for pair in plan.settings if isinstance(pair[1], Schedule)):
        if schedule.start == schedule.end:
            pace = (f"{name}.{key}" for key in ("duration", "decay", "unit"))
            unused |= dict.fromkeys(pace, f"agent.{name}.end is the same as its start")
        elif schedule.unit == "run":
            pace = (f"{name}.{key}" for key in ("duration", "decay"))
            unused |= dict.fromkeys(pace, f"agent.{name}.unit is run")
        elif schedule.decay is not None:
            unused[f"{name}.duration"] = f"agent.{name}.decay is set"
    shared = ("burn_in", "sequence_length") if any_memory else ()  # all learn from sequences then
    return {key: reason for key, reason in unused.items() if key not in shared}


def why_not(key: str, reasons: Mapping[str, str]) -> str | None:
    return next((why for name, why in reasons.items() if f"{key}.".startswith(f"{name}.")), None)


def refuse_unused(
    config: Config, learners: Learners, frozen_memory: bool, pending: Collection[str] = ()
) -> None:
    """A reason that names a `pending` key, which a rule may yet set, does not count."""
    plans = {team: team_settings(config, team) for team in learners}
    any_memory = frozen_memory or any(plan.settings.memory != "none" for plan in plans.values())
    others = {key: why for keys, why in _outside_agent(config, plans, learners) for key in keys}
    for key, reached in config.choices.items():
        reasons = [why_not(key, others)]
        if reached is not None and plans:
            reasons = []
            for team, plan in plans.items():
                if name := reached.get(team if team in config.teams else None):
                    unused = unused_by(plan, learners[team], any_memory)
                    known = name.partition(".")[0] in plan.algorithm.Settings.model_fields
                    kind = name_of(plan.settings.algorithm).rpartition(":")[2]
                    reasons.append(why_not(name, unused) if known else f"{kind} has no such key")
        if all(why and not any(name in why for name in pending) for why in reasons):
            reason = reasons[0] if reasons else "no team that learns takes it"
            raise MaddpgError(f"{key} would have no effect: {reason}. Leave it out.")


def refuse_unused_so_far(config: Config, pending: Collection[str]) -> None:
    """Before the agents are known, and the frozen policies, which may have a memory, are loaded."""
    seats = {team: seat_of(own, team) for team, own in config.teams.items()}
    everyone_is_set = config.env.teams and config.env.teams.keys() <= seats.keys()
    learners = [None] * (not everyone_is_set) + [team for team in seats if seats[team].learns]
    frozen = any(seat.run for seat in seats.values())
    refuse_unused(config, dict.fromkeys(learners, ()), frozen, pending)


def refuse_empty_blocks(config: Config, names: Sequence[str]) -> None:
    for name, block in config.env.entities.items():
        key = f"env.entities.{name}.agents"
        if key in config.choices and not any(fnmatchcase(agent, block.agents) for agent in names):
            raise MaddpgError(f"{key}={block.agents} matches none of {', '.join(names)}.")


def _outside_agent(
    config: Config, plans: Mapping[str | None, Team], learners: Learners
) -> Iterator[tuple[list[str], str]]:
    if all(plan.settings.encoder != "entities" for plan in plans.values()):
        yield ["env.entities"], "it needs agent.encoder=entities"
    if config.env.solved_score is None:
        yield ["train.stop_when_solved"], "it needs env.solved_score"
    if not config.train.eval_episodes:
        keys = ["eval_every", "eval_share", "eval_opponent", "eval_kwargs", "baseline"]
        yield [f"train.{key}" for key in keys], "train.eval_episodes is 0"
    if len(plans) == 1 and all(learners.values()):
        yield ["train.eval_opponent"], "only one team learns"
    if config.logger.name != "wandb" and config.logger != LoggerConfig(config.logger.name):
        keys = [f"logger.{key}" for key in LoggerConfig.__annotations__ if key != "name"]
        yield keys, "it needs logger=wandb"
    for team in (team for team, own in config.teams.items() if own.get("pool") is None):
        keys = [f"teams.{team}.pool_{key}" for key in ("size", "every", "random")]
        yield keys, f"it needs teams.{team}.pool"
