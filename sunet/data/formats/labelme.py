"""labelme: a JSON of shapes for each picture."""

import filecmp
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from PIL import Image, ImageDraw

from sunet.data.formats.classes import counted, needs_stuff
from sunet.data.formats.pairing import find_pictures, name_in
from sunet.data.formats.parsing import mentions, validate
from sunet.data.formats.shapes import (
    Region,
    Shape,
    ShapeFormat,
    decode_later_on_top,
    number_classes,
)
from sunet.data.formats.stencils import Coordinate, Size, Stencil, box_around, read_embedded_mask
from sunet.data.records import Dataset, ReadOptions, Record, embedded, make_record
from sunet.io.coco_panoptic import is_prediction_file, prediction_folders
from sunet.io.drafts import is_draft
from sunet.io.files import read_json
from sunet.io.pictures import find_files
from sunet.structures.labels import name_key
from sunet.utils.errors import InputError
from sunet.utils.problems import Problem, problems_in

REGIONS = {"__ignore__": Region.IGNORED, "_background_": Region.ERASED}
# The fewest points of each kind of shape that encloses an area. Points and lines do not.
AREAS = {"polygon": 3, "oriented_rectangle": 3, "rectangle": 2, "circle": 2, "mask": 2}
JSON = frozenset({".json"})


class _Shape(Struct):
    label: Annotated[str, Meta(pattern=r"\S")]
    points: list[tuple[Coordinate, Coordinate]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None
    flags: Any = None


class _File(Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: str | None = None
    image_height: int | None = None
    image_width: int | None = None


class Labelme(ShapeFormat):
    name = "labelme"
    expects = "a folder with a JSON of shapes for each picture"
    follows_exif = True

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return any(mentions(file, '"shapes"') for file in find_files(path, JSON))

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        files = find_files(path, JSON)
        names = [name_in(path, file) for file in files]
        namesakes = find_pictures(names, options.images or path)
        records, skipped = [], []
        drafts: set[str] = set()
        problems: list[Problem] = []
        marks: set[tuple[str, bool]] = set()  # a class, and whether a shape's flag calls it stuff
        for file, name, namesake in zip(files, names, namesakes):
            try:
                parsed = read_json(file)
                if not (isinstance(parsed, dict) and "shapes" in parsed):
                    continue
                content = validate(parsed, _File, file, "Save it again in labelme")
            except InputError as error:
                if namesake or mentions(file, '"shapes"'):  # others are not our concern
                    problems += problems_in(error, file)
                continue
            shapes = []
            for entry in content.shapes:
                if shape := _read_shape(entry):
                    shapes.append(shape)
                else:
                    skipped.append(f"{entry.shape_type or 'polygon'!r} in {file.name}")
            drafts |= {name} if is_draft(parsed) else set()
            marks |= {
                (name_key(shape.label), shape.flags["stuff"] is True)
                for shape in content.shapes
                if isinstance(shape.flags, dict) and "stuff" in shape.flags
            }
            record = make_record(
                _find_picture(file, content, namesake, options.images),
                name,
                decode_later_on_top,
                file if shapes or not content.shapes else None,
                height=content.image_height,
                width=content.image_width,
                segments_info=shapes,
            )
            records.append(record)
        labelled = {Path(record["file_name"]).resolve() for record in records}
        superseded = _superseded(records, drafts)
        drafts -= superseded
        records = [record for record in records if record["name"] not in superseded]
        records += [
            make_record(picture, name_in(path, picture), decode_later_on_top)
            for picture in _own_pictures(path, files)
            if picture.resolve() not in labelled
        ]
        labels = number_classes(
            records, options, lambda name: (name_key(name), True) in marks or options.is_stuff(name)
        )
        if labels.things and not (options.tells_stuff or marks):
            names = [category.name for category in labels.things]
            problems.append(needs_stuff(path, "labelme files mark no classes as stuff", names))
        what = "Skipped points, lines and shapes of unknown types"
        notes = counted(len(skipped), what, dict.fromkeys(skipped))
        files_named = sorted(f"{name}.json" for name in drafts)
        notes += counted(
            len(drafts), "Files that are still the model's own", files_named, len(drafts)
        )
        return Dataset(
            str(path), self.name, labels, records, tuple(problems), notes=notes, lists_classes=False
        )


def _superseded(records: list[Record], drafts: set[str]) -> set[str]:
    """A model's draft gives way to a person's labels of the same picture, in another folder."""
    by_hand = defaultdict(list)
    records = [record for record in records if Path(record["file_name"]).is_file()]
    for record in records:
        if record["name"] not in drafts:
            by_hand[Path(record["name"]).name].append(record["file_name"])
    return {
        record["name"]
        for record in records
        if record["name"] in drafts
        for picture in by_hand[Path(record["name"]).name]
        if filecmp.cmp(picture, record["file_name"], shallow=False)
    }


def _own_pictures(folder: Path, json_files: list[Path]) -> list[Path]:
    """The pictures, without those that `predict` wrote among them."""
    predictions = [file for file in json_files if is_prediction_file(file)]
    outputs = [output for file in predictions for output in prediction_folders(file)]
    outs = [state.parent for state in folder.rglob(".sunet")]
    outputs += [out / name for out in outs for name in ("overlays", "panoptic", "images", "yolo")]
    return [file for file in find_files(folder) if not any(map(file.is_relative_to, outputs))]


def _find_picture(file: Path, content: _File, namesake: Path | None, images: Path | None) -> Path:
    stated = file.parent / (content.image_path or f"{file.stem}.jpg").replace("\\", "/")
    candidates = [stated, file.parent / stated.name, namesake]
    if images:
        candidates = [namesake, images / stated.name, stated]
    found = next((candidate for candidate in candidates if candidate and candidate.is_file()), None)
    return found or (file if content.image_data else stated)


def _read_shape(entry: _Shape) -> Shape | None:
    kind, label = (entry.shape_type or "polygon").strip().lower(), entry.label.strip()
    if len(entry.points) < AREAS.get(kind, math.inf):
        return None
    trace = partial(_trace, kind, np.array(entry.points), entry.mask or "")
    return Shape(REGIONS.get(label, label), trace, entry.group_id)


def _trace(kind: str, points: np.ndarray, mask: str, size: Size) -> Stencil:
    """Outlines count as inside, as in labelme's own converters."""
    if kind == "mask":
        left, top = points.min(axis=0).astype(int)
        return Stencil(top, left, read_embedded_mask(embedded(mask)))
    if kind == "circle":
        points = points[0] + np.array([[-1], [1]]) * math.dist(*points[:2])
    (left, top), (height, width) = box_around(points, size)
    image, points = Image.new("L", (width, height)), points - (left, top)
    box: Any = [*points.min(axis=0), *points.max(axis=0)]
    match kind:
        case "rectangle":
            ImageDraw.Draw(image).rectangle(box, fill=1)
        case "circle":
            ImageDraw.Draw(image).ellipse(box, fill=1)
        case _:
            ImageDraw.Draw(image).polygon(points.ravel().tolist(), fill=1)
    return Stencil(top, left, np.asarray(image) > 0)
