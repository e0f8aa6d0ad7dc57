"""A Supervisely project: meta.json, and img/ and ann/ for each of its data sets."""

import io
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from msgspec import Struct

from sunet.data.formats.classes import counted, needs_stuff
from sunet.data.formats.coco import read_color
from sunet.data.formats.pairing import name_in, pair_files, without_suffix
from sunet.data.formats.parsing import files_in, validate
from sunet.data.formats.shapes import BOXES_NOTE, Region, Shape, ShapeFormat, decode_later_on_top
from sunet.data.formats.stencils import (
    Coordinate,
    Size,
    Stencil,
    box_around,
    box_outline,
    read_embedded_mask,
)
from sunet.data.records import Dataset, ReadOptions, embedded, make_record
from sunet.io.files import read_json
from sunet.structures.labels import Category, LabelSpace
from sunet.utils.errors import InputError
from sunet.utils.problems import problems_in, refusal

FIX = 'Download the project again, in "Supervisely" format'
AREAS = ("polygon", "bitmap", "alpha_mask", "any")

Ring = list[tuple[Coordinate, Coordinate]]


class _Class(Struct):
    title: str
    shape: str = "any"
    color: Any = None


class _Meta(Struct):
    classes: list[_Class]


class _Points(Struct):
    exterior: Ring
    interior: list[Ring] = []


class _Bitmap(Struct):
    data: str
    origin: tuple[int, int]


class _Object(Struct, rename="camel"):
    class_title: str
    geometry_type: str = "polygon"
    points: _Points | None = None
    bitmap: _Bitmap | None = None


class _Size(Struct):
    height: int
    width: int


class _Annotation(Struct):
    size: _Size
    objects: list[_Object]


class Supervisely(ShapeFormat):
    name = "supervisely"
    expects = "meta.json, and folders with img/ and ann/"
    follows_exif = True

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return bool(_find_meta(path) and (any(path.glob("*/ann")) or (path / "ann").is_dir()))

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        meta = _find_meta(path) or path / "meta.json"
        listed = validate(read_json(meta), _Meta, meta, FIX).classes
        labels = LabelSpace(
            (
                Category.named(id, c.title, not options.is_stuff(c.title), read_color(c.color))
                for id, c in enumerate(listed, 1)
                if c.shape in AREAS
            ),
            background=True,
        )
        ids = {c.title: id if c.shape in AREAS else None for id, c in enumerate(listed, 1)}
        records, problems, skipped = [], [], 0
        for folder in sorted(path.rglob("ann")):
            files = {without_suffix(file.stem): file for file in files_in(folder, ".json")}
            pictures = options.images or folder.with_name("img")
            for name, picture, file in pair_files(
                files, pictures, with_unlabelled=not options.images
            ):
                name = name_in(path, folder.with_name(f"{name}.json"))
                records.append(record := make_record(picture, name, decode_later_on_top))
                if file is None:
                    continue
                try:
                    content = validate(read_json(file), _Annotation, file, FIX)
                    shapes = [s for o in content.objects if (s := _read_shape(file, o, ids))]
                except InputError as error:
                    problems += problems_in(error, file)
                    continue
                skipped += len(content.objects) - len(shapes)
                record["height"], record["width"] = content.size.height, content.size.width
                record["segments_info"] = shapes
                # Every picture has a file, whether or not anybody has looked at it.
                if any(shape.label is not Region.BOX for shape in shapes):
                    record["pan_seg_file_name"] = str(file)
        if labels.things and not options.tells_stuff:
            cause = "Supervisely's export marks no classes as stuff"
            problems.append(needs_stuff(path, cause, (c.name for c in labels.things)))
        boxes = [r["name"] for r in records for s in r["segments_info"] if s.label is Region.BOX]
        notes = counted(
            skipped, "Skipped points, lines, and objects of classes that are only boxes"
        )
        notes += counted(len(boxes), BOXES_NOTE, dict.fromkeys(boxes))
        return Dataset(str(path), self.name, labels, records, tuple(problems), notes=notes)


def _find_meta(path: Path) -> Path | None:
    places = (path, path.absolute().parent) if path.is_dir() else ()
    return next(filter(Path.is_file, (place / "meta.json" for place in places)), None)


def _read_shape(file: Path, entry: _Object, ids: dict[str, int | None]) -> Shape | None:
    if entry.class_title not in ids:
        raise refusal(file, f"has class {entry.class_title!r}, which meta.json lacks", FIX)
    id, outline = ids[entry.class_title], entry.points.exterior if entry.points else []
    if id and entry.bitmap:
        return Shape(id, partial(_trace_bitmap, entry.bitmap))
    if id and entry.points and entry.geometry_type == "polygon" and len(outline) > 2:
        return Shape(id, partial(_trace_polygon, outline, entry.points.interior))
    if id and entry.geometry_type == "rectangle" and len(outline) == 2:
        (left, top), (right, bottom) = outline
        corners = np.reshape(box_outline(left, top, right - left, bottom - top), (4, 2))
        return Shape(Region.BOX, partial(_trace_polygon, corners.tolist(), []))
    return None


def _trace_polygon(exterior: Ring, holes: list[Ring], size: Size) -> Stencil:
    """As Supervisely's own library draws it: points are pixels, and each outline is included."""
    corner, shape = box_around(np.array(exterior), size)
    mask = np.zeros(shape, dtype=np.uint8)
    for ring, value in [(exterior, 1), *((hole, 0) for hole in holes if hole)] if mask.size else ():
        cv2.fillPoly(mask, [(np.rint(ring) - corner).astype(np.int32)], (value,))
    return Stencil(corner[1], corner[0], mask > 0)


def _trace_bitmap(bitmap: _Bitmap, size: Size) -> Stencil:
    png = embedded(bitmap.data).getvalue()
    with suppress(zlib.error):  # the PNG is compressed once more, but not by every writer
        png = zlib.decompress(png)
    return Stencil(bitmap.origin[1], bitmap.origin[0], read_embedded_mask(io.BytesIO(png)))
