"""Draws Reacher's arms with Pillow, so that no display or OpenGL is needed."""

import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

WIDTH = 960
SUPERSAMPLING = 2
CELL_UNITS = 25.0  # the world width that one arm's cell spans
TILT = math.radians(24)  # how far the camera looks down
FLOOR = -13.6
GOAL_RADIUS, HAND_RADIUS = 2.5, 1.0  # they touch at the distance that earns reward

BACKGROUND, CARD, ORBIT, TEXT = (13, 17, 28), (24, 31, 48), (58, 70, 100), (150, 163, 190)
LINK, JOINT, HAND = (208, 216, 232), (112, 126, 160), (255, 168, 66)
GOAL, LIT_GOAL = (96, 140, 220), (70, 230, 150)


def draw_arms(
    elbows: np.ndarray, hands: np.ndarray, goals: np.ndarray, lit: np.ndarray, scores: np.ndarray
) -> np.ndarray:
    """A grid with one cell an arm. Points are (N, 3), each from its own arm's pivot."""
    columns = math.ceil(math.sqrt(len(hands)))
    rows = math.ceil(len(hands) / columns)
    side = 16 * max(4, min(WIDTH // columns, 512) // 16)  # video codecs want multiples of 16
    size = side * SUPERSAMPLING
    font = ImageFont.load_default(size / 15)
    picture = Image.new("RGB", (columns * size, rows * size), BACKGROUND)
    for index, arm in enumerate(zip(elbows, hands, goals, lit, strict=True)):
        cell = _Cell(size)
        cell.draw_arm(*arm)
        colour = LIT_GOAL if lit[index] else TEXT
        cell.pen.text((0.93 * size, 0.94 * size), f"{scores[index]:.1f}", colour, font, "rs")
        picture.paste(cell.image, (index % columns * size, index // columns * size))
    return np.array(picture.reduce(SUPERSAMPLING))


class _Cell:
    """One arm's square of the picture, drawn on in world coordinates."""

    def __init__(self, size: int) -> None:
        self.size, self.scale = size, size / CELL_UNITS
        self.image = Image.new("RGB", (size, size), BACKGROUND)
        self.pen = ImageDraw.Draw(self.image, "RGBA")
        margin = size // 64
        self.pen.rounded_rectangle((margin, margin, size - margin, size - margin), size // 18, CARD)

    def draw_arm(self, elbow: np.ndarray, hand: np.ndarray, goal: np.ndarray, lit: bool) -> None:
        pivot = np.zeros(3)
        self.disc(np.array([0, FLOOR, 0]), 7.5, (255, 255, 255, 7), math.sin(TILT))
        # The shadow is shrunk toward the middle so that it stays inside the cell.
        shadow = [point * (0.6, 0, 0.6) + (0, FLOOR, 0) for point in (pivot, elbow, hand)]
        self.pen.line([self.project(point) for point in shadow], BACKGROUND, int(0.6 * self.scale))
        self.disc(shadow[-1], 0.8, BACKGROUND, math.sin(TILT))
        orbit = self.box(goal * (0, 1, 0), math.hypot(goal[0], goal[2]), math.sin(TILT))
        self.pen.ellipse(orbit, outline=ORBIT, width=max(1, int(0.14 * self.scale)))
        # Far things first. A hand inside its goal is seen through it.
        parts = [
            (_nearness(elbow / 2), lambda: self.link(pivot, elbow)),
            (_nearness((elbow + hand) / 2), lambda: self.forearm(elbow, hand)),
            (math.inf if lit else _nearness(goal), lambda: self.goal(goal, lit)),
        ]
        for _, paint in sorted(parts, key=lambda part: part[0]):
            paint()

    def link(self, start: np.ndarray, end: np.ndarray) -> None:
        ends = [self.project(start), self.project(end)]
        self.pen.line(ends, JOINT, int(1.0 * self.scale))
        self.pen.line(ends, LINK, int(0.6 * self.scale))
        self.ball(start, 0.75, JOINT)
        self.ball(end, 0.75, JOINT)

    def forearm(self, elbow: np.ndarray, hand: np.ndarray) -> None:
        self.link(elbow, hand)
        self.ball(hand, HAND_RADIUS, HAND)

    def goal(self, centre: np.ndarray, lit: bool) -> None:
        colour = LIT_GOAL if lit else GOAL
        for halo in (1.4, 1.3, 1.2, 1.1) if lit else ():
            self.disc(centre, halo * GOAL_RADIUS, (*colour, 14))
        self.disc(centre, GOAL_RADIUS, (*colour, 60))
        width = max(1, int(0.16 * self.scale))
        self.pen.ellipse(self.box(centre, GOAL_RADIUS), outline=colour, width=width)

    def ball(self, centre: np.ndarray, radius: float, colour: tuple[int, ...]) -> None:
        self.disc(centre, radius, colour)
        self.disc(centre + radius * np.array([-0.25, 0.3, 0]), 0.45 * radius, (255, 255, 255, 90))

    def disc(
        self, centre: np.ndarray, radius: float, colour: tuple[int, ...], squash: float = 1
    ) -> None:
        self.pen.ellipse(self.box(centre, radius, squash), colour)

    def box(self, centre: np.ndarray, radius: float, squash: float = 1) -> list[float]:
        (x, y), across = self.project(centre), radius * self.scale
        return [x - across, y - across * squash, x + across, y + across * squash]

    def project(self, point: np.ndarray) -> tuple[float, float]:
        height = point[1] * math.cos(TILT) - point[2] * math.sin(TILT)
        return 0.5 * self.size + self.scale * point[0], 0.33 * self.size - self.scale * height


def _nearness(point: np.ndarray) -> float:
    return point[1] * math.sin(TILT) + point[2] * math.cos(TILT)
