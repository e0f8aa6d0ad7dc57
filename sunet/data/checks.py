"""Finding what is wrong with a data set: all of it, each fault with its file, cause and fix."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from tqdm import tqdm

from sunet.data.catalog import open_dataset
from sunet.data.formats.coco import needs_stuff
from sunet.data.formats.coco_panoptic import listed_segments
from sunet.data.records import (
    Dataset,
    ReadOptions,
    Record,
    check_same_size,
    in_label_file,
    read_record_picture,
    read_truth,
)
from sunet.io.pictures import picture_size
from sunet.structures.labels import name_key
from sunet.structures.segments import Panoptic
from sunet.utils.errors import InputError, name_some
from sunet.utils.system import map_in_threads

logger = logging.getLogger(__name__)

# Before training, this many pixels of a set are decoded: all of a small one, a sample of the rest.
QUICK_PIXELS = 400_000_000
PROBLEMS_SHOWN = 10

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
    records = [record for record in dataset.records if record["pan_seg_file_name"]]
    problems = list(dataset.problems) or _without_labels(dataset, records)
    if needs_pictures:
        problems += _summarize_missing(dataset, [_listing_faults(dataset, r) for r in records])
    refuse(dataset, problems)
    if skipped := len(dataset.records) - len(records):
        logger.warning(f"{dataset.name}: leaving out {skipped} images that have no labels")
    return replace(dataset, records=records)


def check_before_training(dataset: Dataset, *, whole: bool) -> None:
    """Decode the labelled set `whole`, or else an even sample of at most `QUICK_PIXELS`."""
    pixels = sum(record["height"] * record["width"] for record in dataset.records)
    records = dataset.records[:: 1 if whole else pixels // QUICK_PIXELS + 1]
    refuse(dataset, [fault for faults in _inspect(dataset, records) for fault in faults])


def find_problems(dataset: Dataset, visit: Visitor) -> list[str]:
    """Decode everything. `visit` is called, from several threads, with each sound image."""
    records = [record for record in dataset.records if record["pan_seg_file_name"]]
    problems = [*dataset.problems, *_without_labels(dataset, records), *without_things(dataset)]
    return problems + _summarize_missing(dataset, _inspect(dataset, records, visit))


def without_things(dataset: Dataset) -> list[str]:
    if dataset.labels.things or dataset.problems:
        return []
    cause = "every class is stuff or has `isthing` 0, as CVAT and Datumaro write it"
    return [needs_stuff(dataset.name, cause, [c.name for c in dataset.labels.stuff])]


def refuse(dataset: Dataset, problems: Sequence[str]) -> None:
    if len(problems) == 1:
        raise InputError(problems[0])
    if problems:
        lines = [f"{dataset.name} has {len(problems)} problems:", *problems[:PROBLEMS_SHOWN]]
        more = ["... `sunet check` lists them all"] if len(problems) > PROBLEMS_SHOWN else []
        raise InputError("\n  ".join(lines + more))


def _without_labels(dataset: Dataset, labelled: list[Record]) -> list[str]:
    cause = "has no labels: no image has segments or annotations. It can only be predicted"
    return [] if labelled or dataset.problems else [f"{dataset.name}: {cause}"]


def _listing_faults(dataset: Dataset, record: Record) -> list[str]:
    """Missing files, and faults in the JSON's list of segments."""
    files = dict.fromkeys([record["file_name"], str(record["pan_seg_file_name"])])
    faults = [_missing(file) for file in files if not os.path.isfile(file)]  # noqa: PTH113 (faster)
    if dataset.layout == "coco_panoptic" and (listed := listed_segments(record, dataset.labels)[1]):
        faults += in_label_file(record, listed)
    return faults


def _missing(file: str) -> str:
    return f"{file}: no such file. Restore it, or take its image out of the data set"


def _summarize_missing(dataset: Dataset, per_image: list[list[str]]) -> list[str]:
    """All faults, with one line in place of many if no picture at all was found."""
    faults = [fault for image in per_image for fault in image]
    pictures = [r["file_name"] for r in dataset.records if r["pan_seg_file_name"]]
    missing = set(map(_missing, pictures))
    if not pictures or not missing <= set(faults):
        return faults
    summary = f"{pictures[0]}: no such file, nor is any other picture of {dataset.name} there"
    return [
        f"{summary}. Say where they are with --images DIR",
        *(f for f in faults if f not in missing),
    ]


def _inspect(
    dataset: Dataset, records: list[Record], visit: Visitor | None = None
) -> list[list[str]]:
    """The faults of each record."""

    def faults_of(record: Record) -> list[str]:
        faults = _listing_faults(dataset, record)

        def attempt(file: str | None, step: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return None if _missing(str(file)) in faults else step(*arguments)
            except InputError as error:
                faults.extend(line for line in str(error).splitlines() if line not in faults)
                return None

        label_file = str(record["pan_seg_file_name"])
        picture = attempt(record["file_name"], read_record_picture, record)
        truth = attempt(label_file, read_truth, record, dataset.labels)
        size = truth.ids.shape if truth else None
        if size is None and label_file.lower().endswith(".png"):
            size = attempt(label_file, picture_size, label_file)
        if size and picture is not None:
            attempt(label_file, check_same_size, record, size, picture.shape)
        if visit and not faults:
            visit(record, picture, truth)
        return faults

    checked = map_in_threads(faults_of, records)
    return list(tqdm(checked, "Checking", len(records), unit="image", leave=False, disable=None))
