"""A labelme folder: a JSON of shapes for each picture."""

import math
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from sunet.data.formats.coco import Json, needs_stuff, pair_by_name
from sunet.data.formats.shapes import Shape, flatten_shapes
from sunet.data.records import Dataset, ReadOptions, Record, embedded, make_record
from sunet.io.coco_panoptic import is_prediction_file, prediction_folders
from sunet.io.files import read_json
from sunet.io.pictures import find_files, open_image
from sunet.structures.labels import UNLABELLED, Category, LabelSpace, name_key
from sunet.structures.segments import Meaning, Panoptic
from sunet.utils.errors import InputError

IGNORED_LABELS = ("__ignore__", "_background_")
# The fewest points of each kind of shape that encloses an area. Points and lines do not.
AREAS = {"polygon": 3, "oriented_rectangle": 3, "rectangle": 2, "circle": 2, "mask": 2}


def read_labelme(folder: Path, options: ReadOptions) -> Dataset | None:
    files, problems, json_files = {}, [], find_files(folder, frozenset({".json"}))
    pictures = find_files(folder)
    namesakes = {picture.with_suffix("") for picture in pictures}
    for path in json_files:
        try:
            content = read_json(path)
        except InputError as error:  # other files, such as a run's metrics, are not our concern
            if b'"shapes"' in path.read_bytes() or path.with_suffix("") in namesakes:
                problems.append(str(error))
            continue
        if isinstance(content, dict) and "shapes" in content:
            files[path] = {**content, "imageData": bool(content.get("imageData"))}
    if not files and not any(b'"shapes"' in path.read_bytes() for path in json_files if problems):
        return None

    names = [path.relative_to(folder).with_suffix("").as_posix() for path in files]
    elsewhere = pair_by_name([f"{name}.jpg" for name in names], options.images or folder)
    records = []
    for (path, content), name, namesake in zip(files.items(), names, elsewhere):
        try:
            shapes = [shape for entry in content["shapes"] if (shape := _read_shape(entry))]
            picture = _find_picture(path, content, namesake, options.images)
            size = {"height": content.get("imageHeight"), "width": content.get("imageWidth")}
            records.append(make_record(picture, name, _decode, path, segments_info=shapes, **size))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            problems.append(
                f"{path}: a shape's label or points are wrong ({error!r}). Save it again in labelme"
            )
    labelled = {Path(record["file_name"]).resolve() for record in records}
    outputs = [
        f for path in json_files if is_prediction_file(path) for f in prediction_folders(path)
    ]
    records += [
        make_record(picture, picture.relative_to(folder).with_suffix("").as_posix(), _decode)
        for picture in pictures
        if picture.resolve() not in labelled and not any(map(picture.is_relative_to, outputs))
    ]

    uses = Counter(shape["label"] for record in records for shape in record["segments_info"])
    commonest_last = sorted(uses.keys() - {*IGNORED_LABELS}, key=lambda name: (uses[name], name))
    classes = sorted({name_key(name): name for name in commonest_last}.values())
    if options.stuff_keys() is None and classes:
        problems.append(needs_stuff(folder, "labelme files mark no classes as stuff", classes))
    return Dataset(str(folder), "labelme", _label_space(classes, options), records, tuple(problems))


def listed_meanings(record: Record, labels: LabelSpace) -> list[Meaning]:
    """Of each shape, but for the ignored ones."""
    return [shape.meaning for shape in _shapes(record, labels) if shape.meaning]


def _label_space(names: list[str], options: ReadOptions) -> LabelSpace:
    """labelme has no list of classes. Known ones keep their ids, and new ones follow by name."""
    known = [c for c in options.known.categories if c != UNLABELLED] if options.known else []
    first = max((category.id for category in known), default=0) + 1
    taken, stuff = {name_key(category.name) for category in known}, options.stuff_keys() or ()
    new = [name for name in names if name_key(name) not in taken]
    return LabelSpace(
        known + [Category.named(id, n, name_key(n) not in stuff) for id, n in enumerate(new, first)]
    )


def _find_picture(path: Path, content: Json, namesake: str | None, images: Path | None) -> Path:
    stated = path.parent / (content.get("imagePath") or f"{path.stem}.jpg").replace("\\", "/")
    candidates = [stated, path.parent / stated.name, namesake]
    if images:
        candidates = [namesake, images / stated.name, stated]
    found = next((Path(file) for file in candidates if file and Path(file).is_file()), None)
    return found or (path if content["imageData"] else stated)


def _read_shape(entry: Json) -> Json | None:
    kind = entry.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in entry["points"]]
    if len(points) < AREAS.get(kind, math.inf):
        return None
    label, group = entry["label"].strip(), entry.get("group_id")
    if not label or not np.isfinite(points).all():
        raise ValueError(f"label {label!r} at {points[:3]}")
    return {
        "label": label,
        "group": group,
        "kind": kind,
        "points": points,
        "mask": entry.get("mask"),
    }


def _decode(record: Record, labels: LabelSpace) -> Panoptic:
    return flatten_shapes(record, _shapes(record, labels))


def _shapes(record: Record, labels: LabelSpace) -> list[Shape]:
    meanings = {name_key(category.name): Meaning(category) for category in labels.categories}
    return [
        Shape(
            None if s["label"] in IGNORED_LABELS else meanings[name_key(s["label"])],
            n if s["group"] is None else str(s["group"]),
            partial(_paint, s),
        )
        for n, s in enumerate(record["segments_info"])
    ]


def _paint(shape: Json, canvas: np.ndarray, id: int) -> None:
    """Outlines count as inside, as in labelme's own converters. Only the shape's box is drawn."""
    points = np.array(shape["points"])
    if shape["kind"] == "circle":
        points = points[0] + np.array([[-1], [1]]) * math.dist(*points[:2])
    height, width = canvas.shape
    left, top = points.min(axis=0).clip(0, (width, height)).astype(int)
    right, bottom = (points.max(axis=0) + 2).clip(0, (width, height)).astype(int)
    stencil = Image.new("L", (right - left, bottom - top))
    points -= (left, top)
    box: Any = [*points.min(axis=0), *points.max(axis=0)]
    match shape["kind"]:
        case "mask":
            with open_image("a mask", embedded(shape["mask"] or "")) as mask:
                stencil.paste(mask.convert("L"), (int(box[0]), int(box[1])))
        case "rectangle":
            ImageDraw.Draw(stencil).rectangle(box, fill=1)
        case "circle":
            ImageDraw.Draw(stencil).ellipse(box, fill=1)
        case _:
            ImageDraw.Draw(stencil).polygon(points.ravel().tolist(), fill=1)
    canvas[top:bottom, left:right][np.asarray(stencil) > 0] = id
