"""`sunet check`: a data set's problems, its class counts and the sizes of its segments."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sunet.data.catalog import decode_empty, open_dataset, own_validation_split
from sunet.data.checks import check_stuff_names, find_problems, notes_on
from sunet.data.formats import FORMATS
from sunet.data.records import Dataset, ReadOptions, Record
from sunet.io.naming import refuse_inputs_in, unique_names
from sunet.io.pictures import write_picture
from sunet.structures.labels import UNLABELLED, Category, LabelSpace
from sunet.structures.segments import BACKGROUND, Panoptic, Segment
from sunet.utils.problems import Problem
from sunet.utils.tables import format_table

Draw = Callable[[np.ndarray, Panoptic, LabelSpace], np.ndarray]

UNLABELLED_MEANINGS = {
    "background": "background: none of the classes, so a prediction there counts as wrong "
    "(--unlabelled ignore if the labels are incomplete)",
    "ignore": "void: they are neither learned nor scored "
    "(--unlabelled background if they show none of the classes)",
}


class ClassCount(NamedTuple):
    """Attributes:
    share: of all pixels.
    areas: the 10th, 50th and 90th percentile of its segments' areas, if it has any.
    """

    name: str
    isthing: bool
    images: int
    segments: int
    crowds: int
    share: float
    areas: tuple[float, ...]


@dataclass(frozen=True)
class SplitSurvey:
    """What one split holds.

    Attributes:
        images: how many it lists, of which `labelled` have labels.
        classes: empty if no image could be read.
        unlabelled: what pixels without a label were taken to be: "background" or "ignore".
        notes: what was skipped or assumed.
        drawings: the folder in which the labels were drawn, if any.
    """

    name: str
    format: str
    images: int
    labelled: int
    classes: list[ClassCount]
    unlabelled: str
    background_share: float
    void_share: float
    notes: list[str]
    problems: list[Problem]
    drawings: Path | None

    def __str__(self) -> str:
        without = self.images - self.labelled
        note = f", {without} of them without labels" if without else ""
        parts = [f"{self.name}: {self.images} images{note} ({self.format})"]
        remarks = self.notes
        if self.classes:
            parts.append(self._table())
            remarks = [f"Unlabelled pixels are {UNLABELLED_MEANINGS[self.unlabelled]}", *remarks]
            remarks += [f"Drew the labels in {self.drawings}"] if self.drawings else []
        parts += ["\n".join(remarks), "\n".join(map(str, self.problems))]
        return "\n\n".join(filter(None, parts))

    def _table(self) -> str:
        rows = [
            [
                c.name,
                "thing" if c.isthing else "stuff",
                c.images,
                c.segments,
                c.crowds,
                f"{c.share:.1%}",
                *([f"{area:,.0f}" for area in c.areas] or "---"),
            ]
            for c in self.classes
        ]
        if self.unlabelled == "background":
            rows.append(
                ["(background)", "", "", "", "", f"{self.background_share:.1%}", "", "", ""]
            )
        rows.append(["(void)", "", "", "", "", f"{self.void_share:.1%}", "", "", ""])
        headers = ["Class", "Kind", "Images", "Segments", "Crowds", "Pixels"]
        return format_table(rows, [*headers, "Area: 10%", "median", "90%"])


@dataclass(frozen=True, repr=False)
class Survey:
    """What `check` found. `splits` has "train" and "val" if the data set has both, else "all"."""

    splits: dict[str, SplitSurvey]

    @property
    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(p for split in self.splits.values() for p in split.problems))

    def __repr__(self) -> str:
        verdict = [] if self.problems else ["No problems found"]
        return "\n\n".join([*map(str, self.splits.values()), *verdict])


def check_dataset(
    name: str, options: ReadOptions, out: Path | None = None, draw: Draw | None = None
) -> Survey:
    """Decode every image of every split. `draw` lays labels over a picture, for `out`."""
    options = replace(options, split="train", whole=True)
    dataset = open_dataset(name, options)
    check_stuff_names([dataset], options)
    validation = own_validation_split(dataset, replace(options, known=dataset.labels))
    splits = {"train": dataset, "val": validation} if validation else {"all": dataset}
    if out:
        refuse_inputs_in(out, {file for split in splits.values() for file in split.files()})
    if not validation:
        return Survey({"all": _survey(dataset, name, out, draw)})
    return Survey(
        {key: _survey(s, f"{name} ({key})", out and out / key, draw) for key, s in splits.items()}
    )


def _survey(dataset: Dataset, title: str, out: Path | None, draw: Draw | None) -> SplitSurvey:
    records, format = dataset.labelled_records(), FORMATS.get(dataset.layout)
    names = unique_names([Path(r["file_name"]) for r in records], [r["name"] for r in records])
    drawings = {id(record): f"{name}_labels.jpg" for record, name in zip(records, names)}
    images: list[tuple[list[Segment], int, int]] = []  # with all pixels, and the background's
    oddities: list[Counter[str]] = []

    def visit(record: Record, picture: np.ndarray, truth: Panoptic) -> None:
        background = int(truth.runs.areas[truth.runs.ids == BACKGROUND].sum())
        segments = [segment.without_mask() for segment in truth.segments]
        images.append((segments, truth.ids.size, background))
        if format and record["decode"] is not decode_empty:
            oddities.append(format.count_oddities(record, dataset.labels, truth))
        if out and draw:
            write_picture(out / drawings[id(record)], draw(picture, truth, dataset.labels))

    problems = find_problems(dataset, visit)
    found: dict[int, list[tuple[int, Segment]]] = defaultdict(list)
    for number, (segments, _, _) in enumerate(images):
        for segment in segments:
            found[segment.category].append((number, segment))
    pixels = sum(size for _, size, _ in images) or 1
    background = sum(area for _, _, area in images)
    covered = sum(segment.area for segments, _, _ in images for segment in segments)
    categories = [c for c in dataset.labels.categories if c != UNLABELLED] if images else []
    is_background = any(record["unlabelled"] == BACKGROUND for record in records)
    counts = sum(oddities, Counter[str]())
    return SplitSurvey(
        name=title,
        format=dataset.layout,
        images=len(dataset.records),
        labelled=len(records),
        classes=[_count(category, found[category.id], pixels) for category in categories],
        unlabelled="background" if is_background else "ignore",
        background_share=background / pixels,
        void_share=(pixels - covered - background) / pixels,
        notes=notes_on(dataset) + [f"{what}: {count:,}" for what, count in counts.items()],
        problems=problems,
        drawings=out if draw else None,
    )


def _count(category: Category, entries: list[tuple[int, Segment]], pixels: int) -> ClassCount:
    """`entries` are the class's segments, each after the number of its image."""
    areas = [segment.area for _, segment in entries if not segment.iscrowd]
    return ClassCount(
        category.name,
        category.isthing,
        images=len({number for number, _ in entries}),
        segments=len(areas),
        crowds=len(entries) - len(areas),
        share=sum(segment.area for _, segment in entries) / pixels,
        areas=tuple(np.percentile(areas, [10, 50, 90]).tolist()) if areas else (),
    )
