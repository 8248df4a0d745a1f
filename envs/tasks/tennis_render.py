"""Drawing a tennis court with Pillow."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from maddpg.envs.tasks import tennis_court as rules
from maddpg.envs.tasks.tennis_court import Body, Court

WIDTH, HEIGHT, SUPERSAMPLE = 640, 320, 2
UNIT = WIDTH * SUPERSAMPLE / (2 * rules.WALL + 0.8)  # pixels in a court unit
GROUND = 1.5  # court units shown below the floor
PLAYERS = ((255, 138, 101), (79, 195, 247))
BALL, LINE, SKY, HORIZON = (223, 255, 79), (236, 242, 248), (15, 23, 48), (44, 66, 108)


def draw(court: Court, trail: np.ndarray, returns: np.ndarray) -> np.ndarray:
    """`trail` holds the ball's last positions, oldest first, with zeros for none."""
    image = _background().copy()
    pen = ImageDraw.Draw(image, "RGBA")
    for body in (*court.rackets, court.ball):
        pen.ellipse(_box(body.x, rules.FLOOR - 0.3, 0.7, 0.13), fill=(0, 0, 0, 70))
    for player, racket in enumerate(court.rackets):
        _draw_racket(pen, racket, 1 - 2 * player, PLAYERS[player])
        text = f"player_{player}   {returns[player]:.2f}"
        pen.text(_point(12 * player - 6, rules.FLOOR - 0.95), text, PLAYERS[player], _font(), "mm")
    for age, (x, y) in enumerate(trail[:-1]):
        if x or y:
            radius = rules.BALL_RADIUS * (0.5 + 0.25 * age)
            pen.ellipse(_box(x, y, radius, radius), fill=(*BALL, 35 + 40 * age))
    ball = court.ball
    pen.ellipse(_box(ball.x, ball.y, rules.BALL_RADIUS, rules.BALL_RADIUS), fill=BALL)
    pen.arc(_box(ball.x - 0.55, ball.y, 0.45, 0.45), -55, 55, "white", 3)
    pen.arc(_box(ball.x + 0.55, ball.y, 0.45, 0.45), 125, 235, "white", 3)
    return np.asarray(image.reduce(SUPERSAMPLE))


def _draw_racket(pen: ImageDraw.ImageDraw, racket: Body, facing: int, colour: tuple) -> None:
    face_x, face_y = facing * rules.NORMAL_X, rules.NORMAL_Y

    def at(along: float, out: float) -> tuple[float, float]:
        along, out = along * facing, out - rules.FACE_OFFSET
        return _point(
            racket.x + out * face_x + along * face_y, racket.y + out * face_y - along * face_x
        )

    long, thick = rules.HALF_LENGTH, rules.HALF_THICKNESS
    pen.line([at(-long, 0), at(-long - 0.9, 0)], LINE, 10)
    for share in np.linspace(-0.7, 0.7, 5):
        chord = np.sqrt(1 - share**2)
        pen.line([at(share * long, side * chord * thick) for side in (-1, 1)], (*LINE, 130), 2)
        pen.line([at(side * chord * long, share * thick) for side in (-1, 1)], (*LINE, 130), 2)
    rim = [at(long * np.cos(a), thick * np.sin(a)) for a in np.linspace(0, 2.1 * np.pi, 43)]
    pen.line(rim, colour, 8, joint="curve")


@cache
def _background() -> Image.Image:
    rows = np.linspace(SKY, HORIZON, HEIGHT * SUPERSAMPLE).astype(np.uint8)
    image = Image.fromarray(np.repeat(rows[:, None], WIDTH * SUPERSAMPLE, axis=1))
    pen = ImageDraw.Draw(image, "RGBA")
    pen.rectangle([_point(-20, rules.FLOOR), _point(20, -20)], fill=(24, 84, 72))
    pen.line([_point(-rules.WALL, rules.FLOOR), _point(rules.WALL, rules.FLOOR)], LINE, 4)
    for x in (-rules.WALL, rules.WALL):
        pen.line([_point(x, rules.FLOOR), _point(x, 20)], (*LINE, 60), 4)
    pen.line([_point(0, rules.FLOOR), _point(0, rules.NET_TOP)], LINE, 6)
    pen.ellipse(_box(0, rules.NET_TOP - 0.1, 0.12, 0.12), fill=LINE)
    return image


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(15 * SUPERSAMPLE)


def _point(x: float, y: float) -> tuple[float, float]:
    return WIDTH * SUPERSAMPLE / 2 + x * UNIT, HEIGHT * SUPERSAMPLE - (
        y - rules.FLOOR + GROUND
    ) * UNIT


def _box(x: float, y: float, half_width: float, half_height: float) -> list[tuple[float, float]]:
    return [_point(x - half_width, y + half_height), _point(x + half_width, y - half_height)]
