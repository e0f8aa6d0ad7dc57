"""Colours for classes that bring none."""

import itertools
from collections.abc import Iterable, Iterator

import cv2
import numpy as np

Color = tuple[int, int, int]

# Overlays draw void in black and outlines in white, and grey would not show on a picture.
RESERVED = [(level, level, level) for level in (0, 60, 128, 200, 255)]
CANDIDATES = np.array(list(itertools.product(range(35, 256, 20), repeat=3)))


def distinct_colors(taken: Iterable[Color]) -> Iterator[Color]:
    """Endless colours, each as far as possible, to the eye, from `taken` and from those before."""
    candidates = _to_lab(CANDIDATES)
    others = _to_lab(np.array([*RESERVED, *taken]))
    distances = np.linalg.norm(candidates[:, None] - others, axis=2).min(axis=1)
    while True:
        farthest = distances.argmax()
        yield tuple(CANDIDATES[farthest].tolist())
        distances = distances.clip(max=np.linalg.norm(candidates - candidates[farthest], axis=1))


def _to_lab(colors: np.ndarray) -> np.ndarray:
    """(N, 3) RGB -> (N, 3) CIELAB, in which distance is roughly what people see."""
    return cv2.cvtColor(colors[None].astype(np.float32) / 255, cv2.COLOR_RGB2Lab)[0]
