"""Makes the settings of runs equal where the runs are alike, and says where that is unknown."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from maddpg.core.code import short_name
from maddpg.report.groups import FIXED_PLAYER, SCORED, Settings, method_of, partition, task_of
from maddpg.report.runs import Run

SAMPLE, OPPONENT = "train.eval_sample", "train.eval_opponent"
LEARNERS = re.compile(r"(agent|teams\..*)\.(algorithm|agent)", re.DOTALL)
# Code with no name of its own, and a reference to an environment variable.
OPAQUE = re.compile(r"<(lambda|locals|partial|instance)>|\$\{oc\.env:")


def align(runs: Sequence[Run]) -> None:
    for run in runs:
        if "env.tuple_of" not in run.written:  # its stand-in would set it apart on any task
            run.settings["env.tuple_of"] = "auto"
    _drop_unused_keys(runs)
    _add_meanings(runs)
    for alike in partition(runs, lambda settings: task_of(settings) | _learners(settings)):
        unset = [run for run in alike if run.settings.get(SAMPLE) == "null"]
        if forced := [run for run in alike if run.settings.get(SAMPLE) != "null"]:
            ways = {_drew(run) for run in unset if run.finished}
            for run in (run for run in forced if ways == {run.settings.get(SAMPLE)}):
                run.settings[SAMPLE] = "null"


def doubts(runs: Sequence[Run]) -> list[str]:
    """For one task's runs, the settings that look equal and may not be."""
    counts = Counter(item for run in runs for item in method_of(run.settings).items())
    return [
        f"Cannot tell whether {count} runs had the same {key}, which is stored only as {value}. "
        "They are compared as if they had."
        for (key, value), count in counts.items()
        if count > 1 and key != SCORED and OPAQUE.search(value)
    ]


def _drop_unused_keys(runs: Sequence[Run]) -> None:
    """Files from before train.compile also hold the agent keys that had no effect. A later run
    that agrees in all that it stores shows which those are."""
    for alike in partition(runs, lambda settings: _section(settings, "teams.")):
        later = [run for run in alike if "train.compile" in run.written]
        stored = ({k: v for k, v in run.settings.items() if k in run.written} for run in later)
        used = [_section(settings, "agent.") for settings in stored]
        for run in alike:
            own = _section(run.settings, "agent.")
            same = next((keys for keys in used if keys.items() <= own.items()), own)
            run.settings = {k: v for k, v in run.settings.items() if k in same or k not in own}


def _add_meanings(runs: Sequence[Run]) -> None:
    """A run that has no summary joins those that are most like it."""
    meanings = {id(run): _meaning(run) for run in runs}
    for identity in (method_of, task_of):
        for alike in partition(runs, identity):
            known = next(filter(None, (meanings[id(run)] for run in alike)), None)
            meanings |= {id(run): meanings[id(run)] or known for run in alike}
    paths: dict[tuple[str, str], str] = {}
    for run in runs:
        if meaning := meanings[id(run)]:
            run.settings[SCORED] = meaning
            # The meaning names a frozen policy by its weights, whichever path led to it.
            for key, path in run.settings.items():
                if FIXED_PLAYER.fullmatch(key) and key.endswith(".run") and path != "null":
                    run.settings[key] = paths.setdefault((meaning, key), path)


def _meaning(run: Run) -> str | None:
    """Summaries without `scored_with` do not say who else played, but the settings do."""
    meaning, settings = run.summary.get("score_meaning"), run.settings
    if not isinstance(meaning, str) or "scored_with" in run.summary:
        return meaning if isinstance(meaning, str) else None
    players = {}
    for key, value in settings.items():
        name, _, kind = key.removeprefix("teams.").rpartition(".")
        who = {"run": f"the frozen policy {value}", "script": f"the script {short_name(value)}"}
        fixed = kind in (*who, "pool") or (kind, value) == ("agent", "random")
        if key.startswith("teams.") and value != "null" and fixed:
            players[name] = who.get(kind, "random play")
    teams = [key.removeprefix("env.teams.") for key in settings if key.startswith("env.teams.")]
    usual = "random play" if settings.get(OPPONENT) == "random" else "trained opponents"
    others = [team for team in teams if len(teams) > 1 and f" team {team} of " not in meaning]
    rivals = " and ".join(dict.fromkeys(players.get(team, usual) for team in others))
    parts = [meaning.removesuffix(", against random play in evaluation")]
    parts += [f"with {who} for {name}" for name, who in players.items() if name not in teams]
    return ", ".join([*parts, f"against {rivals} in evaluation"] if rivals else parts)


def _drew(run: Run) -> str | None:
    """As `train.eval_sample` would say it, if the run's policy is there to tell."""
    for name in ("best", "last"):
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            policy = json.loads((run.folder / "policies" / name / "policy.json").read_bytes())
            return json.dumps(bool(policy["draws"]))
    return None


def _section(settings: Settings, prefix: str) -> Settings:
    return {key: value for key, value in settings.items() if key.startswith(prefix)}


def _learners(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if LEARNERS.fullmatch(key)}
