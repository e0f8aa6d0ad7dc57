"""What a data set contains."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from sunet.data.formats import coco_instances, coco_panoptic, labelme
from sunet.data.records import Dataset, Record, read_truth
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Segment
from sunet.utils.system import map_in_threads

LISTED_MEANINGS = {
    "coco_panoptic": coco_panoptic.listed_meanings,
    "coco_instances": coco_instances.listed_meanings,
    "labelme": labelme.listed_meanings,
}

SAMPLE = 200  # images of each data set that `typical_sizes` reads


class TypicalSizes(NamedTuple):
    """Medians in pixels, but for the area that one stuff segment in twenty falls short of."""

    short_side: float
    long_side: float
    width_to_height: float
    object_side: float  # the root of its area
    small_stuff_area: int


def typical_sizes(datasets: Sequence[Dataset]) -> TypicalSizes:
    """From the labels of evenly spaced images."""

    def measure(source: tuple[Record, LabelSpace]) -> tuple[tuple[int, ...], list[Segment]]:
        truth = read_truth(*source)
        return truth.ids.shape, [segment for segment in truth.segments if not segment.iscrowd]

    sample = [(r, d.labels) for d in datasets for r in d.records[:: len(d.records) // SAMPLE + 1]]
    shapes, images = zip(*map_in_threads(measure, sample))
    things = [s.area for segments in images for s in segments if s.isthing]
    stuff = [s.area for segments in images for s in segments if not s.isthing]
    heights, widths = np.transpose(shapes)
    return TypicalSizes(
        float(np.median(np.minimum(heights, widths))),
        float(np.median(np.maximum(heights, widths))),
        float(np.median(widths / heights)),
        float(np.sqrt(np.median(things or heights * widths))),
        int(np.percentile(stuff or 0, 5, method="lower")),
    )


def objects_per_image(dataset: Dataset) -> list[list[int]]:
    """The category ids of each image's things, crowds aside. Reads pixels only if it must."""
    labels = dataset.labels

    def from_pixels(record: Record) -> list[int]:
        segments = read_truth(record, labels).segments
        return [s.category for s in segments if s.isthing and not s.iscrowd]

    if listed := LISTED_MEANINGS.get(dataset.layout):
        return [
            [m.category.id for m in listed(record, labels) if m.category.isthing and not m.iscrowd]
            for record in dataset.records
        ]
    objects = map_in_threads(from_pixels, dataset.records)
    return list(tqdm(objects, "Reading labels", len(dataset.records), leave=False, disable=None))
