"""Synthetic street scenes in Cityscapes' layout: large buses, small cars, thin poles, occlusion."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from sunet.structures.standard_labels import CITYSCAPES

CATEGORIES = {category.name: category for category in CITYSCAPES.categories}
DARK, GLASS = (25, 25, 30), (150, 190, 210)


def write_scenes(root: Path, split: str, count: int, size: tuple[int, int] = (128, 256)) -> None:
    """Write `count` scenes of (height, width) under `root`. A split's name fixes its scenes."""
    pictures, labels = (root / kind / split / "synthetic" for kind in ("leftImg8bit", "gtFine"))
    pictures.mkdir(parents=True, exist_ok=True)
    labels.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        picture, codes = Scene(np.random.default_rng([index, *split.encode()]), *size).render()
        frame = f"synthetic_{sum(split.encode()):06d}_{index:06d}"
        picture.save(pictures / f"{frame}_leftImg8bit.png", compress_level=1)
        codes.save(labels / f"{frame}_gtFine_instanceIds.png")


class Scene:
    """Painted from far to near, on a picture and on a map of Cityscapes instance ids at once."""

    def __init__(self, random: np.random.Generator, height: int, width: int) -> None:
        self.random = random
        self.height, self.width = height, width
        self.horizon = height * random.uniform(0.42, 0.55)
        self.kerb = self.horizon + height * random.uniform(0.1, 0.18)
        self.picture, self.codes = (
            Image.new("RGB", (width, height)),
            Image.new("I", (width, height)),
        )
        self.instances: Counter[str] = Counter()

    def render(self) -> tuple[Image.Image, Image.Image]:
        """The RGB picture and its 16-bit labels."""
        self._backdrop()
        on_pavement, on_road = (self.horizon + 4, self.kerb), (self.kerb + 3, self.height)
        cast: list[tuple[Callable[[float, float], None], int, tuple[float, float]]] = [
            (self._pole, self._count(2, 3), on_pavement),
            (self._person, self._count(1, 3), (self.kerb - 4, self.kerb + 0.15 * self.height)),
            (self._car, self._count(2, 4), on_road),
            (self._bus, self._count(0, 1), on_road),
        ]
        placed = [(self.random.uniform(*rows), draw) for draw, n, rows in cast for _ in range(n)]
        for ground, draw in sorted(placed, key=lambda entry: entry[0]):
            draw(self.random.uniform(0.03, 0.97) * self.width, ground)
        light = self.random.uniform(0.75, 1.15) * self.random.uniform(0.93, 1.07, 3)
        noise = self.random.normal(0, 5, (self.height, self.width, 3))
        pixels = (np.asarray(self.picture) * light + noise).clip(0, 255).astype(np.uint8)
        return Image.fromarray(pixels), Image.fromarray(np.asarray(self.codes).astype(np.uint16))

    def _backdrop(self) -> None:
        height, width, uniform = self.height, self.width, self.random.uniform
        self._paint(
            "rectangle", (0, 0, width, height), self._near(140, 185, 235), self._code("sky")
        )
        left = 0.0
        while left < width:
            right, top = left + uniform(0.12, 0.3) * width, uniform(0.05, 0.6) * self.horizon
            wall = self._near(160, 125, 105, spread=35)
            self._paint("rectangle", (left, top, right, height), wall, self._code("building"))
            for y in np.arange(top + 4, self.horizon - 6, 10):
                for x in np.arange(left + 4, right - 6, 9):
                    self._paint("rectangle", (x, y, x + 3, y + 4), (70, 70, 90))
            left = right + uniform(0, 0.08) * width
        for _ in range(self._count(2, 4)):
            x, radius = uniform(0, width), uniform(0.09, 0.17) * height
            crown = (x - radius, self.horizon - 2 * radius, x + radius, self.horizon + 3)
            self._paint("ellipse", crown, self._near(60, 125, 55), self._code("vegetation"))
        ground = (0, self.horizon, width, height)
        self._paint("rectangle", ground, self._near(185, 175, 165), self._code("sidewalk"))
        slope = uniform(-0.03, 0.03) * height
        road = (0, self.kerb + slope, width, self.kerb - slope, width, height, 0, height)
        self._paint("polygon", road, self._near(80, 80, 88, spread=10), self._code("road"))
        middle = (self.kerb + height) / 2
        for x in np.arange(uniform(0, 30), width, 36):
            self._paint("rectangle", (x, middle, x + 14, middle + 1), (225, 225, 215))

    def _pole(self, x: float, ground: float) -> None:
        top = ground - self.random.uniform(0.35, 0.5) * self.height
        shaft = (x - 1, top, x + self.random.uniform(1, 3), ground)
        self._paint("rectangle", shaft, self._near(45, 55, 60, spread=8), self._code("pole"))
        if self.random.random() < 0.7:
            radius = self.random.uniform(0.04, 0.06) * self.height
            disc = (x - radius, top - radius, x + radius, top + radius)
            self._paint("ellipse", disc, self._near(240, 200, 30), self._code("traffic sign"))

    def _person(self, x: float, ground: float) -> None:
        part = self._figure("person", x, ground, 0.085, 0.24)
        part("rectangle", (0.15, 0.55, 0.85, 1), self._near(40, 50, 100))
        part("rectangle", (0, 0.2, 1, 0.6), self._any_color())
        part("ellipse", (0.15, 0, 0.85, 0.24), self._near(205, 155, 125, spread=30))

    def _car(self, x: float, ground: float) -> None:
        part, color = self._figure("car", x, ground, 0.3, 0.14), self._any_color()
        part("polygon", (0.15, 0.45, 0.3, 0, 0.7, 0, 0.87, 0.45), color)
        part("polygon", (0.27, 0.4, 0.35, 0.12, 0.65, 0.12, 0.75, 0.4), GLASS)
        part("rectangle", (0, 0.42, 1, 0.85), color)
        for left in (0.12, 0.7):
            part("ellipse", (left, 0.62, left + 0.18, 1), DARK)

    def _bus(self, x: float, ground: float) -> None:
        part = self._figure("bus", x, ground, self.random.uniform(0.65, 0.9), 0.3)
        part("rectangle", (0, 0, 1, 0.9), self._any_color())
        for left in np.arange(0.04, 0.9, 0.16):
            part("rectangle", (left, 0.14, left + 0.12, 0.45), GLASS)
        for left in (0.12, 0.76):
            part("ellipse", (left, 0.74, left + 0.1, 1), DARK)

    def _figure(
        self, name: str, x: float, ground: float, width: float, height: float
    ) -> Callable[[str, Sequence[float], tuple[int, ...]], None]:
        """Paints the parts of one object, in coordinates from 0 to 1. Near ones are larger."""
        nearness = (ground - self.horizon) / (self.height - self.horizon)
        extent = np.array([width, height]) * self.height * (0.6 + nearness)
        corner, code = np.array([x - extent[0] / 2, ground - extent[1]]), self._code(name)

        def part(shape: str, points: Sequence[float], color: tuple[int, ...]) -> None:
            scaled = np.reshape(points, (-1, 2)) * extent + corner
            self._paint(shape, scaled.ravel().tolist(), color, code)

        return part

    def _paint(
        self, shape: str, points: Sequence[float], color: tuple[int, ...], code: int | None = None
    ) -> None:
        getattr(ImageDraw.Draw(self.picture), shape)(points, fill=color)
        if code is not None:
            getattr(ImageDraw.Draw(self.codes), shape)(points, fill=code)

    def _code(self, name: str) -> int:
        category = CATEGORIES[name]
        self.instances[name] += 1
        return category.id * 1000 + self.instances[name] - 1 if category.isthing else category.id

    def _count(self, fewest: int, most: int) -> int:
        return int(self.random.integers(fewest, most + 1))

    def _near(self, *color: int, spread: int = 18) -> tuple[int, ...]:
        shift = self.random.uniform(-spread, spread) + self.random.uniform(-spread, spread, 3) / 2
        return tuple((color + shift).clip(0, 255).astype(int).tolist())

    def _any_color(self) -> tuple[int, ...]:
        return tuple(
            self.random.permutation([self._count(150, 250), self._count(20, 200), 40]).tolist()
        )
