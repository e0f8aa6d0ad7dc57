"""COCO panoptic: a JSON of segments, and a PNG of segment ids for each image."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import Struct

from sunet.data.formats import coco
from sunet.data.formats.benchmarks import WILDDASH_FOLDS, recognise_benchmark
from sunet.data.formats.pairing import without_suffix
from sunet.data.formats.parsing import validate
from sunet.data.records import Dataset, ReadOptions, Record, label_place, panoptic_from_codes
from sunet.io.coco_panoptic import read_id_png
from sunet.structures.labels import UNLABELLED, Category, LabelSpace
from sunet.structures.runs import Runs
from sunet.structures.segments import VOID, Meaning, Panoptic, check_segment_limit, id_mismatches
from sunet.utils.problems import Problem, ProblemError, refusal

# Where Mapillary Vistas keeps a split's labels. Its 2.0 download has those of 1.2 too.
VISTAS_FOLDERS = ("panoptic", "v1.2/panoptic", "v2.0/panoptic")


class ListedSegment(Struct):
    """An entry of `segments_info`. Its `area` and `bbox` are not trusted."""

    id: int
    category_id: int
    iscrowd: coco.Flag = None
    score: float | None = None


class _Annotation(Struct):
    file_name: str
    segments_info: list[ListedSegment]
    image_id: int | str | None = None


class CocoPanoptic(coco.CocoFormat):
    name = "coco_panoptic"
    expects = "a JSON of segments with a folder of PNGs, or a folder with both"
    word = "panoptic"

    def find_files(self, path: Path) -> list[Path]:
        vistas = [f for at in VISTAS_FOLDERS for f in sorted(path.glob(f"{at}/panoptic_20*.json"))]
        return vistas[:1] or super().find_files(path)

    def read(self, path: Path, options: ReadOptions, png_folder: Path | None = None) -> Dataset:
        content, is_panoptic = coco.parse_coco(path)
        if not is_panoptic:
            raise refusal(
                path, "has no segments, only boxes or captions", "Export polygons or masks"
            )
        unmarked = "the categories have no `isthing`"
        labels, problems = coco.read_categories(path, content, options, unmarked)
        dataset = read_coco_panoptic(path, content, options, labels, png_folder)
        dataset = recognise_benchmark(dataset, options)

        listed = [s for record in dataset.records for s in record["segments_info"]]
        things = {category.id for category in labels.things}
        flags = [bool(s.iscrowd) for s in listed if s.category_id in things]
        if flags and not dataset.kind and not coco.crowds_are_meant(content, flags):
            for segment in listed:
                segment.iscrowd = False
        is_folded = dataset.kind in ("viper", "wilddash") or not coco.marks_kinds(content, options)
        folds = WILDDASH_FOLDS if dataset.kind == "wilddash" else {}
        for record in dataset.records:
            if is_folded:
                record["decode"] = partial(_decode_folded, labels, folds)
            # An image that nobody has labelled yet must not be learned as background.
            is_blank = not record["segments_info"] and not coco.is_predicted(content)
            if is_blank and (labels.background or options.unlabelled == "background"):
                record["pan_seg_file_name"] = None
        if dataset.has_labels and not listed and not coco.is_predicted(content):
            problems.append(Problem(path, "no image has a segment", "Export the labels again"))
        if not is_folded:
            problems += [p for record in dataset.records for p in _faults(record, labels)]
        notes = () if dataset.kind else coco.notes_on(content, flags)
        return replace(dataset, problems=(*problems, *dataset.problems), notes=notes)

    def list_objects(self, record: Record, labels: LabelSpace) -> list[int]:
        if record["decode"] is not decode_panoptic:  # folding may change the classes
            return super().list_objects(record, labels)
        listed = [labels.by_id[s.category_id] for s in record["segments_info"] if not s.iscrowd]
        return [category.id for category in listed if category.isthing]


def read_coco_panoptic(
    path: Path,
    content: coco.Json,
    options: ReadOptions,
    labels: LabelSpace,
    png_folder: Path | None = None,
) -> Dataset:
    """Read what `parse_coco` returned just as it is, in the given classes."""
    annotations = validate(content["annotations"], list[_Annotation], path, coco.FIX)
    pngs = [annotation.file_name.replace("\\", "/") for annotation in annotations]
    ids = [
        without_suffix(png) if annotation.image_id is None else annotation.image_id
        for annotation, png in zip(annotations, pngs)
    ]
    images = content["images"] or [{"id": id, "file_name": png} for id, png in zip(ids, pngs)]
    records, problems = coco.image_records(path, images, options, decode_panoptic)
    usual = [path.with_suffix(""), path.parent / "panoptic", path.parent / "masks", path.parent]
    folder = png_folder or next((f for f in usual if coco.holds_some(f, pngs)), usual[0])
    for annotation, id, png in zip(annotations, ids, pngs):
        record = records.get(str(id))
        if record is None:
            cause = f"image id {id!r} is annotated but not in `images`"
            problems.append(Problem(path, cause, "Add it"))
        elif record["pan_seg_file_name"]:
            problems.append(Problem(path, f"image id {id!r} has two annotations", "Keep one"))
        else:
            record["pan_seg_file_name"] = os.path.join(folder, png)  # noqa: PTH118 (10× faster)
            record["segments_info"] = annotation.segments_info
    return Dataset(str(path), CocoPanoptic.name, labels, list(records.values()), tuple(problems))


def decode_panoptic(record: Record, labels: LabelSpace) -> Panoptic:
    listed = record["segments_info"]
    check_segment_limit(len(listed))
    file, image = label_place(record)
    ids = read_id_png(file)
    if record["unlabelled"] != VOID:
        ids = np.where(ids == VOID, np.int32(record["unlabelled"]), ids)
    runs = Runs(ids)
    mismatches = id_mismatches(runs, (segment.id for segment in listed))
    if problems := _faults(record, labels) + [Problem(file, m, image=image) for m in mismatches]:
        raise ProblemError(*problems)
    meanings = {
        s.id: Meaning(labels.by_id[s.category_id], bool(s.iscrowd), s.score) for s in listed
    }
    return Panoptic(ids, meanings, runs)


def _faults(record: Record, labels: LabelSpace) -> list[Problem]:
    """What is wrong with an image's list of segments."""
    faults, seen = [], set()
    for segment in record["segments_info"]:
        if segment.id == VOID:
            faults.append(("a segment has id 0, which stands for void", "Number segments from 1"))
        elif segment.id in seen:
            faults.append((f"segment id {segment.id} is listed twice", "Give each segment its own"))
        elif segment.category_id not in labels.by_id or segment.category_id == UNLABELLED.id:
            cause = (
                f"segment {segment.id} has category_id {segment.category_id}, which is not listed"
            )
            faults.append((cause, "Add that category, or correct the id"))
        seen.add(segment.id)
    file, image = label_place(record) if faults else ("", "")
    return [Problem(file, cause, fix, image) for cause, fix in faults]


def _decode_folded(
    listed: LabelSpace, folds: Mapping[int, int], record: Record, labels: LabelSpace
) -> Panoptic:
    """Move segments from the `listed` classes into `labels`, by id or as `folds` says.

    Those of other classes are void. Each stuff class becomes one segment, which is never a crowd,
    and stuff that is folded into a thing class is a crowd of it.
    """
    entries = [segment for segment in record["segments_info"] if segment.id != VOID]
    panoptic = decode_panoptic({**record, "segments_info": entries}, listed)
    segments: dict[int, tuple[int, Meaning] | int] = {}
    shared_ids: dict[Category, int] = {}
    for segment in panoptic.segments:
        category = labels.by_id.get(folds.get(segment.category, segment.category))
        if category is None:
            segments[segment.id] = VOID
            continue
        was_stuff = segment.category in folds and not segment.isthing
        iscrowd = category.isthing and (segment.iscrowd or was_stuff)
        is_object = category.isthing and not iscrowd
        id = segment.id if is_object else shared_ids.setdefault(category, segment.id)
        segments[segment.id] = id, Meaning(category, iscrowd)
    return panoptic_from_codes(panoptic.ids, lambda id: segments.get(id, id))
