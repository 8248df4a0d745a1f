"""Stepping the environments and filling the replay."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch

from maddpg.acting.players import Progress
from maddpg.algorithms.learner import World
from maddpg.core.errors import EnvError
from maddpg.envs import episodes
from maddpg.envs.episodes import Stream
from maddpg.envs.factory import blame_env
from maddpg.envs.protocol import BatchedEnv, Observation
from maddpg.networks.frames import Frames

MAX_HISTORY = 100_000  # actions kept for restoring one unfinished episode


class Collector:
    """If the environment raises, the state here is still whole and can be saved."""

    def __init__(self, env: BatchedEnv, world: World, example: Observation, seed: int) -> None:
        self.env, self.world, self.seed, self.progress = env, world, seed, Progress()
        copies, agents = env.num_envs, len(world.layout.names)
        self.current = episodes.copy_of(example)
        self.current.alive[:] = False  # copies where nobody is alive are reset before a step
        self.started = np.zeros(1, np.int64)
        self.seeds, self.rows, self.lengths = (np.zeros(copies, np.int64) for _ in range(3))
        self.returns = np.zeros((copies, agents))
        self.tickets = (
            np.zeros((copies, agents), np.int32) if "tickets" in world.replay.tables else None
        )
        self.history: deque[np.ndarray] = deque(maxlen=MAX_HISTORY)
        self._joint = torch.zeros(copies, world.layout.width("actions"), device=world.replay.device)
        self._owners = world.layout.owners("actions")

    def step(self) -> np.ndarray:
        """One joint step in every copy. Gives the (episodes, agents) returns of those it ended."""
        world, current, progress = self.world, self.current, self.progress
        if len(idle := np.flatnonzero(~current.alive.any(1))):
            self._start_episodes(idle)
        arrays = (current.features, current.pixels, current.masks, self.tickets)
        frames = Frames.of(world.replay.device, *arrays)
        with torch.inference_mode():
            for player in world.players:
                player.act(frames, self._joint, progress)
        actions = self._joint.cpu().numpy()
        played = world.layout.to_env_units(actions)
        with blame_env(f"in step() at step {progress.steps + 1}"):
            step = self.env.step(played.copy())
        episodes.check_finite(
            world.layout, step.observation, step.rewards, f"at step {progress.steps + 1}"
        )

        actions = actions * current.alive[:, self._owners]
        self.rows[:] = world.replay.extend(self.rows, actions, step, self.tickets)
        world.moments.observe(current)
        self.current = episodes.copy_of(step.observation)
        self.history.append(played)
        self.returns += step.rewards
        self.lengths += 1
        finished = self.returns[~self.current.alive.any(1)]
        progress.steps += self.env.num_envs
        progress.episodes += len(finished)
        return finished

    def restore_episodes(self, history: Sequence[np.ndarray]) -> int:
        """Bring the environments back to `current` by replaying each episode from its seed.

        Returns how many episodes came out differently. Those start afresh.
        """
        self.history.extend(history)
        unfinished = self.current.alive.any(1)
        restored = unfinished & (self.lengths <= len(history))
        if restored.any():
            try:
                restored &= self._replay(np.where(restored, self.lengths, 0), history)
            except EnvError:  # such as an action that is no longer legal
                restored[:] = False
        self.current.alive[~restored] = False
        return int((unfinished & ~restored).sum())

    def state(self) -> dict:
        names = ("progress", "started", "seeds", "rows", "lengths", "returns", "tickets")
        return {name: getattr(self, name) for name in names} | {"current": vars(self.current)}

    def _start_episodes(self, copies: np.ndarray) -> None:
        world, numbers = self.world, self.started[0] + np.arange(len(copies))
        seeds = episodes.episode_seeds(self.seed, Stream.TRAINING, numbers)
        with blame_env(f"in reset() at step {self.progress.steps}"):
            first = self.env.reset(copies, seeds)
        episodes.check_finite(world.layout, first, None, f"at step {self.progress.steps}")
        episodes.splice(self.current, copies, first)
        tickets = None
        if self.tickets is not None:
            tickets = self.tickets[copies] = episodes.draw_tickets(seeds, len(world.layout.names))
        self.rows[copies], self.seeds[copies] = world.replay.add(first, tickets), seeds
        self.returns[copies] = self.lengths[copies] = 0
        self.started += len(copies)
        for _ in range(len(self.history) - self.lengths.max()):
            self.history.popleft()
        for player in world.players:
            player.start_episodes(copies)

    def _replay(self, lengths: np.ndarray, history: Sequence[np.ndarray]) -> np.ndarray:
        """Copies step together, so each shadows the longest episode until its own begins."""
        longest, copies = lengths.argmax(), np.arange(len(lengths))
        same, returns = np.ones(len(lengths), bool), np.zeros_like(self.returns)
        restart: np.ndarray = np.ones(len(lengths), bool)
        with blame_env("while episodes were restored"):
            for remaining in range(lengths[longest], 0, -1):
                sources = np.where(lengths >= remaining, copies, longest)
                restart |= lengths == remaining
                if restart.any():
                    self.env.reset(copies[restart], self.seeds[sources[restart]])
                    returns[restart] = 0
                step = self.env.step(history[-remaining][sources])
                returns += step.rewards
                restart = np.logical_not(step.observation.alive.any(1))
                same &= ~(restart & (lengths >= remaining))
        for name, saved in vars(self.current).items():
            if saved is not None:
                same &= (saved == getattr(step.observation, name)).all(1)
        return same & (returns == self.returns).all(1)
