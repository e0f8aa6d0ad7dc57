"""Finding what is wrong with a data set: all of it, each fault with its file, cause and fix."""

import logging
import os
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from sunet.data.catalog import open_dataset
from sunet.data.records import (
    Dataset,
    ReadOptions,
    Record,
    check_same_size,
    read_record_picture,
    read_truth,
)
from sunet.structures.labels import UNLABELLED, name_key
from sunet.structures.segments import VOID, Panoptic
from sunet.utils.errors import InputError, name_some
from sunet.utils.problems import Problem, problems_in
from sunet.utils.system import map_in_threads

logger = logging.getLogger(__name__)

# Before training, this many pixels of a set are decoded: all of a small one, a sample of the rest.
QUICK_PIXELS = 400_000_000
PROBLEMS_SHOWN = 10
MOST_VOID = 0.3  # the benchmarks have about a tenth

Visitor = Callable[[Record, np.ndarray, Panoptic], None]


def open_labelled(name: str, options: ReadOptions, *, needs_pictures: bool = True) -> Dataset:
    dataset = open_dataset(name, options)
    check_stuff_names([dataset], options)
    return labelled_part(dataset, needs_pictures=needs_pictures)


def check_stuff_names(datasets: list[Dataset], options: ReadOptions) -> None:
    """A misspelt name would quietly turn a stuff class into a thing."""
    if any(dataset.problems for dataset in datasets):
        return  # the class may be in a file that could not be read, which is told instead
    spaces = [dataset.labels for dataset in datasets] + ([options.known] if options.known else [])
    stuff = {name_key(category.name) for labels in spaces for category in labels.stuff}
    if unknown := [name for name in options.stuff or () if name_key(name) not in stuff]:
        names = (c.name for dataset in datasets for c in dataset.labels.categories if c.id >= 0)
        raise InputError(
            f"{name_some(d.name for d in datasets)}: --stuff names {name_some(unknown)}, which is "
            f"no class there, or is marked as a thing. The classes are {name_some(names, 30)}"
        )


def labelled_part(dataset: Dataset, *, needs_pictures: bool = True) -> Dataset:
    """The images that have labels. Refuses a set with faults that show without decoding."""
    records, problems = dataset.labelled_records(), _listed_problems(dataset)
    if needs_pictures:
        problems += _summarize_missing(dataset, [p for r in records for p in _missing_files(r)])
    refuse(dataset, problems)
    for note in notes_on(dataset):
        logger.warning(f"{dataset.name}: {textwrap.shorten(note, 200)}")
    return replace(dataset, records=records, notes=())


def notes_on(dataset: Dataset) -> list[str]:
    """What was skipped or assumed."""
    skipped = len(dataset.records) - len(dataset.labelled_records())
    note = (
        f"Leaving out {skipped:,} images that have no labels. If they show nothing but "
        "background, give --keep-empty"
    )
    return [*dataset.notes, note] if skipped and dataset.has_labels else list(dataset.notes)


def check_before_training(dataset: Dataset, *, whole: bool) -> None:
    """Decode the labelled set `whole`, or else an even sample of at most `QUICK_PIXELS`."""
    if dataset.labels.stuff == (UNLABELLED,) and dataset.records[0]["unlabelled"] == VOID:
        raise InputError(
            f"{dataset.name}: has no stuff, so with --unlabelled ignore nothing shows a model "
            "where its things end. Leave that option out for training"
        )
    pixels = sum(record["height"] * record["width"] for record in dataset.records)
    records = dataset.records[:: 1 if whole else pixels // QUICK_PIXELS + 1]
    voids: list[float] = []

    def measure(record: Record, picture: np.ndarray, truth: Panoptic) -> None:
        voids.append(truth.runs.areas[truth.runs.ids == VOID].sum() / truth.ids.size)

    refuse(dataset, _inspect(dataset, records, measure))
    if not dataset.labels.background and np.mean(voids) > MOST_VOID:
        logger.warning(
            f"{dataset.name}: {np.mean(voids):.0%} of its pixels are void, so a model may predict "
            "anything there. If they show none of the classes, give --unlabelled background"
        )


def find_problems(dataset: Dataset, visit: Visitor) -> list[Problem]:
    """Decode everything. `visit` is called, from several threads, with each sound image."""
    found = _summarize_missing(dataset, _inspect(dataset, dataset.labelled_records(), visit))
    return list(dict.fromkeys(_listed_problems(dataset) + found))


def refuse(dataset: Dataset, problems: Sequence[Problem]) -> None:
    if len(problems) == 1:
        raise InputError(str(problems[0]))
    if problems:
        lines = [f"{dataset.name} has {len(problems)} problems:", *problems[:PROBLEMS_SHOWN]]
        more = ["... `sunet check` lists them all"] if len(problems) > PROBLEMS_SHOWN else []
        raise InputError("\n  ".join(map(str, lines + more)))


def _listed_problems(dataset: Dataset) -> list[Problem]:
    if dataset.problems or dataset.has_labels:
        return list(dataset.problems)
    cause = "has no labels: no image has segments or annotations"
    return [Problem(dataset.name, cause, "It can only be predicted")]


def _missing_files(record: Record) -> list[Problem]:
    files = dict.fromkeys([record["file_name"], str(record["pan_seg_file_name"])])
    return [_missing(file) for file in files if not os.path.isfile(file)]  # noqa: PTH113 (faster)


def _missing(file: str) -> Problem:
    return Problem(file, "no such file", "Restore it, or take its image out of the data set")


def _summarize_missing(dataset: Dataset, problems: list[Problem]) -> list[Problem]:
    """The problems, with one in place of many if no picture at all was found."""
    pictures = [record["file_name"] for record in dataset.labelled_records()]
    missing = set(map(_missing, pictures)) if problems else set()
    if not missing or not missing <= set(problems):
        return problems
    cause = f"no such file, nor is any other picture of {dataset.name} there"
    summary = Problem(pictures[0], cause, "Say where they are with --images DIR")
    return [summary, *(problem for problem in problems if problem not in missing)]


def _inspect(dataset: Dataset, records: list[Record], visit: Visitor) -> list[Problem]:
    """Decode the records' pictures and labels."""
    with_segments = []

    def problems_of(record: Record) -> list[Problem]:
        problems = _missing_files(record)

        def attempt(file: str, step: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return None if _missing(file) in problems else step(*arguments)
            except InputError as error:
                problems.extend(problems_in(error, file))
                return None

        label_file = str(record["pan_seg_file_name"])
        picture = attempt(record["file_name"], read_record_picture, record)
        # Where no file states the size, shapes cannot be drawn without their picture.
        is_sized = record["height"] or picture is not None
        truth = attempt(label_file, read_truth, record, dataset.labels) if is_sized else None
        if truth and picture is not None:
            attempt(label_file, check_same_size, record, truth.ids.shape, picture.shape)
        if truth and not problems:
            with_segments.append(any(not segment.iscrowd for segment in truth.segments))
            visit(record, picture, truth)
        return problems

    checked = map_in_threads(problems_of, records)
    progress = tqdm(checked, "Checking", len(records), unit="image", leave=False, disable=None)
    problems = [problem for found in progress for problem in found]
    if with_segments and not any(with_segments) and not (problems or dataset.problems):
        cause = "no image has a segment, crowds aside, so there is nothing to learn or to score"
        problems.append(Problem(dataset.name, cause, "Check the export and its list of classes"))
    return problems
