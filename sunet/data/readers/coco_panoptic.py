"""COCO panoptic: a JSON of segments, and a PNG of segment ids for each image."""

import os
from pathlib import Path

from sunet.data.readers.coco import Json, image_records, read_categories, without_suffix
from sunet.data.records import Dataset, ReadOptions, Record
from sunet.errors import InputError
from sunet.formats import read_id_png
from sunet.labels import LabelSpace
from sunet.segments import VOID, Meaning, Panoptic


def read_coco_panoptic(
    path: Path,
    content: Json,
    options: ReadOptions,
    labels: LabelSpace | None = None,
    png_folder: Path | None = None,
) -> Dataset:
    """Read a parsed panoptic JSON. Given `labels`, the file needs no categories of its own."""
    labels = labels or read_categories(path, content.get("categories", []), options)
    annotations = content.get("annotations", [])
    images = content.get("images") or [
        {"id": a.get("image_id", without_suffix(a["file_name"])), "file_name": a["file_name"]}
        for a in annotations
    ]
    records = image_records(path, images, options, decode_panoptic)
    folder = str(png_folder or _find_pngs(path, annotations))
    problems = []
    for annotation in annotations:
        image_id = annotation.get("image_id", None)
        record = records.get(without_suffix(annotation["file_name"]) if image_id is None else str(image_id))
        if record is None:
            problems.append(f"{path}: image id {image_id!r} is annotated but not in `images`. Add it")
        elif record["pan_seg_file_name"]:
            problems.append(f"{path}: image id {image_id!r} has two annotations. Keep one")
        else:
            png = annotation["file_name"].replace("\\", "/")
            record["pan_seg_file_name"] = os.path.join(folder, png)  # noqa: PTH118 (10× faster)
            record["segments_info"] = annotation["segments_info"]
    return Dataset(str(path), "coco_panoptic", labels, list(records.values()), tuple(problems))


def decode_panoptic(record: Record, labels: LabelSpace) -> Panoptic:
    return Panoptic(read_id_png(str(record["pan_seg_file_name"])), listed_segments(record, labels))


def listed_segments(record: Record, labels: LabelSpace) -> dict[int, Meaning]:
    """The JSON's side of an image's labels. Its `area` and `bbox` are not trusted."""
    meanings: dict[int, Meaning] = {}
    for segment in record["segments_info"]:
        try:
            id, category_id = int(segment["id"]), int(segment["category_id"])
            iscrowd = bool(int(segment.get("iscrowd") or 0))
        except (KeyError, TypeError, ValueError):
            raise InputError(f"the segment {segment} needs a numeric id and category_id") from None
        if id == VOID:
            raise InputError("a segment has id 0, which stands for void. Number segments from 1")
        if id in meanings:
            raise InputError(f"segment id {id} is listed twice. Give each segment its own")
        if category_id not in labels.by_id:
            raise InputError(
                f"segment {id} has category_id {category_id}, which is not among the categories. "
                "Add that category, or correct the id"
            )
        meanings[id] = Meaning(labels.by_id[category_id], iscrowd, segment.get("score"))
    return meanings


def _find_pngs(path: Path, annotations: list[Json]) -> Path:
    """The folder named like the JSON, as COCO has it, or another usual place."""
    usual = [path.with_suffix(""), path.parent / "panoptic", path.parent / "masks", path.parent]
    samples = [a["file_name"].replace("\\", "/") for a in annotations[:: len(annotations) // 8 + 1]]
    return next((f for f in usual if any((f / png).is_file() for png in samples)), usual[0])
