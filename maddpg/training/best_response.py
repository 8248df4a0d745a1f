"""The `best_response` command's work."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.acting.policy import Policy, forced
from maddpg.core import files
from maddpg.core.errors import MaddpgError, suggest
from maddpg.core.text import printable
from maddpg.envs.adapters.openspiel import PREFIX
from maddpg.envs.config import EnvConfig
from maddpg.evaluation.arena import Arena
from maddpg.evaluation.config import BestResponseConfig
from maddpg.evaluation.crossplay_tables import with_interval
from maddpg.evaluation.exploitability import GameTree, NotExact
from maddpg.evaluation.sources import env_config
from maddpg.evaluation.statistics import estimate
from maddpg.settings.config import Config
from maddpg.settings.layers import Layer
from maddpg.settings.resolve import resolve
from maddpg.settings.stored import CONFIG, read_config, retraining
from maddpg.training import session

AFRESH: dict[str, Any] = {"callbacks": [], "baseline": None}


def best_response(config: BestResponseConfig) -> dict[str, Any]:
    sections = (config.agent, *config.teams.values())
    networks = [each["actor_network"] for each in sections if each.get("actor_network")]
    policy, team = Policy.load(config.run, networks), config.team
    task = env_config(config.run, policy, config.env)
    if len(task.teams) < 2:
        raise MaddpgError(f"A best response needs opposed teams, and {config.run} has one team.")
    if team is not None and team not in task.teams:
        raise MaddpgError(f"team={team} is not a team of this run. {suggest(team, task.teams)}")
    scripted = sorted(set().union(*policy.teams.values()) - {*policy.agents})
    if scripted := scripted or [name for name, own in config.teams.items() if own.get("script")]:
        raise MaddpgError(
            f"A best response compares saved policies, and a script plays '{scripted[0]}'. Train "
            "an opponent with teams.NAME.run= or teams.NAME.script=, and compare with evaluate."
        )
    result: dict[str, Any] = {"run": config.run, "team": team, "env": task.id}
    lines, why = [], ""
    try:
        exact = GameTree(task).exploitability(policy)
    except NotExact as reason:
        why = f"There is no exact value, since {reason}."
    else:
        result |= {"exploitability": exact.mean, "exploitability_by_team": exact.by_team}
        lines += [f"A best reply to '{name}' gains {x:.4f}." for name, x in exact.by_team.items()]
        lines.append(f"Exploitability, their mean, is exactly {exact.mean:.4f}.")
    out = files.expanded(config.out) if config.out else None
    if why or replace(config, team=None, out=None, env={}) != BestResponseConfig(config.run):
        if team is None:
            raise MaddpgError(
                f"{why} To train an opponent, name the team to freeze: "
                f"team={' or team='.join(task.teams)}".lstrip()
            )
        result |= _train_against(team, policy, config, task, networks)
        lines += _describe(result) + [why] * str(task.id).startswith(PREFIX)
        out = out or Path(result["run_dir"], "best_response.json")
    print("\n".join(printable(line) for line in lines if line))
    if out:
        files.write_json(out, result)
        print(f"Wrote {printable(str(out))}")
    return result


def _train_against(
    team: str, policy: Policy, config: BestResponseConfig, task: EnvConfig, networks: list
) -> dict[str, Any]:
    folder, summary = session.run(training := _training_config(config, task))

    # A few episodes of validation may have picked by luck, so the last policy stands too.
    saved = (folder / "policies" / name for name in ("best", "last"))
    ways = [Policy.load(path, networks) for path in saved if path.is_dir()]
    if training.train.eval_sample is None:  # a frozen team cannot exploit the predictable
        ways += [forced(way, False) for way in ways if way.draws]
    with Arena(task, config.episodes, config.seed, max_steps=config.max_steps) as arena:
        frozen, own = arena.sides(policy, arena.teams[team])
        validation = arena.ids("validation")
        candidates = (arena.sides(way, arena.teams[team])[1] for way in ways)
        best = max(
            candidates, key=lambda x: arena.play({**frozen, **x}, team, validation)[0][1].mean()
        )
        (before, first), (after, second) = (arena.play({**frozen, **x}, team) for x in (own, best))

    units = np.unique([first, second], axis=1, return_inverse=True)[1].ravel()
    gain = estimate(after[1] - before[1], units)
    # Between policies that never vary, one episode is exact.
    low = gain["mean"] if units.max() == 0 and arena.count > 1 else gain["low"]
    return {
        "seed": config.seed,
        "episodes": arena.count,
        "cut_off": arena.cut_off,
        "run_dir": str(folder),
        "env_steps": summary["env_steps"],
        **{
            name: {"score": estimate(own[1], units), "frozen_score": estimate(own[0], units)}
            for name, own in (("own_opponent", before), ("best_response", after))
        },
        "gain": gain,
        "exploitability_at_least": max(low or 0.0, 0.0),
    }


def _training_config(config: BestResponseConfig, task: EnvConfig) -> Config:
    """The run's way of learning, with one team frozen and all the others starting afresh.

    Its device and its logger stay behind: they may be someone else's.
    """
    if config.team in config.teams:
        raise MaddpgError(f"teams.{config.team} takes no settings, since that team is frozen.")
    path = files.expanded(config.run).resolve()
    home = path.parent.parent if path.parent.name == "policies" else path
    stored = read_config(home) if (home / CONFIG).is_file() else {}
    keys = ("seed", "run_dir", "device", "agent", "teams", "train", "logger")
    changes = {key: getattr(config, key) for key in keys}
    changes["teams"] = {config.team: {"run": config.run}} | config.teams
    opponents = [name for name in task.teams if name != config.team]
    run = {
        "name": f"best_response-{task.name}-{config.team}",
        "env": {"teams": task.teams, "num_envs": task.num_envs, "max_agents": task.max_agents},
        "train": stored.get("train", {}) | AFRESH,
    }
    training = resolve([Layer("run", run, "env"), *retraining(stored, opponents, changes, home)])
    task = replace(task, solved_score=None, limits={})  # the first team's
    return replace(training, env=task)


def _describe(result: dict[str, Any]) -> list[str]:
    lines = [
        f"Scores against the frozen team '{result['team']}' in {result['episodes']} episodes, "
        "with 95% intervals",
        f"  the run's own opponent  {with_interval(result['own_opponent']['score'])}",
        f"  the best response       {with_interval(result['best_response']['score'])}",
        f"  gain                    {with_interval(result['gain'])}",
    ]
    if bound := result["exploitability_at_least"]:
        lines.append(f"Exploitability is at least {bound:.3f} for that team: a lower bound.")
    else:
        lines.append("No gain was shown. Longer training may still find one.")
    if result["cut_off"]:
        lines.append(f"{result['cut_off']} episodes were cut off at max_steps.")
    return lines
