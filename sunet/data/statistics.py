"""What a data set contains, as far as the choice of a run's settings depends on it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sunet.data.records import Dataset, Record, read_record_picture, read_truth
from sunet.data.upright import Measures, has_up, measure_orientation
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Segment
from sunet.utils.system import map_in_threads

SAMPLE = 200  # At most this many images of each data set are read.
SAMPLE_PIXELS, FEWEST = 400_000_000, 20  # Of large pictures fewer are, down to this many.
COMMON_SHARE = 0.1  # A class is common if it has this share of the objects.
VARIED_SIZES = 0.2  # Sizes vary if the deviation of their logarithms is over this.
WIDER_SLOPE = 0.75  # Details grow as this power of the pictures' size, or less, in wider views.


class Statistics(NamedTuple):
    """Sizes are medians, in pixels of the pictures.

    Attributes:
        object_side: the root of an object's area. For a set without objects, the pictures' own.
        detail: that of the smallest common class or, without objects, the stuff's typical width.
        small_stuff_area: the area that one stuff segment in twenty falls short of.
        most_objects: in any image.
        objects_per_pixel: in an image more crowded than nine in ten.
        larger_is_wider: the pictures vary in size, and a larger one shows more, not more sharply.
        has_up: whether turning a picture would give one unlike the others.
    """

    short_side: float
    long_side: float
    width_to_height: float
    object_side: float
    detail: float
    small_stuff_area: int
    most_objects: int
    objects_per_pixel: float
    larger_is_wider: bool
    has_up: bool


class _Image(NamedTuple):
    size: tuple[int, ...]
    things: list[Segment]
    stuff: list[Segment]
    run_length: float
    orientation: Measures


def measure(datasets: Sequence[Dataset]) -> Statistics:
    """From evenly spaced images."""
    sample = [(record, dataset.labels) for dataset in datasets for record in _sample(dataset)]
    images = list(map_in_threads(lambda source: _measure_image(*source), sample))
    heights, widths = np.transpose([image.size for image in images])
    sides = defaultdict(list)
    for thing in (thing for image in images for thing in image.things):
        sides[thing.category].append(np.sqrt(thing.area))
    counts = np.array([len(image.things) for image in images])
    common = [np.median(own) for own in sides.values() if len(own) >= COMMON_SHARE * counts.sum()]
    things = [thing.area for image in images for thing in image.things]
    stuff = [segment.area for image in images for segment in image.stuff]
    object_side = float(np.sqrt(np.median(things or heights * widths)))
    stuff_width = 2 * np.median([image.run_length for image in images])
    return Statistics(
        float(np.median(np.minimum(heights, widths))),
        float(np.median(np.maximum(heights, widths))),
        float(np.median(widths / heights)),
        object_side,
        float(min(common, default=object_side) if things else stuff_width),
        int(np.percentile(stuff or 0, 5, method="lower")),
        int(counts.max()),
        float(np.percentile(counts / (heights * widths), 90)),
        _larger_is_wider(images, by_things=bool(things)),
        has_up(image.orientation for image in images),
    )


def describe_pictures(datasets: Sequence[Dataset]) -> dict[str, Any]:
    """The values of `SUNET.INPUT` by which a model can later tell the scale of a picture."""

    def outlines(source: tuple[Record, LabelSpace]) -> float:
        truth = read_truth(*source)
        return outline_density(
            truth.paint({s.id: s.category for s in truth.segments}, -1, np.int32)
        )

    sizes = np.array([(r["height"], r["width"]) for dataset in datasets for r in dataset.records])
    by_area = sizes[sizes.prod(axis=1).argsort(kind="stable")]
    sample = [(r, d.labels) for d in datasets for r in d.records[:: len(d.records) // FEWEST + 1]]
    return {
        "TRAINED_ON": by_area[[len(sizes) // 2, -1]].tolist(),
        "OUTLINES": round(float(np.mean(list(map_in_threads(outlines, sample)))), 6),
    }


def outline_density(classes: np.ndarray) -> float:
    """How many of its neighbours below and to the right differ from a pixel of an (H, W) map."""
    pairs = (classes[1:], classes[:-1]), (classes[:, 1:], classes[:, :-1])
    return sum(np.count_nonzero(first != second) for first, second in pairs) / classes.size


def _sample(dataset: Dataset) -> list[Record]:
    records = dataset.records
    pixels = np.mean([record["height"] * record["width"] for record in records])
    return records[:: len(records) // int(np.clip(SAMPLE_PIXELS / pixels, FEWEST, SAMPLE)) + 1]


def _measure_image(record: Record, labels: LabelSpace) -> _Image:
    picture = read_record_picture(record)
    truth = read_truth(record, labels, picture)
    segments = [segment.without_mask() for segment in truth.segments if not segment.iscrowd]
    return _Image(
        truth.ids.shape,
        [segment for segment in segments if segment.isthing],
        [segment for segment in segments if not segment.isthing],
        float(np.median(truth.runs.lengths)),
        measure_orientation(picture, truth),
    )


def _larger_is_wider(images: list[_Image], by_things: bool) -> bool:
    """Whether the details grow clearly less than the pictures do, unlike those of sharper ones."""
    images = [image for image in images if image.things or not by_things]
    sizes = np.log([np.prod(image.size) for image in images]) / 2
    details = [
        np.sqrt(np.median([thing.area for thing in image.things]))
        if by_things
        else image.run_length
        for image in images
    ]
    if len(images) < 3 or sizes.std() <= VARIED_SIZES:
        return False
    (slope, _), covariance = np.polyfit(sizes, np.log(details), 1, cov=True)
    return bool(slope < min(WIDER_SLOPE, 1 - 2 * np.sqrt(covariance[0, 0])))
