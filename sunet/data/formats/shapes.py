"""Overlapping shapes, as polygon formats have them, flattened into panoptic labels."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from sunet.data.records import Record
from sunet.io.pictures import check_pixel_limit
from sunet.structures.segments import VOID, Meaning, Panoptic, check_segment_limit
from sunet.utils.errors import InputError


class Shape(NamedTuple):
    """Attributes:
    meaning: None for a region to ignore.
    group: shapes of one thing class and group are pieces of one object.
    paint: writes an id into the shape's pixels of an (H, W) map.
    """

    meaning: Meaning | None
    group: Hashable
    paint: Callable[[np.ndarray, int], None]


def flatten_shapes(record: Record, shapes: Sequence[Shape]) -> Panoptic:
    """Things cover stuff, later shapes cover earlier ones of their kind, and gaps are void.

    All shapes of a stuff class form one segment, and so do the crowds of a thing class.
    """
    if not record["height"]:
        raise InputError(f"its size is unknown, since {record['file_name']} cannot be read")
    check_pixel_limit(record["height"], record["width"], record["pan_seg_file_name"])

    def layer(shape: Shape) -> int:
        if shape.meaning is None:
            return 3
        return (1 if shape.meaning.iscrowd else 2) if shape.meaning.category.isthing else 0

    def segment(shape: Shape) -> tuple[Meaning | None, Hashable]:
        return shape.meaning, shape.group if layer(shape) == 2 else None

    keys = dict.fromkeys(segment(shape) for shape in shapes if shape.meaning)
    check_segment_limit(len(keys))
    ids = {key: id for id, key in enumerate(keys, 1)}
    canvas = np.zeros((record["height"], record["width"]), dtype=np.int32)
    for shape in sorted(shapes, key=layer):
        shape.paint(canvas, ids.get(segment(shape), VOID))
    segments = {id: (id, meaning) for (meaning, _), id in ids.items() if meaning}
    return Panoptic.from_codes(canvas, segments.get)
