"""Overlapping shapes, as drawing tools store them, flattened into panoptic labels."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import cv2
import numpy as np

from sunet.data.formats.base import Format
from sunet.data.formats.classes import drawn_classes
from sunet.data.formats.stencils import Size, Stencil
from sunet.data.records import ReadOptions, Record, panoptic_from_codes
from sunet.io.pictures import check_pixel_limit
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.structures.segments import BACKGROUND, VOID, Meaning, Panoptic, check_segment_limit
from sunet.utils.errors import InputError

BOXES_NOTE = "Objects with a box but no outline, whose boxes are ignored"


class Region(Enum):
    """What a shape marks, if not a class."""

    IGNORED = auto()  # void, on top of all else
    BOX = auto()  # around an object that has no outline: void, but under the things
    ERASED = auto()  # background, cut out of the shapes before it


class Shape(NamedTuple):
    """One drawn shape. A record of a `ShapeFormat` has a list of them as its `segments_info`.

    Attributes:
        label: a category id or a region; a class's name until `number_classes` has run.
        trace: finds its pixels in a picture of some size.
        group: shapes of one thing class and group are pieces of one object.
    """

    label: int | str | Region
    trace: Callable[[Size], Stencil]
    group: Hashable = None
    iscrowd: bool = False


class ShapeFormat(Format):
    """A format whose records list their shapes."""

    def list_objects(self, record: Record, labels: LabelSpace) -> list[int]:
        objects = dict.fromkeys(_segments(record["segments_info"], labels))
        meanings = [meaning for meaning, _ in objects if isinstance(meaning, Meaning)]
        return [m.category.id for m in meanings if m.category.isthing and not m.iscrowd]

    def count_oddities(self, record: Record, labels: LabelSpace, truth: Panoptic) -> Counter[str]:
        visible = sum(segment.isthing and not segment.iscrowd for segment in truth.segments)
        lost = len(self.list_objects(record, labels)) - visible
        return Counter({"Objects that are wholly hidden by others, or outside their picture": lost})


def number_classes(
    records: list[Record], options: ReadOptions, is_stuff: Callable[[str], bool]
) -> LabelSpace:
    """Find the classes that the records' shapes name, and put ids in place of the names."""
    names = (s.label for r in records for s in r["segments_info"] if isinstance(s.label, str))
    labels, ids = drawn_classes(Counter(names), options, is_stuff)
    for record in records:
        shapes = record["segments_info"]
        record["segments_info"] = [s._replace(label=ids.get(s.label, s.label)) for s in shapes]
    return labels


def decode_later_on_top(record: Record, labels: LabelSpace) -> Panoptic:
    return flatten_shapes(record, labels, record["segments_info"], by_size=False)


def decode_smaller_on_top(record: Record, labels: LabelSpace) -> Panoptic:
    """For formats with no order of depth, where a cup should still lie on its table."""
    return flatten_shapes(record, labels, record["segments_info"], by_size=True)


def flatten_shapes(
    record: Record, labels: LabelSpace, shapes: Sequence[Shape], by_size: bool
) -> Panoptic:
    """Things cover stuff. Among either, the smaller shape is on top `by_size`, else the later.

    All shapes of a stuff class form one segment, and so do the crowds of a thing class.
    """
    size = record["height"], record["width"]
    if min(size) < 1:
        raise InputError(f"its size is unknown, since {record['file_name']} cannot be read")
    check_pixel_limit(*size, str(record["pan_seg_file_name"]))
    segments = _segments(shapes, labels)
    drawn = dict.fromkeys(segment for segment in segments if isinstance(segment[0], Meaning))
    check_segment_limit(len(drawn))

    # Each pixel holds the number of the shape on top, counted from 1.
    canvas, depths = np.zeros(size, dtype=np.int32), np.zeros(len(shapes) + 1, dtype=np.int64)
    for number, (shape, (meaning, _)) in enumerate(zip(shapes, segments), 1):
        window, mask = shape.trace(size).over(canvas)
        if meaning is not Region.ERASED:
            area = np.count_nonzero(mask) if by_size else 0
            depths[number] = _layer(meaning) * (canvas.size + 1) - area
            mask = mask & (depths[window] <= depths[number]) if window.any() else mask
        np.copyto(window, number, where=mask)

    has_stuff = any(category != UNLABELLED for category in labels.stuff)
    if has_stuff and record["unlabelled"] == BACKGROUND:
        canvas[_hairlines(canvas == 0)] = -1
    ids = {segment: id for id, segment in enumerate(drawn, 1)}

    def decode(number: int) -> tuple[int, Meaning] | int:
        meaning = segments[number - 1][0] if number > 0 else None
        if isinstance(meaning, Meaning):
            return ids[segments[number - 1]], meaning
        return record["unlabelled"] if number == 0 or meaning is Region.ERASED else VOID

    return panoptic_from_codes(canvas, decode)


def _segments(
    shapes: Sequence[Shape], labels: LabelSpace
) -> list[tuple[Meaning | Region, Hashable]]:
    """For each shape, its meaning and what tells its segment from others of that meaning."""
    segments: list[tuple[Meaning | Region, Hashable]] = []
    for number, shape in enumerate(shapes):
        if isinstance(shape.label, Region):
            segments.append((shape.label, None))
            continue
        category = labels.by_id[int(shape.label)]
        is_object = category.isthing and not shape.iscrowd
        group = number if shape.group is None else str(shape.group)
        meaning = Meaning(category, category.isthing and shape.iscrowd)
        segments.append((meaning, group if is_object else None))
    return segments


def _layer(meaning: Meaning | Region) -> int:
    """From the bottom: stuff, boxes, crowds, objects, ignored regions."""
    if isinstance(meaning, Region):
        return 2 if meaning is Region.BOX else 5
    return (3 if meaning.iscrowd else 4) if meaning.category.isthing else 1


def _hairlines(gaps: np.ndarray) -> np.ndarray:
    """The (H, W) gaps that are too narrow to be meant: where neighbouring outlines fail to meet.

    Those are up to 4 pixels wide in small pictures, and up to 14 in large ones.
    """
    side = min(max(max(gaps.shape) // 200, 5), 15) | 1
    square = np.ones((side, side), dtype=np.uint8)
    cores = cv2.erode(gaps.view(np.uint8), square, borderValue=(0,))
    return gaps & (cv2.dilate(cores, square) == 0)
