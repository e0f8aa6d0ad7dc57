"""COCO panoptic: a JSON of segments, and a PNG of segment ids for each image."""

import os
from collections.abc import Mapping
from pathlib import Path

from sunet.data.formats.coco import (
    Json,
    image_records,
    marks_things,
    read_categories,
    without_suffix,
)
from sunet.data.records import Dataset, ReadOptions, Record
from sunet.io.coco_panoptic import read_id_png
from sunet.structures.labels import LabelSpace
from sunet.structures.runs import Runs
from sunet.structures.segments import VOID, Meaning, Panoptic, check_segment_limit, id_mismatches
from sunet.utils.errors import InputError


def read_coco_panoptic(
    path: Path,
    content: Json,
    options: ReadOptions,
    labels: LabelSpace | None = None,
    png_folder: Path | None = None,
) -> Dataset:
    """Read a parsed panoptic JSON. Given `labels`, the file needs no categories of its own."""
    problems: list[str] = []
    decode = decode_panoptic
    if labels is None:
        labels = read_categories(path, content.get("categories", []), options, problems)
        if labels.things and not marks_things(content["categories"]):
            decode = _decode_merging_stuff
    annotations = content.get("annotations", [])
    pngs = [annotation["file_name"].replace("\\", "/") for annotation in annotations]
    ids = [
        a["image_id"] if "image_id" in a else without_suffix(png)
        for a, png in zip(annotations, pngs)
    ]
    images = content.get("images") or [{"id": id, "file_name": png} for id, png in zip(ids, pngs)]
    records = image_records(path, images, options, decode, problems)
    folder = str(png_folder or _find_pngs(path, pngs))
    for annotation, id, png in zip(annotations, ids, pngs):
        record = records.get(str(id))
        if record is None:
            problems.append(f"{path}: image id {id!r} is annotated but not in `images`. Add it")
        elif record["pan_seg_file_name"]:
            problems.append(f"{path}: image id {id!r} has two annotations. Keep one")
        else:
            record["pan_seg_file_name"] = os.path.join(folder, png)  # noqa: PTH118 (10× faster)
            record["segments_info"] = list(annotation["segments_info"])
    return Dataset(str(path), "coco_panoptic", labels, list(records.values()), tuple(problems))


def decode_panoptic(record: Record, labels: LabelSpace) -> Panoptic:
    check_segment_limit(len(record["segments_info"]))
    meanings, faults = listed_segments(record, labels)
    ids = read_id_png(str(record["pan_seg_file_name"]))
    if faults:
        listed = (
            segment.get("id") for segment in record["segments_info"] if isinstance(segment, dict)
        )
        numbers = (int(str(id)) for id in listed if str(id).isdecimal())
        raise InputError("\n".join(faults + id_mismatches(Runs(ids), numbers)))
    return Panoptic(ids, meanings)


def listed_segments(record: Record, labels: LabelSpace) -> tuple[dict[int, Meaning], list[str]]:
    """The JSON's side of an image's labels, and its faults. `area` and `bbox` are not trusted."""
    meanings: dict[int, Meaning] = {}
    faults = []
    for segment in record["segments_info"]:
        try:
            id, category_id = int(segment["id"]), int(segment["category_id"])
            iscrowd = bool(int(segment.get("iscrowd") or 0))
        except (KeyError, TypeError, ValueError):
            faults.append(f"the segment {segment} needs a numeric id and category_id. Add them")
            continue
        if id == VOID:
            faults.append("a segment has id 0, which stands for void. Number segments from 1")
        elif id in meanings:
            faults.append(f"segment id {id} is listed twice. Give each segment its own")
        elif category_id not in labels.by_id:
            faults.append(
                f"segment {id} has category_id {category_id}, which is not among the categories. "
                "Add that category, or correct the id"
            )
        else:
            meanings[id] = Meaning(labels.by_id[category_id], iscrowd, segment.get("score"))
    return meanings, faults


def listed_meanings(record: Record, labels: LabelSpace) -> list[Meaning]:
    return list(listed_segments(record, labels)[0].values())


def fold_segments(panoptic: Panoptic, labels: LabelSpace, folds: Mapping[int, int]) -> Panoptic:
    """Move segments to the category that `folds` names, and void those of none in `labels`.

    Each stuff class becomes one segment, which is never a crowd.
    """
    segments: dict[int, tuple[int, Meaning]] = {}
    stuff_ids: dict[int, int] = {}
    for segment in panoptic.segments:
        if category := labels.by_id.get(folds.get(segment.category, segment.category)):
            id = segment.id if category.isthing else stuff_ids.setdefault(category.id, segment.id)
            segments[segment.id] = id, Meaning(category, segment.iscrowd and category.isthing)
    return Panoptic.from_codes(panoptic.ids, segments.get)


def _decode_merging_stuff(record: Record, labels: LabelSpace) -> Panoptic:
    """A tool that knows no stuff makes a segment of every shape."""
    return fold_segments(decode_panoptic(record, labels), labels, {})


def _find_pngs(path: Path, pngs: list[str]) -> Path:
    """The folder named like the JSON, as COCO has it, or another usual place."""
    usual = [path.with_suffix(""), path.parent / "panoptic", path.parent / "masks", path.parent]
    samples = pngs[:: len(pngs) // 8 + 1]
    return next((f for f in usual if any((f / png).is_file() for png in samples)), usual[0])
