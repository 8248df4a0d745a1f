"""Numbers that change as a run goes on."""

from dataclasses import dataclass as plain_dataclass
from typing import Literal

from pydantic.dataclasses import dataclass

from maddpg.core.checks import CHECKED, Count, Fraction, NonNegative

Unit = Literal["steps", "episodes", "updates", "run"]
# Lengths vary once over two episodes, and one in twenty, are odd. An odd one makes two changes.
FEWEST_CHANGES, CHANGING_SHARE = 5, 0.1


@plain_dataclass
class Progress:
    steps: int = 0
    episodes: int = 0  # finished ones
    time_limit: int = 0  # the steps of a truncated episode that none before it had outlasted
    first_length: int = 0  # only runs of formats 4 to 6 have one. They resume by their own rules
    last_length: int = 0  # of the latest episode
    longest: int = 0
    length_changes: int = 0  # the episodes that differed in length from the one before
    lengths_vary: bool = False
    spent: float = 0.0  # the share that is gone of whichever budget will end the run
    setback: float = 0.0  # the share by which dips have put back the behaviour-cloning weight

    @property
    def share(self) -> float:
        return min(1, self.spent)

    def count_episode(self, length: int, truncated: bool) -> None:
        """`auto` settings follow these measures, so one odd episode must not move them."""
        self.episodes += 1
        self.length_changes += self.last_length not in (0, length)
        self.last_length, self.longest = length, max(self.longest, length)
        if truncated and length == self.longest:
            self.time_limit = max(self.time_limit, length)
        enough = max(FEWEST_CHANGES, CHANGING_SHARE * self.episodes)
        self.lengths_vary |= self.length_changes >= enough or self.first_length not in (0, length)


@dataclass(config=CHECKED)
class Schedule:
    """Linear from `start` to `end` over `duration`, or times `decay` a unit down to `end`.

    With `unit=run` it is linear over the whole run, whether steps, episodes or seconds end that.
    """

    start: NonNegative = 1.0  # the first value
    end: NonNegative = 1.0  # the last value
    duration: Count = 20_000  # the units that a linear change takes
    decay: Fraction | None = None  # a factor for each unit, in place of a linear change
    unit: Unit = "steps"  # what is counted. run: the whole budget

    def value(self, progress: Progress, updates: int = 0) -> float:
        if self.unit == "run":
            return self.start + (self.end - self.start) * progress.share
        elapsed = updates if self.unit == "updates" else getattr(progress, self.unit)
        if self.decay is not None:
            return max(self.end, self.start * self.decay**elapsed)
        return self.start + (self.end - self.start) * min(1, elapsed / self.duration)


@dataclass(config=CHECKED)
class Falling(Schedule):
    """To a twentieth by the end of the run."""

    end: NonNegative = 0.05
    unit: Unit = "run"


@dataclass(config=CHECKED)
class Noise(Falling):
    """The scale of the noise on Box actions, as a share of half their range."""

    start: NonNegative = 0.3
    # coloured: it lasts from 1 step in the first environment to about 20 in the last.
    # gaussian: it is new at each step. ou: Ornstein-Uhlenbeck.
    kind: Literal["coloured", "gaussian", "ou"] = "coloured"
    theta: Fraction = 0.15  # how fast OU noise returns to zero
    sigma: NonNegative = 0.2  # the standard deviation of its increments, before scaling
    draws: Literal["normal", "uniform"] = "normal"  # uniform is in [0, 1), so it pushes one way
    reset: Literal["episode", "update"] = "episode"  # update: OU noise restarts after those too
    stored: Literal["clipped", "unclipped"] = "clipped"  # the noisy action that critics learn from

    @property
    def is_coloured(self) -> bool:
        """Uniform draws stay white, since their mean would add up."""
        return self.kind == "coloured" and self.draws == "normal"


@dataclass(config=CHECKED)
class WhiteNoise(Noise):
    kind: Literal["coloured", "gaussian", "ou"] = "gaussian"


@dataclass(config=CHECKED)
class Epsilon(Schedule):
    """The chance that an agent's discrete action is sampled uniformly."""

    start: Fraction = 0.2
    end: Fraction = 0.02
