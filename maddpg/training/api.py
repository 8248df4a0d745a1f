"""Training from Python, without Hydra."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from types import NoneType
from typing import Any

from maddpg.acting.policy import Policy
from maddpg.core.checks import flatten
from maddpg.core.errors import MaddpgError
from maddpg.envs import registry
from maddpg.runs import presets
from maddpg.runs.wandb_identity import resumed_config
from maddpg.training import session


@dataclass(frozen=True)
class Result:
    policy: Policy  # the one that the run folder stands for
    run_dir: Path
    summary: dict[str, Any]  # as in summary.json

    @property
    def eval_score(self) -> float | None:
        return self.summary["eval_score"]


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
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Train a team, write a run folder and return the policy.

    `env` is a preset such as "tennis", an `env.id`, or a callable that builds an environment.
    `agent` and `experiment` name presets. `overrides` holds any other settings, nested or dotted:
    `{"agent.gamma": 0.95}`. To `resume` a run whose environment is code, pass that `env` again.
    """
    if source := registry.importing.get():
        raise MaddpgError(
            f"{source} calls maddpg.train when it is imported. Put that call under "
            '`if __name__ == "__main__":`.'
        )
    if not (env is None or isinstance(env, str) or callable(env)):
        raise MaddpgError(
            f"train needs the function that builds an environment, not a {type(env).__name__}."
        )
    builder = env if callable(env) else None
    preset = env if isinstance(env, str) and env in presets.names("env") else None
    recorded = _settings_of(builder) if builder else {}
    given = {
        "env.id": recorded["env.id"] if builder else None if preset else env,
        "train.steps": steps,
        "seed": seed,
        "run_dir": None if run_dir is None else str(run_dir),
        "device": device,
    }
    changes = recorded | dict(flatten(overrides or {}))
    changes |= {key: value for key, value in given.items() if value is not None}
    if resume is None:
        preset = preset or ("custom" if "env.id" in changes else None)
        config = presets.compose(preset, agent, experiment, changes)
    else:
        labels = {"env.name": preset, "agent.name": agent, "name": experiment}
        changes |= {key: name for key, name in labels.items() if name is not None}
        config = resumed_config(Path(resume).expanduser(), changes)
    folder, summary = session.run(config, builder, resume=resume is not None, quiet=quiet)
    return Result(Policy.load(folder), folder, summary)


def _settings_of(builder: Callable[..., Any]) -> dict[str, Any]:
    """A partial's plain keywords become `env.kwargs`, so that the commands can rebuild it."""
    if isinstance(builder, partial) and not builder.args and "num_envs" not in builder.keywords:
        keywords = {f"env.kwargs.{key}": value for key, value in builder.keywords.items()}
        if all(type(value) in (bool, int, float, str, NoneType) for value in keywords.values()):
            return {"env.id": _name_of(builder.func)} | keywords
    return {"env.id": _name_of(builder)}


def _name_of(builder: Callable[..., Any]) -> str:
    """The `env.id` under which the commands find `builder`, if it can be imported at all."""
    if isinstance(builder, partial):
        return f"{_name_of(builder.func)}<partial>"
    named = builder if hasattr(builder, "__qualname__") else type(builder)
    source = named.__module__
    if source == "__main__":
        source = getattr(inspect.getmodule(named), "__file__", source)
    return f"{source}:{named.__qualname__}"
