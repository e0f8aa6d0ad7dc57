"""`sunet check`: a data set's problems, its class counts and the sizes of its segments."""

import logging
from collections import defaultdict
from pathlib import Path

import numpy as np

from sunet.data.checks import find_problems
from sunet.data.records import Dataset, Record
from sunet.io.naming import refuse_inputs_in, unique_names
from sunet.io.pictures import write_picture
from sunet.structures.labels import UNLABELLED
from sunet.structures.segments import Panoptic, Segment
from sunet.utils.tables import format_table
from sunet.visualization.overlay import draw_overlay

logger = logging.getLogger(__name__)


def survey(dataset: Dataset, out: Path | None = None) -> int:
    """Log what the set holds and what is wrong, and count the latter. Draws labels into `out`."""
    records = dataset.records
    names = unique_names([Path(r["file_name"]) for r in records], [r["name"] for r in records])
    drawings = {id(record): f"{name}_labels.jpg" for record, name in zip(records, names)}
    if out:
        refuse_inputs_in(out, dataset.files())
    images: list[tuple[list[Segment], int]] = []

    def visit(record: Record, picture: np.ndarray, truth: Panoptic) -> None:
        images.append((truth.segments, truth.ids.size))
        if out:
            write_picture(out / drawings[id(record)], draw_overlay(picture, truth, dataset.labels))

    problems = find_problems(dataset, visit)
    unlabelled = sum(not record["pan_seg_file_name"] for record in records)
    note = f", {unlabelled} of them without labels" if unlabelled else ""
    logger.info(f"{dataset.name}: {len(records)} images{note} ({dataset.layout})\n")
    if images:
        logger.info(_class_table(dataset, images))
        logger.info(f"\nDrew the labels of {len(images)} images in {out}\n" if out else "")
    for problem in problems:
        logger.info(problem)
    return len(problems)


def _class_table(dataset: Dataset, images: list[tuple[list[Segment], int]]) -> str:
    found: dict[int, list[tuple[int, Segment]]] = defaultdict(list)
    for number, (segments, _) in enumerate(images):
        for segment in segments:
            found[segment.category].append((number, segment))
    pixels = sum(size for _, size in images)
    rows, labelled = [], 0
    for category in dataset.labels.categories:
        if category == UNLABELLED:
            continue
        entries = found[category.id]
        areas = [segment.area for _, segment in entries if not segment.iscrowd]
        covered = sum(segment.area for _, segment in entries)
        labelled += covered
        spread = [f"{a:,.0f}" for a in np.percentile(areas, [10, 50, 90])] if areas else ["-"] * 3
        counts = [len({number for number, _ in entries}), len(areas), len(entries) - len(areas)]
        kind = "thing" if category.isthing else "stuff"
        rows.append([category.name, kind, *counts, f"{covered / pixels:.1%}", *spread])
    rows.append(["(void)", "", "", "", "", f"{1 - labelled / pixels:.1%}", "", "", ""])
    headers = ["Class", "Kind", "Images", "Segments", "Crowds", "Pixels"]
    return format_table(rows, [*headers, "Area: 10%", "median", "90%"])
