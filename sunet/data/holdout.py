"""Choosing the pictures of a training set on which to validate."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from sunet.data.fingerprints import COPY, SIMILAR, Gallery
from sunet.data.records import Dataset, read_truth
from sunet.utils.system import map_in_threads

MOST_HELD_OUT = 1000
MOST_DECODED = 2000  # In a larger set, the held-out share has nearly every class by chance.


def held_out_count(images: int, share: float) -> int:
    return min(max(round(share * images), 1), MOST_HELD_OUT)


def choose_held_out(
    dataset: Dataset, share: float, prints: np.ndarray, taken: np.ndarray
) -> set[int]:
    """Positions of about `share` of the records, the same ones in every run.

    Copies and near copies stay together. Each class is held out somewhere if it can be, and none is
    taken from training altogether.

    Args:
        prints: the records' fingerprints.
        taken: (N,) bool, true of the pictures that are trained on in any case.
    """
    images = len(dataset.records)
    count, classes = held_out_count(images, share), _classes_per_image(dataset)
    most = min(max(images // 2, count), max(3 * count, 10), images - 1)
    # Where all pictures are alike, a looser split is better than none. `unseen_part` says so then.
    for likeness in (SIMILAR, COPY, math.inf):
        groups = (g for g in _groups(dataset, prints, likeness) if not taken[list(g)].any())
        if chosen := _choose(groups, classes, count, most):
            return chosen
    return set()


def _choose(groups: Iterator[set[int]], classes: list[set[int]], count: int, most: int) -> set[int]:
    chosen: set[int] = set()
    left = Counter(category for image in classes for category in image)

    def take(group: set[int]) -> bool:
        needed = Counter(category for image in group for category in classes[image])
        if group <= chosen or len(chosen | group) > most or needed.keys() - (left - needed).keys():
            return False
        chosen.update(group)
        left.subtract(needed)
        return True

    candidates = list(groups) if left else groups
    for category in sorted(left, key=lambda category: (left[category], category)):
        if len(chosen) < count and not any(category in classes[image] for image in chosen):
            any(take(g) for g in candidates if any(category in classes[image] for image in g))
    for group in candidates:
        if len(chosen) >= count:
            break
        take(group)
    return chosen


def _groups(dataset: Dataset, prints: np.ndarray, likeness: float) -> Iterator[set[int]]:
    """Each picture with its copies, and theirs, in the order of a hash of the names."""
    records, gallery = dataset.records, Gallery(prints)
    # Roboflow names each augmented copy after its original, then ".rf." and a hash.
    names = [re.sub(r"\.rf\.[0-9a-f]{32}$", "", record["name"]) for record in records]
    originals = np.unique(names, return_inverse=True)[1]
    grouped: set[int] = set()
    hashes = [hashlib.sha256(ascii(record["name"]).encode()).digest() for record in records]
    for first in sorted(range(len(records)), key=hashes.__getitem__):
        group, found = set[int](), {first} - grouped
        while found:
            group |= found
            alike = np.isin(originals, originals[list(found)])
            if prints[list(found)].any():
                alike |= gallery.copies_of(prints[list(found)], likeness).any(axis=0)
            found = set(np.flatnonzero(alike).tolist()) - group
        if group:
            grouped |= group
            yield group


def _classes_per_image(dataset: Dataset) -> list[set[int]]:
    if len(dataset.records) > MOST_DECODED:
        return [set() for _ in dataset.records]
    truths = map_in_threads(lambda record: read_truth(record, dataset.labels), dataset.records)
    return [{segment.category for segment in truth.segments} for truth in truths]
