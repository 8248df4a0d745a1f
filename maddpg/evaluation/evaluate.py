"""The `evaluate` command's work."""

from contextlib import closing
from pathlib import Path
from typing import Any

from maddpg.acting.policy import Policy
from maddpg.core import files
from maddpg.core.errors import MaddpgError
from maddpg.core.spaces.layout import Layout
from maddpg.envs.episodes import Stream, episode_seeds
from maddpg.envs.teams import Score, find_teams
from maddpg.evaluation import video
from maddpg.evaluation.config import EvaluateConfig
from maddpg.evaluation.rollout import make_env, play
from maddpg.evaluation.sources import env_config, line_up, load_source
from maddpg.evaluation.summary import summarise, table


def evaluate(config: EvaluateConfig) -> dict[str, Any]:
    if config.out and Path(config.out).expanduser().is_dir():
        raise MaddpgError(f"out={config.out} is a folder. Name a file, such as result.json.")
    policy = Policy.load(config.run)
    seats = {key: load_source(source) for key, source in config.seats.items()}
    task = env_config(config.run, policy, {"twin": False} | config.env)
    if config.video:
        video.check_format(Path(config.video))
    seeds = episode_seeds(config.seed, Stream.EVALUATION, range(config.episodes))
    with closing(make_env(task, config.episodes)) as env:
        layout = Layout.of(env)
        actors = line_up(policy, seats, find_teams(task, layout.names), layout)
        if config.window:
            video.watch(task, actors, seeds)
        played = play(env, actors, seeds, config.max_steps)

    result = {"run": config.run, "seats": config.seats, "env": task.id, "seed": config.seed}
    result |= summarise(played, layout.names, Score(task, layout.names), config.max_steps)
    print(table(result))
    if config.out:
        files.write_json(Path(config.out).expanduser(), result)
        print(f"Wrote {config.out}")
    if config.video:
        video.record(task, actors, seeds, Path(config.video).expanduser(), config.video_frames)
        print(f"Wrote {config.video}")
    return result
