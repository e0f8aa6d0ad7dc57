"""Label Studio's own JSON export, with polygons."""

import re
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from msgspec import Struct

from sunet.data.formats.classes import counted, needs_stuff
from sunet.data.formats.pairing import find_pictures, without_suffix
from sunet.data.formats.parsing import files_in, mentions, validate
from sunet.data.formats.shapes import (
    BOXES_NOTE,
    Region,
    Shape,
    ShapeFormat,
    decode_later_on_top,
    number_classes,
)
from sunet.data.formats.stencils import Coordinate, box_outline, trace_fractions
from sunet.data.records import Dataset, ReadOptions, make_record
from sunet.io.files import read_json
from sunet.utils.errors import name_some
from sunet.utils.problems import Problem, refusal


class _Value(Struct):
    """Coordinates are percentages of the picture's width and height."""

    points: list[tuple[Coordinate, Coordinate]] | None = None
    polygonlabels: list[str] = []
    labels: list[str] = []
    x: Coordinate = 0
    y: Coordinate = 0
    width: Coordinate = 0
    height: Coordinate = 0


class _Result(Struct):
    type: str
    value: _Value | None = None
    original_height: int | None = None
    original_width: int | None = None


class _Annotation(Struct):
    result: list[_Result]
    was_cancelled: bool = False


class _Task(Struct):
    data: dict[str, Any]
    annotations: list[_Annotation] = []


class LabelStudio(ShapeFormat):
    name = "label_studio"
    expects = "Label Studio's JSON export, with the pictures beside it"
    follows_exif = True

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return bool(_exports(path))

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        if len(files := _exports(path)) > 1:
            raise refusal(path, "holds several exports", f"Name one: {name_some(files)}")
        return {"train": files[0]}

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        fix = 'In Label Studio, export as "JSON" or as "COCO"'
        tasks = validate(read_json(path), list[_Task], path, fix)
        files, folder = [_file_name(task) for task in tasks], options.images or path.parent
        names = [without_suffix(file) for file in files]
        # An upload gets a prefix of eight hexadecimal digits, which the user's own copy lacks.
        originals = find_pictures([re.sub("^[0-9a-f]{8}-", "", name) for name in names], folder)
        pictures = [a or b for a, b in zip(find_pictures(names, folder), originals)]
        records, disputed = [], []
        for task, file, name, picture in zip(tasks, files, names, pictures):
            done = [annotation for annotation in task.annotations if not annotation.was_cancelled]
            disputed += [name] * (len(done) > 1)
            results = done[-1].result if done else []
            sized = next((result for result in results if result.original_width), _Result(""))
            record = make_record(
                picture or folder / file,
                name,
                decode_later_on_top,
                path if done else None,
                height=sized.original_height,
                width=sized.original_width,
                segments_info=[shape for r in results if (shape := _read_shape(path, r))],
            )
            records.append(record)
        labels, problems = number_classes(records, options, options.is_stuff), []
        boxes = [r["name"] for r in records for s in r["segments_info"] if s.label is Region.BOX]
        if boxes and not labels.to_json():
            problems.append(Problem(path, "has no polygons, only boxes", "Outline the objects"))
        elif not options.tells_stuff:
            cause = "Label Studio's export marks no classes as stuff"
            problems.append(needs_stuff(path, cause, (c.name for c in labels.things)))
        notes = counted(len(boxes), BOXES_NOTE, dict.fromkeys(boxes))
        notes += counted(len(disputed), "Images annotated twice, whose last is read", disputed)
        return Dataset(
            str(path), self.name, labels, records, tuple(problems), notes=notes, lists_classes=False
        )


def _exports(path: Path) -> list[Path]:
    files = files_in(path, ".json") if path.is_dir() else [path] * (path.suffix.lower() == ".json")
    return [file for file in files[:20] if _is_list(file) and mentions(file, '"original_width"')]


def _is_list(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as content:
        return content.read(64).partition(b"{")[0].count(b"[") == 1


def _file_name(task: _Task) -> str:
    """The last part of an upload's path, of a URL, or of a local file's `?d=`."""
    texts = [
        text for text in (task.data.get("image"), *task.data.values()) if isinstance(text, str)
    ]
    paths = [unquote(text.rpartition("?d=")[2].partition("?")[0]) for text in texts]
    path = next((path for path in paths if without_suffix(path) != path), "")
    return re.split(r"[/\\]", path)[-1]


def _read_shape(path: Path, result: _Result) -> Shape | None:
    if result.type.startswith(("brush", "bitmask", "ellipse", "magicwand", "vector")):
        fix = 'Export as "Brush labels to COCO", or draw polygons'
        raise refusal(path, f"has Label Studio's {result.type}, but only polygons are read", fix)
    if (value := result.value) is None:
        return None
    # A polygon that is labelled by a separate control comes twice, once with its labels.
    if value.points and len(value.points) > 2 and (names := value.polygonlabels or value.labels):
        return Shape(names[0], partial(trace_fractions, np.array(value.points) / 100))
    if result.type.startswith("rectangle"):
        outline = box_outline(value.x, value.y, value.width, value.height)
        return Shape(Region.BOX, partial(trace_fractions, np.array(outline) / 100))
    return None
