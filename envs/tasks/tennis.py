"""Tennis: the rewards and observations of two games on one court."""

import numpy as np
from gymnasium import spaces

from maddpg.envs.protocol import BatchedEnv, Observation, Step
from maddpg.envs.tasks import check_option
from maddpg.envs.tasks.tennis_court import Court, Event

SUBSTEPS, MAX_ACTIONS = 5, 1000
FRAMES, FRAME_WIDTH = 3, 8


class Tennis(BatchedEnv):
    """Keep the ball in play. With `ball_velocity=False` its slots repeat the racket's."""

    agents = ("player_0", "player_1")
    render_fps, _limit = 10, MAX_ACTIONS

    def __init__(self, num_envs: int, ball_velocity: bool = True) -> None:
        check_option("ball_velocity", ball_velocity, bool)
        self.num_envs, self.ball_velocity = num_envs, ball_velocity
        size = (FRAMES * FRAME_WIDTH,)
        self.observation_spaces = {a: spaces.Box(-np.inf, np.inf, size) for a in self.agents}
        self.action_spaces = {a: spaces.Box(-1, 1, (2,)) for a in self.agents}
        self.state_space = spaces.Box(-np.inf, np.inf, (12,))  # both rackets, then the ball
        self.courts = [Court(0) for _ in range(num_envs)]
        self._frames = np.zeros((num_envs, 2, FRAMES, FRAME_WIDTH), np.float32)
        self._steps = np.zeros(num_envs, int)
        self._returns = np.zeros((num_envs, 2))

    def reset(self, indices: np.ndarray, seeds: np.ndarray) -> Observation:
        for index, seed in zip(indices, seeds, strict=True):
            self.courts[index] = Court(int(seed))
        self._frames[indices] = self._steps[indices] = self._returns[indices] = 0
        return self._observe(indices, np.ones((len(indices), 2), bool))

    def step(self, actions: np.ndarray) -> Step:
        rewards = np.zeros((self.num_envs, 2))
        terminated = np.zeros((self.num_envs, 2), bool)
        for index, action in enumerate(actions.clip(-1, 1).tolist()):
            court = self.courts[index]
            for _ in range(SUBSTEPS):
                if event := court.advance(action):
                    self._reward(court, event, rewards[index])
                    if event != "crossed":
                        terminated[index] = True
                        break
        self._steps += 1
        self._returns += rewards
        truncated = (self._steps >= self._limit)[:, None] & ~terminated
        observation = self._observe(np.arange(self.num_envs), ~(terminated | truncated))
        return Step(observation, rewards, terminated, truncated, self._metrics())

    def lengthen(self, steps: int) -> None:
        self._limit = max(MAX_ACTIONS, steps)

    def render(self) -> np.ndarray:
        from maddpg.envs.tasks.tennis_render import draw

        return draw(self.courts[0], self._frames[0, 0, :, 4:6], self._returns[0])

    def _reward(self, court: Court, event: Event, rewards: np.ndarray) -> None:
        if event == "crossed":
            rewards[court.hitter] += 0.1
        else:
            rewards[int(court.ball.x > 0) if event == "floor" else court.hitter] -= 0.01

    def _metrics(self) -> dict[str, np.ndarray]:
        return {}

    def _frame(self, court: Court, player: int) -> tuple[float, ...]:
        racket, ball = court.rackets[player].seen_by(player), court.ball.seen_by(player)
        return racket + (ball if self.ball_velocity else ball[:2] + racket[2:])

    def _observe(self, indices: np.ndarray, acting: np.ndarray) -> Observation:
        courts = [self.courts[index] for index in indices.tolist()]
        frames = self._frames[indices]
        frames[:, :, :-1] = frames[:, :, 1:]
        frames[:, :, -1] = [(self._frame(court, 0), self._frame(court, 1)) for court in courts]
        self._frames[indices] = frames
        state = [
            c.rackets[0].seen_by(0) + c.rackets[1].seen_by(0) + c.ball.seen_by(0) for c in courts
        ]
        return Observation(
            frames.reshape(len(courts), -1), acting, state=np.array(state, np.float32)
        )


class TennisVersus(Tennis):
    """Win the point: +1 to the winner and -1 to the loser. A rally that times out is a draw."""

    def _reward(self, court: Court, event: Event, rewards: np.ndarray) -> None:
        if event != "crossed":
            loser = int(court.ball.x > 0) if event == "floor" else court.hitter
            rewards += (1, -1) if loser else (-1, 1)

    def _metrics(self) -> dict[str, np.ndarray]:
        return {f"{name}_wins": self._returns[:, i] > 0 for i, name in enumerate(self.agents)}
