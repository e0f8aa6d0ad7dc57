"""Whether a data set's pictures have an "up", as photos do, and microscopes and maps do not."""

from collections import defaultdict
from collections.abc import Iterable

import cv2
import numpy as np

from sunet.structures.segments import Panoptic

FEWEST_PICTURES = 10
# A measure tells up from down, or from sideways, if its mean over the pictures is this many
# standard errors from zero, and also large enough to matter.
SIGNIFICANT = 3.5
NOTABLE = {"height": 0.05, "shape": 0.15, "balance": 0.03, "light": 0.1, "edges": 0.1}

Measures = dict[tuple[str, int | None], float]  # by name and category id


def measure_orientation(picture: np.ndarray, truth: Panoptic) -> Measures:
    """Figures of one image whose means are zero in a set that has no up."""
    scale = min(256 / max(picture.shape[:2]), 1)
    size = [max(round(side * scale), 2) for side in picture.shape[1::-1]]
    grey = cv2.resize(picture, size, interpolation=cv2.INTER_AREA).mean(axis=2)
    top, bottom = np.array_split(grey, 2)
    down, across = (np.abs(np.diff(grey, axis=axis)).mean() + 0.01 for axis in (0, 1))
    measures: Measures = {
        ("light", None): (top.mean() - bottom.mean()) / (grey.std() + 1),
        ("edges", None): np.log(down / across),
    }

    runs = truth.runs
    rows = np.bincount(runs.owners, (runs.starts // runs.shape[1] + 0.5) * runs.lengths)
    centre_row = dict(zip(runs.ids.tolist(), rows / runs.areas))
    found = defaultdict(list)
    for segment in truth.segments:
        (x0, y0, x1, y1), row = segment.box, centre_row[segment.id]
        found["height", segment.category].append(row / runs.shape[0] - 0.5)
        if segment.isthing:
            found["shape", segment.category].append(np.log((y1 - y0) / (x1 - x0)))
            found["balance", segment.category].append((row - y0) / (y1 - y0) - 0.5)
    return measures | {key: float(np.mean(values)) for key, values in found.items()}


def has_up(images: Iterable[Measures]) -> bool:
    """True too where there are too few pictures to tell, since turning them could then do harm."""
    found = defaultdict(list)
    for measures in images:
        for key, value in measures.items():
            found[key].append(value)
    for (name, _), values in found.items():
        mean, error = abs(np.mean(values)), np.std(values) / np.sqrt(len(values))
        if len(values) >= FEWEST_PICTURES and mean > max(NOTABLE[name], SIGNIFICANT * error):
            return True
    return len(found["light", None]) < FEWEST_PICTURES
