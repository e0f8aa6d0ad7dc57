"""COCO instances: polygons or run-length masks in one JSON."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as rle

from sunet.data.formats.coco import Json, image_records, read_categories
from sunet.data.formats.shapes import Shape, flatten_shapes
from sunet.data.records import Dataset, ReadOptions, Record
from sunet.io.pictures import check_pixel_limit
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Meaning, Panoptic, check_segment_limit
from sunet.utils.errors import InputError

# By this, CVAT's and Datumaro's files are known. Their `iscrowd` only means "stored as a mask".
DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]


def read_coco_instances(path: Path, content: Json, options: ReadOptions) -> Dataset:
    problems: list[str] = []
    labels = read_categories(path, content.get("categories", []), options, problems)
    problems = [
        problem.replace("the categories have", "an instances JSON, not a panoptic one, has")
        for problem in problems
    ]
    records = image_records(path, content["images"], options, _decode, problems)
    for record in records.values():
        record["pan_seg_file_name"], record["segments_info"] = str(path), []
    has_crowds = content.get("licenses") != DATUMARO_LICENSES
    for annotation in content["annotations"]:
        place = f"{path}: annotation {annotation.get('id')!r}"
        category = labels.by_id.get(int(annotation["category_id"]))
        if str(annotation["image_id"]) not in records:
            problems.append(
                f"{place} is of image {annotation['image_id']!r}, which is not in `images`. Add it"
            )
        elif category is None:
            problems.append(
                f"{place} has category_id {annotation['category_id']}, which is not listed. Add it"
            )
        elif not _encloses_pixels(annotation.get("segmentation")):
            problems.append(
                f"{place} has no mask, and no polygon of three points in pixels. Outline it"
            )
        else:
            iscrowd = has_crowds and category.isthing and bool(int(annotation.get("iscrowd") or 0))
            entry = category.id, iscrowd, annotation["segmentation"]
            records[str(annotation["image_id"])]["segments_info"].append(entry)
    return Dataset(str(path), "coco_instances", labels, list(records.values()), tuple(problems))


def listed_meanings(record: Record, labels: LabelSpace) -> list[Meaning]:
    return [Meaning(labels.by_id[id], iscrowd) for id, iscrowd, _ in record["segments_info"]]


def _encloses_pixels(segmentation: Any) -> bool:
    """False for no polygon, for lines, and for coordinates from 0 to 1."""
    if not segmentation or isinstance(segmentation, dict):
        return bool(segmentation)
    pieces = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return any(len(piece) >= 6 and max(piece) > 1 for piece in pieces)


def _decode(record: Record, labels: LabelSpace) -> Panoptic:
    """The format has no depth order, so small shapes go over large ones: a cup over its table."""
    size, entries = (record["height"], record["width"]), record["segments_info"]
    check_pixel_limit(*size, record["pan_seg_file_name"])
    check_segment_limit(sum(labels.by_id[entry[0]].isthing for entry in entries))
    shapes = []
    for number, (category_id, iscrowd, segmentation) in enumerate(entries if all(size) else ()):
        if (code := _run_lengths(segmentation, size)) is not None:
            shape = Shape(
                Meaning(labels.by_id[category_id], iscrowd), number, partial(_paint, code)
            )
            shapes.append((-int(rle.area(code)), shape))
    return flatten_shapes(record, [shape for _, shape in sorted(shapes, key=lambda pair: pair[0])])


def _run_lengths(segmentation: Any, size: tuple[int, int]) -> Json | None:
    """Any form of COCO segmentation as compressed RLE; None for polygons without area."""
    try:
        if isinstance(segmentation, dict):
            if tuple(segmentation["size"]) != size:
                raise InputError(
                    f"a mask's size is {segmentation['size']}, but the image's is {list(size)}. "
                    "Export both at one size"
                )
            is_compressed = isinstance(segmentation["counts"], str)
            return segmentation if is_compressed else rle.frPyObjects(segmentation, *size)
        pieces = segmentation if isinstance(segmentation[0], list) else [segmentation]
        # pycocotools walks along every edge, so a far-off point would take it for ever.
        reach = 4 * max(size)
        points = [
            np.array(piece, dtype=float).reshape(-1, 2).clip(-reach, reach) for piece in pieces
        ]
        polygons = [p.ravel().tolist() for p in points if len(p) > 2 and np.isfinite(p).all()]
        return rle.merge(rle.frPyObjects(polygons, *size)) if polygons else None
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError("a `segmentation` is neither polygons nor RLE. Export it again") from None


def _paint(code: Json, canvas: np.ndarray, id: int) -> None:
    try:
        mask = rle.decode(code)
    except ValueError:
        raise InputError("a mask's RLE is damaged. Export it again") from None
    x, y, width, height = rle.toBbox(code).astype(int)
    window = np.s_[y : y + height, x : x + width]
    canvas[window][mask[window] > 0] = id
