"""YOLO polygons: a text file of things for each picture, and a YAML of the classes."""

from collections.abc import Iterator

import numpy as np
import yaml

from sunet.inference.writers.base import Entries, Labelled, Writer
from sunet.io.drafts import DESCRIPTION
from sunet.structures.outlines import trace_polygons


class YoloWriter(Writer):
    folder, listing, editable = "yolo", "yolo/data.yaml", True
    opening = f"description: {DESCRIPTION}\n"

    def files(self, item: Labelled) -> dict[str, bytes]:
        index_of = {category.id: index for index, category in enumerate(self.labels.things)}
        lines = []
        for segment in item.panoptic.segments:
            if segment.isthing:
                polygon = _as_one(trace_polygons(_corners_of(segment.mask_in_box), simplify=True))
                points = (polygon + segment.box[:2]) / item.panoptic.ids.shape[::-1]
                numbers = " ".join(f"{value:.6f}" for value in points.ravel())
                lines.append(f"{index_of[segment.category]} {numbers}\n")
        picture_name, picture = item.copy
        return {
            f"yolo/images/train/{picture_name}": picture,
            f"yolo/labels/train/{item.name}.txt": "".join(lines).encode(),
        }

    def list_all(self, entries: Entries) -> Iterator[str]:
        names = dict(enumerate(category.name for category in self.labels.things))
        content = {"train": "images/train", "val": "images/train", "names": names}
        yield self.opening + yaml.safe_dump(content, allow_unicode=True, sort_keys=False)


def _corners_of(mask: np.ndarray) -> np.ndarray:
    """(h, w) pixels -> (h + 1, w + 1) their corners, through which this format's outlines run."""
    padded = np.pad(mask, 1)
    return padded[1:, 1:] | padded[1:, :-1] | padded[:-1, 1:] | padded[:-1, :-1]


def _as_one(pieces: list[np.ndarray]) -> np.ndarray:
    """The format has one polygon for an object, so pieces are joined by lines of no width."""
    whole, *others = pieces
    for piece in others:
        distances = np.abs(whole[:, None] - piece).sum(axis=2)
        here, there = np.unravel_index(distances.argmin(), distances.shape)
        whole = np.vstack([whole[: here + 1], piece[there:], piece[: there + 1], whole[here:]])
    return whole
