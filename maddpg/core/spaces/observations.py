"""An observation as a row of float features and a row of uint8 pixels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from maddpg.core.errors import EnvError
from maddpg.core.spaces.tree import Path, as_numbers, assemble, check_space, leaves, pick

MIN_BYTE_IMAGE_SIDE = 8
MIN_OTHER_IMAGE_SIDE = 16  # small float grids keep their precision as features
MIN_PLANE_SIDE = 3
MAX_WIDTH = 2**25  # a 4K colour picture fits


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
        high = float(space.high.max(initial=0))
        if space.dtype == np.uint8 and min(shape[1:]) >= MIN_BYTE_IMAGE_SIDE:
            return ImageFormat(shape, channels_last, 255 // max(high, 1))
        if high in (1, 255) and space.low.min() == 0 and min(shape[1:]) >= MIN_OTHER_IMAGE_SIDE:
            return ImageFormat(shape, channels_last, 255 / high)
        return None

    def to_pixels(self, value: np.ndarray, agent: str) -> np.ndarray:
        """The environment's image as (channels, height, width) uint8."""
        if value.dtype.kind == "f" and not (finite := np.isfinite(value)).all():
            raise EnvError(
                f"A pixel in the observation of '{agent}' is {value[~finite][0]}. "
                "Fix the environment."
            )
        if value.dtype != np.uint8 or self.scale != 1:
            value = np.rint(value * np.float32(self.scale)).clip(0, 255).astype(np.uint8)
        return self.channels_first(value)

    def channels_first(self, value: np.ndarray) -> np.ndarray:
        return value.transpose(2, 0, 1) if self.channels_last else value.reshape(self.shape)


@dataclass(frozen=True)
class Leaf:
    path: Path
    space: Any
    image: ImageFormat | None
    columns: slice  # of the pixels for an image, of the features otherwise
    shape: tuple[int, ...]
    one_hot: bool

    @property
    def label(self) -> str:
        return "".join(f"[{key!r}]" for key in self.path)

    @property
    def planes(self) -> tuple[int, int, int] | None:
        """Channels, height and width, if it is a 3-D Box that is no image."""
        if self.image or self.one_hot or len(self.shape) != 3:
            return None
        first, middle, last = self.shape
        channels_last = first == middle or (middle != last and last <= first)
        shape = (last, first, middle) if channels_last else (first, middle, last)
        return shape if min(shape[1:]) >= MIN_PLANE_SIDE else None

    @property
    def is_lossy(self) -> bool:
        """Whether its row may hold two of its values as one."""
        if self.image:
            return bool(self.space.dtype != np.uint8 or self.image.scale != 1)
        return isinstance(self.space, spaces.Box) and np.dtype(self.space.dtype).itemsize > 4


class ObservationCodec:
    def __init__(self, space: Space, agent: str) -> None:
        check_space(space, f"The observation space of '{agent}'", MAX_WIDTH)
        self.space, self.agent = space, agent
        self.leaves: list[Leaf] = []
        self.features = self.pixels = 0
        self._bare = not isinstance(space, spaces.Dict)
        for path, leaf in leaves(space):
            image, width = ImageFormat.of(leaf), spaces.flatdim(leaf)
            start = self.pixels if image else self.features
            columns = slice(start, start + width)
            one_hot = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
            self.leaves.append(Leaf(path, leaf, image, columns, leaf.shape, one_hot))
            if image:
                self.pixels += width
            else:
                self.features += width
        self.images = [leaf.image.shape for leaf in self.leaves if leaf.image]
        self.planes = [leaf.planes for leaf in self.leaves if leaf.planes]
        self.lossy = [leaf for leaf in self.leaves if leaf.is_lossy]

    def encode(self, observation: Any, features: np.ndarray, pixels: Any) -> None:
        """Copy `observation` into the two rows."""
        for leaf in self.leaves:
            value = self.value(observation, leaf)
            if leaf.image:
                pixels[leaf.columns] = leaf.image.to_pixels(value, self.agent).ravel()
            elif leaf.one_hot:
                features[leaf.columns] = spaces.flatten(leaf.space, value.astype(np.int64))
            else:
                features[leaf.columns] = value.ravel()

    def without_extras(self, observation: Any) -> Any:
        """One that is no Dict may come in a dict, beside its mask."""
        beside = self._bare and isinstance(observation, dict)
        return observation["observation"] if beside else observation

    def value(self, observation: Any, leaf: Leaf) -> np.ndarray:
        """One leaf of `observation`, in the shape of its space."""
        try:
            value = pick(self.without_extras(observation), leaf.path)
            exact = type(value) is np.ndarray and value.shape == leaf.shape
            if exact and value.dtype.kind in "biuf" and not leaf.one_hot:
                return value
            return _conform(as_numbers(value), leaf)
        except (LookupError, TypeError, ValueError) as error:
            problem = f"it {error}"
            if isinstance(error, KeyError):
                problem = f"{error} is missing"
            elif not isinstance(error, ValueError):
                problem = f"{observation!r:.60} came"
            raise EnvError(
                f"The observation{leaf.label} of '{self.agent}' does not fit its declared space, "
                f"{leaf.space}: {problem}. Make its observation_space and the observation agree."
            ) from error

    def within_bounds(self, features: np.ndarray) -> bool:
        boxes = (x for x in self.leaves if isinstance(x.space, spaces.Box) and not x.image)
        with np.errstate(over="ignore"):  # a bound of float64's maximum becomes infinite
            return all(
                (np.float32(leaf.space.low).ravel() <= features[leaf.columns]).all()
                and (features[leaf.columns] <= np.float32(leaf.space.high).ravel()).all()
                for leaf in boxes
            )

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


def _conform(value: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Axes of length 1 have one reading, and so has a flat row. Swapped axes have two."""
    came, declared = ([n for n in shape if n != 1] for shape in (value.shape, leaf.shape))
    flat = not leaf.image and min(len(came), len(declared)) == 1
    if value.size != math.prod(declared) or not (came == declared or flat):
        raise ValueError(f"has the shape {value.shape}, not {leaf.shape}")
    value, space = value.reshape(leaf.shape), leaf.space
    if leaf.one_hot:
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if not np.all((value >= space.start) & (value < space.start + count) & (value % 1 == 0)):
            raise ValueError(f"is {value}, which is outside it")
    return value
