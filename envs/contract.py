"""Watching the steps of an adapted environment for what would be misread or lost.

Training and `check_env` both hear of it through `Step.findings`.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maddpg.core.spaces.layout import Agent
from maddpg.core.spaces.masks import ALL_KEYS, Mask
from maddpg.core.spaces.observations import Leaf, ObservationCodec
from maddpg.envs.protocol import Finding, Severity

LIKE_A_MASK = re.compile(
    "action.*mask|^mask|(^|_)legal|avail.*act|valid.*(act|move)", re.IGNORECASE
)
FIXED_STEPS = 16  # in which masks of bits leave no bit free, before they are refused
# Comparing values with their rows costs as much as encoding them, so later steps are sampled.
COMPARED_STEPS, THEN_EVERY = 1000, 17
FEW_LEVELS = 16  # of 256: too few for a picture
SMALLEST_CHANGE = 1e-3  # that float32 must not lose
ROUNDED = (
    "The observation{what} of '{key}' is read as an image of 256 levels, at which {first:.6g} and "
    "{second:.6g} are the same. If it is a picture, give it as uint8. If not, flatten it, or give "
    "its Box other bounds than 0 to 1 or 0 to 255."
)
TWO_MASKS = "two masks"
# By kind. Each message is about the agent `key`.
FINDINGS = {
    "no last observation": Finding(
        "'{key}' was truncated but got no observation, so its value cannot be bootstrapped. "
        "Return the last observation of every agent that is cut off.",
        Severity.FATAL,
    ),
    "no picture": Finding(ROUNDED, Severity.FATAL),
    "rounded": Finding(ROUNDED),
    "fixed bits": Finding(
        "The mask of '{key}' has two readings: its 1s fix bits on, as in Gymnasium, where 2 leaves "
        "one free; or they allow bits. Give booleans if 1 means allowed. If it means on, declare "
        "the mask in the observation space with a largest value of 2.",
        Severity.FATAL,
    ),
    "running statistics": Finding(
        "{what} keeps running statistics, which change from episode to episode and are not saved "
        "with the policy, so its scores would be wrong. Remove it: training normalises "
        "observations and rewards by itself. Or freeze it, as by update_running_mean=False.",
        Severity.FATAL,
    ),
    "changing bounds": Finding(
        "The bounds of the action space of '{key}' change. Its actions are clipped to them here, "
        "but a policy knows only the first bounds. Declare the widest, and clip or mask its "
        "actions where you deploy it."
    ),
    "unread cost": Finding(
        "The cost '{what}' of '{key}' came as {value!r:.40}, which is no number, so no limit on it "
        "can be kept."
    ),
    "large": Finding(
        "The observation{what} of '{key}' is read as float32, in which {first} and {second} are "
        "the same. Subtract what they have in common."
    ),
    "no reward": Finding("'{key}' acted but got no reward. It counts as 0."),
    "late reward": Finding(
        "'{key}' is paid after it has ended. That counts in the score, but it learns nothing of "
        "it. Keep it in the world until it is paid, or use agent.team_reward=true."
    ),
    "back at once": Finding(
        "'{key}' stayed in env.agents as it ended, and then played on. Its new life missed a move. "
        "Take it out of env.agents for a step, and put it back with its first observation."
    ),
    "no flag": Finding(
        "'{key}' ended its episode without being terminated or truncated. It counts as "
        "terminated, which is wrong for a time limit."
    ),
    "unread mask": Finding(
        "The '{what}' of '{key}' is not read as a mask. If it says which actions are allowed, give "
        "it as action_mask."
    ),
    "own limit": Finding(
        "The environment's own time limit ended an episode after {what} steps, before "
        "env.max_steps. To lengthen it, use the environment's own option, in env.kwargs."
    ),
    "stays": Finding(
        "'{key}' stays in env.agents after it is terminated or truncated. It counts as gone.",
        Severity.HARMLESS,
    ),
    TWO_MASKS: Finding(
        "The info of '{key}' forbids more than the mask in its observation. Both are obeyed, so "
        "its policy will need the infos.",
        Severity.HARMLESS,
    ),
    # Only `check_env` looks for the rest.
    "seed": Finding(
        "The same seed and actions gave a different episode, so runs cannot be repeated or resumed "
        "exactly. Draw all randomness from reset()'s seed."
    ),
    "endless": Finding("No episode ended in {what} steps. If none ever does, set env.max_steps."),
    "allows nothing": Finding("The mask of '{key}' allows nothing, so its first option is played."),
    "bounds": Finding(
        "The observation of '{key}' leaves the bounds of its Box. Widen them; only images are read "
        "by their bounds."
    ),
}


class Watch:
    def __init__(self) -> None:
        self.findings: dict[str, Finding] = {}  # the first case of each kind
        self._steps = 0
        self._levels: dict[Any, np.ndarray] = {}  # by image: the value that each level stands for
        self._latest: dict[Any, np.ndarray] = {}  # by 64-bit Box
        self._rounded: set = set()  # images that were found to be rounded
        self._keys: set = set()  # of observations and infos, that were looked through for masks
        self._fixed_since: dict[Any, float] = {}  # by the bits' columns, while none has been free

    def end_step(self) -> dict[str, Finding]:
        self._steps += 1
        return dict(self.findings)

    def note(self, kind: str, key: Any = None, **details: Any) -> None:
        if kind not in self.findings:
            message, severity = FINDINGS[kind]
            self.findings[kind] = Finding(message.format(key=key, **details), severity)

    def precision(self, codec: ObservationCodec, observation: Any, pixels: Any) -> None:
        """`pixels` is the row that `observation` was encoded to."""
        if self._steps > COMPARED_STEPS and self._steps % THEN_EVERY:
            return
        for leaf in codec.lossy:
            value, place = codec.value(observation, leaf), (codec.agent, leaf.path)
            if leaf.image:
                self._image(codec, leaf, leaf.image.channels_first(value), pixels[leaf.columns])
            elif np.abs(value).max(initial=0) > SMALLEST_CHANGE * 2**23:
                other, self._latest[place] = self._latest.get(place, value), value.copy()
                same = value.astype(np.float32) == other.astype(np.float32)
                if (lost := same & (np.abs(value.astype(float) - other) > SMALLEST_CHANGE)).any():
                    first, second = other[lost][0], value[lost][0]
                    self.note("large", codec.agent, what=leaf.label, first=first, second=second)

    def mask(self, agent: Agent, mask: Mask | None, observation: Any, info: Any) -> None:
        if mask and isinstance(info, Mapping) and not ALL_KEYS.isdisjoint(info):
            own = None if TWO_MASKS in self.findings else agent.mask(observation, None)
            if own and (own.allowed != mask.allowed).any():
                self.note(TWO_MASKS, agent.name)
        if mask is None:
            for source in (observation, info):
                if isinstance(source, dict) and not self._keys.issuperset(source):
                    self._keys.update(source)
                    for name in filter(LIKE_A_MASK.search, _names(source)):
                        self.note("unread mask", agent.name, what=name)
        elif mask.fixed_on is not None and not agent.mask.declares_fixing:
            for kind, start, stop in agent.action.segments:
                if mask.allowed[start:stop].any():  # a 2, or a boolean: its meaning is settled
                    self._fixed_since[start, stop] = np.inf
                elif kind == "bits" and mask.fixed_on[start:stop].any():
                    since = self._fixed_since.setdefault((start, stop), self._steps)
                    if self._steps - since >= FIXED_STEPS:
                        self.note("fixed bits", agent.name)

    def members(self, env: Any, key: Any) -> None:
        """Look for masks that `env` holds under a name that nothing reads."""
        for name in dir(env):
            if not name.startswith("_") and "mask" in name and LIKE_A_MASK.search(name):
                self.note("unread mask", key, what=name)

    def _image(self, codec: ObservationCodec, leaf: Leaf, image: np.ndarray, pixels: Any) -> None:
        """Check an image once, when two values of a channel first fall on one level.

        So a picture's later dark frame cannot stop a run.
        """
        if (place := (codec.agent, leaf.path)) in self._rounded:
            return
        if place not in self._levels:
            self._levels[place] = np.full((len(image), 256), np.nan, np.float32)
        shape = len(image), -1
        channels = self._levels[place], image.reshape(shape), pixels.reshape(shape)
        for known, values, levels in zip(*channels, strict=True):
            if ((firsts := known.take(levels)) == values).all():
                continue
            new = np.isnan(firsts)
            known[levels[new]] = values[new]
            gaps = np.abs(known[levels] - values)
            if gaps[worst := gaps.argmax()] > 1e-5 * abs(values[worst]):
                self._rounded.add(place)
                step = 1 / leaf.image.scale  # type: ignore[union-attr]
                lit = values[values > 1e-4 * values.max()]
                faint = len(lit) > 0 and np.median(lit) < step
                narrow = np.nanmax(known) - np.nanmin(known) < FEW_LEVELS * step
                clipped = gaps[worst] > FEW_LEVELS * step
                kind = "no picture" if faint or narrow or clipped else "rounded"
                first, second = known[levels[worst]], values[worst]
                self.note(kind, codec.agent, what=leaf.label, first=first, second=second)


def _names(source: Any, depth: int = 3) -> Iterator[str]:
    for name, value in source.items() if depth and isinstance(source, Mapping) else ():
        yield str(name)
        yield from _names(value, depth - 1)
