"""An observation as a row of float features and a row of uint8 pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maddpg.core.errors import EnvError, NotFiniteError
from maddpg.core.spaces.tree import Path, assemble, leaves, pick

MIN_BYTE_IMAGE_SIDE = 8
MIN_OTHER_IMAGE_SIDE = 16  # small float grids keep their precision as features


@dataclass(frozen=True)
class ImageFormat:
    shape: tuple[int, int, int]  # channels, height, width
    channels_last: bool  # in the environment's own observation
    scale: float  # from the environment's values to 0..255

    @staticmethod
    def of(space: Space) -> "ImageFormat | None":
        """How to read `space` as an image, or None if it is not one."""
        if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3):
            return None
        first, middle, last = space.shape if len(space.shape) == 3 else (1, *space.shape)
        channels_last = last <= first if len(space.shape) == 3 else False
        shape = (last, first, middle) if channels_last else (first, middle, last)
        high = float(space.high.max())
        if space.dtype == np.uint8 and min(shape[1:]) >= MIN_BYTE_IMAGE_SIDE:
            return ImageFormat(shape, channels_last, 255 // max(high, 1))
        if space.low.min() == 0 and high in (1, 255) and min(shape[1:]) >= MIN_OTHER_IMAGE_SIDE:
            return ImageFormat(shape, channels_last, 255 / high)
        return None

    def to_pixels(self, value: np.ndarray, agent: str) -> np.ndarray:
        """The environment's image as (channels, height, width) uint8."""
        if value.dtype.kind == "f" and not (finite := np.isfinite(value)).all():
            raise NotFiniteError(
                f"A pixel in the observation of '{agent}' is {value[~finite][0]}. "
                "Fix the environment."
            )
        if value.dtype != np.uint8 or self.scale != 1:
            value = np.rint(value * np.float32(self.scale)).clip(0, 255).astype(np.uint8)
        return value.transpose(2, 0, 1) if self.channels_last else value.reshape(self.shape)


@dataclass(frozen=True)
class Leaf:
    path: Path
    space: Any
    image: ImageFormat | None
    columns: slice  # of the pixels for an image, of the features otherwise


class ObservationCodec:
    def __init__(self, space: Space, agent: str) -> None:
        self.space, self.agent = space, agent
        self.leaves: list[Leaf] = []
        self.features = self.pixels = 0
        for path, leaf in leaves(space, f"The observation space of '{agent}'"):
            image, width = ImageFormat.of(leaf), spaces.flatdim(leaf)
            start = self.pixels if image else self.features
            self.leaves.append(Leaf(path, leaf, image, slice(start, start + width)))
            if image:
                self.pixels += width
            else:
                self.features += width
        self.images = [leaf.image.shape for leaf in self.leaves if leaf.image]

    def encode(self, observation: Any, features: np.ndarray, pixels: Any) -> None:
        """Copy `observation` into the two rows."""
        for leaf in self.leaves:
            try:
                value = np.asarray(pick(observation, leaf.path))
                _check(leaf.space, value)
                if leaf.image:
                    pixels[leaf.columns] = leaf.image.to_pixels(value, self.agent).ravel()
                elif isinstance(leaf.space, spaces.Box | spaces.MultiBinary):
                    features[leaf.columns] = value.ravel()
                else:
                    features[leaf.columns] = spaces.flatten(leaf.space, value.astype(np.int64))
            except (LookupError, TypeError, ValueError) as error:
                part = "".join(f"[{key!r}]" for key in leaf.path)
                problem = f"{error} is missing" if isinstance(error, KeyError) else error
                raise EnvError(
                    f"The observation{part} of '{self.agent}' does not fit its declared space: "
                    f"{problem}. Make observation_space('{self.agent}') and the observation agree."
                ) from error

    def decode(self, features: Any, pixels: Any) -> Any:
        """The observation that `encode` turned into these rows."""
        values = []
        for leaf in self.leaves:
            if leaf.image:
                image = pixels[leaf.columns].reshape(leaf.image.shape) / leaf.image.scale
                flat = (image.transpose(1, 2, 0) if leaf.image.channels_last else image).ravel()
            else:
                flat = features[leaf.columns].copy()
            values.append(spaces.unflatten(leaf.space, flat))
        return assemble(self.space, iter(values))


def _check(space: Any, value: np.ndarray) -> None:
    if value.shape != space.shape:
        raise ValueError(f"its shape is {value.shape}, not {space.shape}")
    if value.dtype.kind not in "biuf":
        raise ValueError(f"it holds {value.dtype}, not numbers")
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if not np.all((value >= space.start) & (value < space.start + count)):
            raise ValueError(f"{value} is outside {space}")
