"""COCO instances: polygons or run-length masks in one JSON."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from sunet.data.formats import coco
from sunet.data.formats.classes import counted
from sunet.data.formats.parsing import validate
from sunet.data.formats.shapes import BOXES_NOTE, Region, Shape, ShapeFormat, decode_smaller_on_top
from sunet.data.formats.stencils import Coordinate, box_outline, trace_polygons, trace_run_lengths
from sunet.data.records import Dataset, ReadOptions
from sunet.structures.labels import LabelSpace
from sunet.utils.problems import Problem, refusal


class _RunLengths(Struct):
    size: tuple[int, int]
    counts: str | list[Annotated[int, Meta(ge=0, le=2**32)]]


class _Annotation(Struct):
    image_id: int | str
    category_id: int
    id: Any = None
    # Polygons are nested lists, but some tools leave out the outer one.
    segmentation: _RunLengths | list[list[Coordinate] | Coordinate] | None = None
    bbox: list[float | None] | str | None = None
    iscrowd: coco.Flag = None


class CocoInstances(coco.CocoFormat, ShapeFormat):
    name = "coco_instances"
    expects = "a JSON of polygons or RLE masks, or a folder with one"
    word = "instances"

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        return read_coco_instances(path, coco.parse_coco(path)[0], options)


def read_coco_instances(path: Path, content: coco.Json, options: ReadOptions) -> Dataset:
    """Read what `parse_coco` returned."""
    annotations = validate(content["annotations"], list[_Annotation], path, coco.FIX)
    if annotations and not any(annotation.segmentation for annotation in annotations):
        raise refusal(path, "has no segments, only boxes", "Export polygons or masks")
    content = {**content, "categories": _without_root(content["categories"], annotations)}
    unmarked = "an instances JSON, not a panoptic one, has no `isthing`"
    labels, problems = coco.read_categories(path, content, options, unmarked)
    records, faults = coco.image_records(path, content["images"], options, decode_smaller_on_top)
    problems += faults
    things = {category.id for category in labels.things}
    flags = [bool(a.iscrowd) for a in annotations if a.category_id in things and a.segmentation]
    has_crowds = coco.crowds_are_meant(content, flags)

    shapes: dict[str, list[Shape]] = {id: [] for id in records}
    empty, boxes = [], []
    for annotation in annotations:
        if fault := _fault(annotation, labels, has_image=str(annotation.image_id) in records):
            problems.append(Problem(path, f"annotation {annotation.id!r} {fault[0]}", fault[1]))
        elif shape := _read_shape(annotation, has_crowds):
            shapes[str(annotation.image_id)].append(shape)
            boxes += [f"id {annotation.id}"] * (shape.label is Region.BOX)
        else:
            empty.append(f"id {annotation.id}")
    for id, record in records.items():
        # Tools list the pictures that nobody has labelled yet, just as they list empty ones.
        if coco.is_predicted(content) or any(s.label is not Region.BOX for s in shapes[id]):
            record["pan_seg_file_name"] = str(path)
        record["segments_info"] = shapes[id]

    notes = counted(len(empty), "Skipped annotations without an outline", empty)
    notes += counted(len(boxes), BOXES_NOTE, boxes) + coco.notes_on(content, flags)
    labels = LabelSpace(labels.categories, background=True)
    dataset = Dataset(str(path), CocoInstances.name, labels, list(records.values()))
    return replace(
        dataset, problems=tuple(problems), notes=notes, follows_exif=coco.is_predicted(content)
    )


def _without_root(categories: list[coco.Json], annotations: list[_Annotation]) -> list[coco.Json]:
    """Roboflow lists the project as one more category, which is the parent of the real ones."""
    used = {annotation.category_id for annotation in annotations}
    parents = [category.get("supercategory") for category in categories]
    return [
        c
        for c in categories
        if c["id"] in used or c.get("supercategory") != "none" or c.get("name") not in parents
    ]


def _read_shape(annotation: _Annotation, has_crowds: bool) -> Shape | None:
    """None if it covers no area."""
    outline, iscrowd = annotation.segmentation or [], has_crowds and bool(annotation.iscrowd)
    if isinstance(outline, _RunLengths):
        trace = partial(trace_run_lengths, outline.size, outline.counts)
        return Shape(annotation.category_id, trace, iscrowd=iscrowd)
    if polygons := _polygons(annotation):
        return Shape(annotation.category_id, partial(trace_polygons, polygons), iscrowd=iscrowd)
    box = [side for side in annotation.bbox or () if isinstance(side, float) and abs(side) < 1e7]
    if len(box) == 4 and min(box[2:]) > 1:
        return Shape(Region.BOX, partial(trace_polygons, [box_outline(*box)]))
    return None


def _polygons(annotation: _Annotation) -> list[list[float]]:
    """Those of three points or more."""
    outline = annotation.segmentation if isinstance(annotation.segmentation, list) else []
    nested = [piece for piece in outline if isinstance(piece, list)]
    pieces = nested or [[number for number in outline if not isinstance(number, list)]]
    return [piece for piece in pieces if len(piece) > 4]


def _fault(annotation: _Annotation, labels: LabelSpace, has_image: bool) -> tuple[str, str] | None:
    """What is wrong with an annotation, and the fix."""
    if not has_image:
        return f"is of image {annotation.image_id!r}, which is not in `images`", "Add it"
    if annotation.category_id not in labels.by_id or annotation.category_id < 0:
        return f"has category_id {annotation.category_id}, which is not listed", "Add it"
    polygons = _polygons(annotation)
    outline = annotation.segmentation
    if any(len(piece) % 2 for piece in polygons):
        return "has a polygon with an odd count of numbers", coco.FIX
    if not polygons and isinstance(outline, list) and sum(isinstance(p, list) for p in outline) > 2:
        return "has its points in pairs", "List each polygon as x0, y0, x1, y1, ..."
    if polygons and all(0 < max(piece) <= 1 for piece in polygons):
        return "has coordinates from 0 to 1", "Export them in pixels"
    return None
