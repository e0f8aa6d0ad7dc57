"""How far a score would move on other images of the same kind: the bootstrap over images.

A draw picks as many images as there are, with replacement, and is stored as the number of times
that it picked each. Scores are then weighted sums of counts that were taken once.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

DRAWS = 1000

Resampled = dict[str, np.ndarray]  # by the name of a score, its (B,) values on B draws


def draw_images(count: int) -> np.ndarray:
    """(DRAWS, count) uses of each image. The seed is fixed, so two predictions get equal draws."""
    random = np.random.default_rng(0)
    picks = (random.integers(count, size=count) for _ in range(DRAWS))
    return np.stack([np.bincount(pick, minlength=count).astype(np.uint8) for pick in picks])


def class_sums(
    counts: Sequence[Mapping[int, Sequence[float]]],
    classes: Sequence[int],
    width: int,
    draws: np.ndarray,
) -> np.ndarray:
    """Each image's `width` counts by class -> (width, classes, B), their sums on each draw."""
    images = defaultdict(list)
    for image, by_class in enumerate(counts):
        for id in by_class:
            images[id].append(image)
    sums = np.zeros((width, len(classes), len(draws)))
    for column, id in enumerate(classes):
        if rows := images[id]:
            sums[:, column] = (draws[:, rows] @ np.array([counts[n][id] for n in rows], float)).T
    return sums


def percent(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where the whole is 0."""
    return 100 * part / np.where(whole > 0, whole, np.nan)


def mean_over_classes(scores: np.ndarray) -> np.ndarray:
    """(classes, B) -> (B,), the mean of those that occur, or NaN if none does."""
    occurring = np.isfinite(scores).sum(axis=0)
    return np.nansum(scores, axis=0) / np.where(occurring > 0, occurring, np.nan)


def interval(values: np.ndarray) -> tuple[float, float]:
    """The middle 95% of (B,) values."""
    known = values[np.isfinite(values)]
    low, high = np.percentile(known, [2.5, 97.5]) if len(known) else (np.nan, np.nan)
    return float(low), float(high)
