"""The physics of one tennis court, rebuilt from Unity ML-Agents 0.4.

Plain floats: for the few dozen courts of a run they are several times faster than arrays.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

DT, GRAVITY = 0.02, 9.81
FLOOR, WALL, NET_TOP, NET_HALF_WIDTH, CROSSING_TOP = -3.25, 12.27, -1.0, 0.05, 9.5
BALL_RADIUS, BALL_MASS, BALL_MAX_SPEED = 0.5, 0.75, 9.0
RACKET_MASS, HALF_LENGTH, HALF_THICKNESS, FACE_OFFSET = 4.0, 1.875 / 2, 1.1 / 2, 0.5
NORMAL_X, NORMAL_Y = 0.574, 0.819  # of the left racket's face
NEAREST, FARTHEST, REST_Y, JUMP_BELOW = 1.0, 10.9, -1.85, -1.5
RUN_SPEED, JUMP_SPEED, BOUNCE_SPEED = 30.0, 7.0, 2.0
BALL_SHARE = RACKET_MASS / (RACKET_MASS + BALL_MASS)  # of a change in their relative speed
REACH = 2.2  # no contact is possible farther than this from a racket's origin

Event = Literal["crossed", "floor", "net", "wall"]


@dataclass(slots=True)
class Body:
    x: float
    y: float
    vx: float = 0.0
    vy: float = 0.0

    def seen_by(self, player: int) -> tuple[float, float, float, float]:
        """Mirrored for player 1, so that each player sees itself on the left."""
        if player:
            return -self.x, self.y, -self.vx, self.vy
        return self.x, self.y, self.vx, self.vy


class Court:
    """Player 0 stands at x < 0."""

    def __init__(self, seed: int) -> None:
        side, *samples = np.random.default_rng(seed).random(4).tolist()
        ball, left, right = (6 + 2 * sample for sample in samples)
        self.side = int(side < 0.5)  # whose half the ball was last wholly in
        self.ball = Body(ball if self.side else -ball, 6.0)
        self.rackets = (Body(-left, JUMP_BELOW), Body(right, JUMP_BELOW))
        self.hitter: int | None = None

    def advance(self, action: list[float]) -> Event | None:
        """One physics step under (run, jump) for player 0, then for player 1."""
        ball = self.ball
        ball.vy = max(ball.vy - GRAVITY * DT, -BALL_MAX_SPEED)
        ball.x += ball.vx * DT
        ball.y += ball.vy * DT
        for player, facing in ((0, 1.0), (1, -1.0)):
            racket = self.rackets[player]
            _move(racket, facing, action[2 * player], action[2 * player + 1])
            near = abs(ball.x - racket.x) < REACH and abs(ball.y - racket.y) < REACH
            if near and _collide(ball, racket, facing):
                self.hitter = player
        distance = abs(ball.x)
        if ball.y - BALL_RADIUS <= FLOOR:
            return "floor"
        if distance + BALL_RADIUS >= WALL:
            return "wall"
        if distance <= BALL_RADIUS + NET_HALF_WIDTH:
            gap = math.hypot(max(distance - NET_HALF_WIDTH, 0), max(ball.y - NET_TOP, 0))
            return "net" if gap <= BALL_RADIUS else None
        if (ball.x > 0) != self.side:
            self.side = 1 - self.side
            return "crossed" if ball.y < CROSSING_TOP else None
        return None


def _move(racket: Body, facing: float, run: float, jump: float) -> None:
    racket.vx = facing * RUN_SPEED * run
    if jump > 0.5 and racket.y < JUMP_BELOW:
        racket.vy = JUMP_SPEED
    racket.vy -= GRAVITY * DT
    racket.x += racket.vx * DT
    racket.y += racket.vy * DT
    if racket.y < REST_Y:
        racket.y, racket.vy = REST_Y, 0.0
    distance = -facing * racket.x
    if not NEAREST <= distance <= FARTHEST:
        racket.x, racket.vx = -facing * _clamp(distance, NEAREST, FARTHEST), 0.0


def _collide(ball: Body, racket: Body, facing: float) -> bool:
    """Resolve a contact between the ball and the racket's box, if there is one."""
    face_x, face_y = facing * NORMAL_X, NORMAL_Y
    dx, dy = ball.x - racket.x, ball.y - racket.y
    # The ball's centre in the box's frame: out of its face, and along it.
    out, along = dx * face_x + dy * face_y + FACE_OFFSET, dx * face_y - dy * face_x
    gap_out = out - _clamp(out, -HALF_THICKNESS, HALF_THICKNESS)
    gap_along = along - _clamp(along, -HALF_LENGTH, HALF_LENGTH)
    gap = math.hypot(gap_out, gap_along)
    if gap >= BALL_RADIUS:
        return False
    if gap > 0:
        gap_out, gap_along = gap_out / gap, gap_along / gap
    elif HALF_THICKNESS - abs(out) < HALF_LENGTH - abs(along):  # inside: leave by the nearer side
        gap_out, gap = math.copysign(1, out), abs(out) - HALF_THICKNESS
    else:
        gap_along, gap = math.copysign(1, along), abs(along) - HALF_LENGTH
    nx, ny = gap_out * face_x + gap_along * face_y, gap_out * face_y - gap_along * face_x
    ball.x += (BALL_RADIUS - gap) * nx
    ball.y += (BALL_RADIUS - gap) * ny
    closing = (racket.vx - ball.vx) * nx + (racket.vy - ball.vy) * ny
    if closing > 0:
        change = closing * (2 if closing > BOUNCE_SPEED else 1)
        ball.vx = _clamp(ball.vx + BALL_SHARE * change * nx, -BALL_MAX_SPEED, BALL_MAX_SPEED)
        ball.vy = _clamp(ball.vy + BALL_SHARE * change * ny, -BALL_MAX_SPEED, BALL_MAX_SPEED)
        racket.vx -= (1 - BALL_SHARE) * change * nx
        racket.vy -= (1 - BALL_SHARE) * change * ny
    return True


def _clamp(value: float, low: float, high: float) -> float:
    return low if value < low else high if value > high else value
