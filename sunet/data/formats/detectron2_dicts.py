"""Data sets that the user's code has entered in Detectron2's `DatasetCatalog`."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sunet.data.formats.coco import Json, check_coco
from sunet.data.formats.coco_instances import read_coco_instances
from sunet.data.formats.coco_panoptic import read_coco_panoptic
from sunet.data.formats.masks import read_mask
from sunet.data.formats.shapes import Shape, flatten_shapes
from sunet.data.formats.stencils import Size, Stencil
from sunet.data.records import Dataset, ReadOptions, Record, check_same_size
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.runs import Runs
from sunet.structures.segments import Panoptic
from sunet.utils.problems import refusal


def read_dicts(name: str, dicts: list[Json], metadata: Any, options: ReadOptions) -> Dataset:
    """Read Detectron2's standard dicts: objects, semantic masks, both, or panoptic PNGs."""
    things, stuff = _classes(metadata, "thing", 0), {}
    fields = {field for entry in dicts for field in entry}
    if {"sem_seg_file_name", "pan_seg_file_name"} & fields:
        stuff = _classes(metadata, "stuff", len(things))
        # Stuff lists often repeat the thing classes, or have one entry for them all.
        taken = {"things"} | {category.name for category in things.values()}
        stuff = {number: c for number, c in stuff.items() if c.name not in taken}
    if not things and not stuff:
        fix = "Set them with MetadataCatalog.get(name).set(thing_classes=[...])"
        raise refusal(name, "is registered without `thing_classes` or `stuff_classes`", fix)
    if not all("file_name" in entry for entry in dicts):
        raise refusal(name, "has a dict without `file_name`", "Add it")
    images = [
        {"id": entry.get("image_id", number), "file_name": str(Path(entry["file_name"]).absolute())}
        | {side: entry.get(side) for side in ("height", "width")}
        for number, entry in enumerate(dicts)
    ]
    if "pan_seg_file_name" in fields:
        dataset = _read_panoptic(Path(name), dicts, images, things, stuff)
    else:
        dataset = _read_objects(Path(name), dicts, images, things, stuff, options)
    for record, entry in zip(dataset.records, dicts):
        record["name"] = Path(record["file_name"]).stem
        if "pan_seg_file_name" in fields:
            continue
        if semantic := entry.get("sem_seg_file_name"):
            ignored = metadata.get("ignore_label", 255)
            record["decode"] = partial(_decode_with_stuff, stuff, ignored)
            record["pan_seg_file_name"] = str(semantic)
        elif record["pan_seg_file_name"]:  # there is no label file, so messages name the picture
            record["pan_seg_file_name"] = record["file_name"]
    return dataset


def _classes(metadata: Any, kind: str, first_id: int) -> dict[int, Category]:
    """The classes by their numbers in the dicts, with the data set's own ids where it has any."""
    own_ids = metadata.get(f"{kind}_dataset_id_to_contiguous_id") or {}
    ids = {number: id for id, number in own_ids.items()}
    if kind == "stuff" and not ids:
        first_id = max([first_id - 1, *metadata.get("thing_dataset_id_to_contiguous_id", ())]) + 1
    return {
        number: Category.named(ids.get(number, first_id + number), name, kind == "thing")
        for number, name in enumerate(metadata.get(f"{kind}_classes") or ())
    }


def _id_of(classes: dict[int, Category], source: Path, entry: Json) -> int:
    if (category := classes.get(entry.get("category_id", -1))) is None:
        cause = f"has category_id {entry.get('category_id')}, which its class names do not reach"
        raise refusal(source, cause, "Number the classes from 0, in the order of their names")
    return category.id


def _read_objects(
    source: Path,
    dicts: list[Json],
    images: list[Json],
    things: dict[int, Category],
    stuff: dict[int, Category],
    options: ReadOptions,
) -> Dataset:
    annotations = [
        {
            "image_id": image["id"],
            "category_id": _id_of(things, source, annotation),
            "segmentation": annotation.get("segmentation"),
            "iscrowd": annotation.get("iscrowd"),
        }
        for image, entry in zip(images, dicts)
        for annotation in entry.get("annotations") or ()
    ]
    categories = [{"id": c.id, "name": c.name} for c in (*things.values(), *stuff.values())]
    content = {"categories": categories, "images": images, "annotations": annotations}
    names = (*(options.stuff or ()), *(category.name for category in stuff.values()))
    names += tuple(c.name for c in things.values() if options.is_stuff(c.name))
    dataset = read_coco_instances(source, _as_parsed(source, content), ReadOptions(stuff=names))
    # Semantic masks label the whole scene, so what they leave out is void.
    return replace(dataset, labels=LabelSpace(dataset.labels.categories[1:])) if stuff else dataset


def _read_panoptic(
    source: Path,
    dicts: list[Json],
    images: list[Json],
    things: dict[int, Category],
    stuff: dict[int, Category],
) -> Dataset:
    def listed(segment: Json) -> Json:
        isthing = segment.get("isthing", segment.get("category_id") not in stuff)
        return segment | {"category_id": _id_of(things if isthing else stuff, source, segment)}

    annotations = [
        {
            "image_id": image["id"],
            "file_name": str(Path(entry["pan_seg_file_name"]).absolute()),
            "segments_info": [listed(segment) for segment in entry.get("segments_info", ())],
        }
        for image, entry in zip(images, dicts)
        if entry.get("pan_seg_file_name")
    ]
    content = _as_parsed(source, {"images": images, "annotations": annotations})
    labels = LabelSpace([*things.values(), *stuff.values()])
    return read_coco_panoptic(source, content, ReadOptions(), labels)


def _as_parsed(source: Path, content: Json) -> Json:
    return check_coco(source, _plain(content))


def _plain(value: Any) -> Any:
    """As JSON would have it. The dicts may hold NumPy's numbers, and RLE as bytes."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) is float else _plain(item) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.decode() if isinstance(value, bytes) else value


def _decode_with_stuff(
    stuff: dict[int, Category], ignored: int, record: Record, labels: LabelSpace
) -> Panoptic:
    values = read_mask(str(record["pan_seg_file_name"])).values
    check_same_size(record, values.shape, (record["height"], record["width"]))

    def trace(value: int, size: Size) -> Stencil:
        return Stencil(0, 0, values == value)

    present = [value for value in Runs(values).ids.tolist() if value in stuff and value != ignored]
    shapes = [Shape(stuff[value].id, partial(trace, value)) for value in present]
    return flatten_shapes(record, labels, shapes + record["segments_info"], by_size=True)
