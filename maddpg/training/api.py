"""Training from Python, without Hydra."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from maddpg.acting.policy import Policy
from maddpg.acting.script import Script
from maddpg.core.checks import flatten
from maddpg.core.code import importing
from maddpg.core.errors import MaddpgError, within_memory
from maddpg.core.files import expanded
from maddpg.evaluation.sources import env_changes
from maddpg.evaluation.verdict import Verdict
from maddpg.runs.wandb_identity import resumed_config
from maddpg.settings import resolve
from maddpg.settings.teams import actor_networks
from maddpg.training import session


@dataclass(frozen=True)
class Result:
    policy: Policy  # the one that the run folder stands for
    run_dir: Path
    summary: dict[str, Any]  # as in summary.json

    @property
    def eval_score(self) -> float | None:
        return self.summary["eval_score"]


@within_memory()
def train(
    env: str | Callable[..., Any] | None = None,
    steps: int | None = None,
    *,
    agent: str | None = None,
    experiment: str | None = None,
    seed: int | None = None,
    run_dir: str | PathLike[str] | None = None,
    device: str | None = None,
    resume: str | PathLike[str] | None = None,
    init: str | PathLike[str] | Script | None = None,
    callbacks: Sequence[Callable[[dict[str, Any], Policy], bool | None]] | None = None,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Train a team, write a run folder and return the policy.

    `env` is a preset such as "tennis", an `env.id`, or a callable that builds an environment.
    `agent` and `experiment` name presets. `overrides` holds any other settings, nested or dotted:
    `{"agent.gamma": 0.95}`. `init` is what to start from: a run or a policy folder, a script, or a
    table of logged steps, from which `steps=0` learns alone. Each of `callbacks` gets every
    logged record and the policy; it may add keys, or return true to end the run.
    To `resume` a run that uses code of your own, pass that code again.
    """
    if source := importing.get():
        raise MaddpgError(
            f"{source} calls maddpg.train when it is imported. Put that call under "
            '`if __name__ == "__main__":`.'
        )
    recorded = env_changes(env)
    builder, preset = env if callable(env) else None, recorded.pop("preset", None)
    given = {
        "env.id": recorded.get("id"),
        "train.steps": steps,
        "train.callbacks": callbacks,
        "seed": seed,
        "run_dir": None if run_dir is None else str(run_dir),
        "init": str(init) if isinstance(init, PathLike) else init,
        "device": device,
    }
    changes: dict[str, Any] = dict(flatten(recorded.get("kwargs", {}), ("env", "kwargs")))
    changes |= flatten(overrides or {})
    changes |= {key: value for key, value in given.items() if value is not None}
    if resume is None:
        preset = preset or ("custom" if "id" in recorded else None)
        config = resolve.compose(preset, agent, experiment, changes)
    else:
        labels = {"env.name": preset, "agent.name": agent, "name": experiment}
        changes |= {key: name for key, name in labels.items() if name is not None}
        config = resumed_config(expanded(resume), changes)
    watchers = [] if quiet else [Verdict()]
    folder, summary = session.run(
        config, builder, resume=resume is not None, quiet=quiet, observers=watchers
    )
    return Result(Policy.load(folder, actor_networks(config)), folder, summary)
