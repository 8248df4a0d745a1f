"""Ways to run the product that several test files use."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.numpy import load_file

import maddpg
from maddpg.commands.main import main
from maddpg.envs.factory import make_batched
from maddpg.settings import resolve
from maddpg.training.assembly import assemble, wants_state
from maddpg.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
ON_POLICY = ["happo", "ippo", "mappo", "mat"]
# A few updates and one short evaluation.
QUICK = {
    "agent.warmup_steps": 64,
    "agent.update_every": 4,
    "agent.updates": 1,
    "agent.batch_size": 16,
    "train.eval_episodes": 2,
}


def slow(*values):
    """A case that is left to `make test-slow`, since others cover most of it."""
    return pytest.param(*values, marks=pytest.mark.slow)


def quick_train(env, steps=256, overrides=None, **arguments):
    overrides = overrides or {}
    kinds = [arguments.get("agent"), overrides.get("agent.algorithm")]
    on_policy = any(getattr(kind, "family", kind) in ON_POLICY for kind in kinds)
    quick = {key: x for key, x in QUICK.items() if not (on_policy and key.startswith("agent."))}
    settings = quick | {"device": "cpu", "train.snapshot_every": 10**6} | overrides
    return maddpg.train(env, steps, overrides=settings, quiet=True, **arguments)


def ending_at(steps):
    """A context in which a run breaks off, with the schedules of its whole budget."""
    report, summarise = Trainer._report, Trainer.summary
    return patch.multiple(
        Trainer,
        _report=lambda own, done: report(own, done or own.progress.steps >= steps),
        summary=lambda own, status, *rest: summarise(own, "interrupted", *rest),
    )


def whole_and_part(train, steps):
    """The folders of two calls of `train`, of which the second ends after so many `steps`."""
    whole = train().run_dir
    with ending_at(steps):
        return whole, train().run_dir


def build(env, overrides=None, agent=None, steps=0):
    """A run's parts for a preset or a callable, after `steps` batched steps of collection."""
    builder = env if callable(env) else None
    settings = {"device": "cpu", "train.compile": False} | (overrides or {})
    config = resolve.compose("custom" if builder else env, agent, None, settings)
    parts = assemble(config, make_batched(config.env, builder, state=wants_state(config)))
    for _ in range(steps):
        parts.step()
    return parts


def first_algorithm(parts):
    return next(iter(parts.algorithms.values()))


def command(*arguments):
    """Run a command in this process. A refusal raises SystemExit with its message."""
    before, sys.argv = sys.argv, ["maddpg", *map(str, arguments)]
    try:
        main()
    finally:
        sys.argv = before


def script(name, *arguments, **options):
    """Run a command in a process of its own."""
    line = [sys.executable, str(ROOT / "scripts" / f"{name}.py"), *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=240, **options)


def weights(run, policy="last"):
    """A saved policy's tensors as digests. Pytest takes minutes to show how bytes differ."""
    tensors = load_file(Path(run, "policies", policy, "weights.safetensors"))
    return {name: hashlib.sha256(tensor.tobytes()).hexdigest() for name, tensor in tensors.items()}


def metrics(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())
