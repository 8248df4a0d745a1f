"""Recording episodes, and showing them live."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from maddpg.acting.policy_mapping import Seats
from maddpg.core import files
from maddpg.core.errors import MaddpgError, require
from maddpg.envs.config import EnvConfig
from maddpg.envs.factory import blame_env, make_batched
from maddpg.envs.registry import Builder
from maddpg.envs.window import Window
from maddpg.evaluation.config import MAX_STEPS
from maddpg.evaluation.rollout import Enough, play

MAX_SIDE = 640  # of a recording, which is held in memory until it is written


class Scene(NamedTuple):
    """The episodes of `ids`, to be shown one after another."""

    task: EnvConfig
    seats: Seats
    ids: np.ndarray
    builder: Builder | None
    max_steps: int = MAX_STEPS


def check_format(file: Path) -> None:
    if file.suffix.lower() not in (".gif", ".mp4"):
        raise MaddpgError(f"video={file} must end in .gif or .mp4.")
    if file.suffix.lower() == ".mp4":
        require("imageio_ffmpeg", "video")


def record(scene: Scene, file: Path, max_frames: int) -> None:
    check_format(file)
    images: list[Image.Image] = []

    def keep(frame: np.ndarray, fps: float) -> None:
        image = Image.fromarray(frame.astype(np.uint8)).convert("RGB")
        image.thumbnail((MAX_SIDE, MAX_SIDE))
        images.append(image.resize(images[0].size) if images else image)
        if len(images) >= max_frames:
            raise Enough

    fps = _film(scene, keep)
    with files.replacing(file) as partial:
        if file.suffix.lower() == ".gif":
            duration = max(20, 1000 / fps)  # browsers slow down anything faster
            images[0].save(
                partial, save_all=True, append_images=images[1:], duration=duration, loop=0
            )
        else:
            target = partial.resolve()  # ffmpeg reads "name:" as a protocol
            require("imageio.v2", "video").mimwrite(target, images, fps=fps, macro_block_size=2)


def watch(scene: Scene) -> None:
    """Play in a window until the episodes end or the user closes it."""
    with closing(Window()) as window, suppress(KeyboardInterrupt):
        _film(scene, window.show)


def _film(scene: Scene, show: Callable[[np.ndarray, float], None]) -> float:
    task, seats, ids, builder, max_steps = scene
    with closing(make_batched(replace(task, num_envs=1), builder, render=True)) as env:

        def on_step() -> None:
            with blame_env("in render()"):
                frame = env.render()
            if frame is None:
                raise MaddpgError(
                    f"{task.id} gives no pictures. It must accept render_mode='rgb_array' and "
                    "return an array from render()."
                )
            show(frame, env.render_fps)

        with suppress(Enough):
            play(env, seats, ids, max_steps, on_step)
        return env.render_fps
