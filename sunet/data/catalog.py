"""From what the user typed, a file, a folder or a registered name, to a `Dataset`."""

import gc
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from tqdm import tqdm

from sunet.data.formats import FORMATS, Format
from sunet.data.formats.base import decode_objects, split_folders
from sunet.data.formats.classes import counted
from sunet.data.orientation import fit_to_pictures
from sunet.data.records import Dataset, ReadOptions, Record
from sunet.data.registry import entered_dataset, read_registered
from sunet.io.coco_panoptic import is_prediction_file
from sunet.io.pictures import PICTURE_SUFFIXES, check_pixel_limit
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.structures.segments import BACKGROUND, VOID, Panoptic
from sunet.utils.errors import InputError, name_some
from sunet.utils.system import map_in_threads


def open_dataset(name: str | os.PathLike, options: ReadOptions | None = None) -> Dataset:
    """List a data set's classes and images. Its faults are collected in `problems`."""
    name, options = os.fspath(name), options or ReadOptions()
    dataset = find_dataset(name, options)
    if dataset is None and is_prediction_file(prediction := resolve(name) / "panoptic.json"):
        dataset = find_dataset(str(prediction), options)
    if dataset is None:
        raise InputError(_not_a_dataset(name, options))
    if not dataset.records and not dataset.problems:
        raise InputError(f"{name}: the data set has no images")
    return dataset


def open_datasets(names: Sequence[str], options: ReadOptions) -> list[Dataset]:
    """`options.format` applies to those that are laid out so, of which there must be one."""
    fits = [bool(options.format and _locate(resolve(name), options)) for name in names]
    return [
        open_dataset(name, options if fit or not any(fits) else replace(options, format=None))
        for name, fit in zip(names, fits)
    ]


def find_dataset(name: str, options: ReadOptions) -> Dataset | None:
    """Like `open_dataset`, but None for a name that stands for no data set."""
    path = resolve(name)
    if options.images and not options.images.is_dir():
        raise InputError(f"{options.images}: no such folder of images")
    with _garbage_collector_paused():
        if not path.exists():
            if entered := entered_dataset(name):
                return replace(entered, name=name)
            dataset = read_registered(name, options)
        elif found := _locate(path, options):
            dataset = _read_split(path, *found, options)
        else:
            dataset = None
    if dataset is None:
        return None
    follows_exif = dataset.layout in FORMATS and FORMATS[dataset.layout].follows_exif
    dataset = fit_to_pictures(
        replace(dataset, name=name), options, follows_exif or dataset.follows_exif
    )
    return _settle_unlabelled(dataset, options)


def own_validation_split(dataset: Dataset, options: ReadOptions) -> Dataset | None:
    """The labelled validation split of the folder that `dataset` is the training split of."""
    if not dataset.has_validation:
        return None
    format = dataset.layout if options.format else None
    other = open_dataset(dataset.name, replace(options, split="val", format=format))
    return other if other.has_labels or other.problems else None


def objects_per_image(dataset: Dataset) -> list[list[int]]:
    """The category ids of each image's things, crowds aside. Reads pixels only if it must."""
    format, labels = FORMATS.get(dataset.layout), dataset.labels
    list_objects = partial(format.list_objects if format else decode_objects, labels=labels)
    objects = map_in_threads(list_objects, dataset.records)
    return list(tqdm(objects, "Reading labels", len(dataset.records), leave=False, disable=None))


def resolve(name: str) -> Path:
    """A relative path that does not exist is also sought under $DETECTRON2_DATASETS."""
    path = Path(name).expanduser()
    under_root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser() / path
    path = under_root if under_root.exists() and not path.exists() else path
    # Resolved only where needed: a link's own name may be what tells the layout.
    return path.resolve() if path.name in ("", "..") else path


def _locate(path: Path, options: ReadOptions) -> tuple[Format, dict[str, Path]] | None:
    """The first format that claims the path or its train/ and val/, and where each split is."""
    if options.format and options.format not in FORMATS:
        raise InputError(f"--format {options.format} is unknown. Use {', '.join(sorted(FORMATS))}")
    candidates = split_folders(path)
    for format in [FORMATS[options.format]] if options.format else FORMATS.values():
        folders = {split: f for split, f in candidates.items() if format.detect(f, options)}
        # A format may claim the whole folder too, which would mix the splits.
        is_split = len(folders) > 1 or ("train" in folders and (path / "test").is_dir())
        if not is_split and format.detect(path, options):
            return format, format.splits(path, options)
        if folders:
            return format, {s: _pick(format.splits(f, options), s) for s, f in folders.items()}
    return None


def _pick(places: dict[str, Path], split: str) -> Path:
    """What has only one split gives that for either."""
    return places.get(split) or next(iter(places.values()))


def _read_split(
    path: Path, format: Format, places: dict[str, Path], options: ReadOptions
) -> Dataset:
    dataset = format.read(_pick(places, options.split), options)
    if len(places) > 1 and options.split == "val" and not dataset.lists_classes:
        dataset = _with_training_classes(format, places, options) or dataset
    notes = dataset.notes
    if all(place.parent == path and place.is_dir() for place in places.values()):
        others = [f for f in sorted(path.iterdir()) if f not in places.values()]
        unread = [f"{f.name}/" for f in others if f.is_dir() and format.detect(f, options)]
        unread += [file.name for file in others if file.suffix.lower() in PICTURE_SUFFIXES]
        notes += counted(len(unread), "Left out, as they lie beside its train/ and val/", unread)
    if options.known and dataset.has_labels and not dataset.lists_classes:
        drawn = set(find_channels(options.known, dataset.labels).values())
        absent = [
            c.name for n, c in enumerate(options.known.categories) if n not in drawn and c.id >= 0
        ]
        notes += counted(
            len(absent), "Classes that it never names, and that are not scored", absent
        )
    return replace(dataset, notes=notes, has_validation=dataset.has_validation or len(places) > 1)


def _with_training_classes(
    format: Format, places: dict[str, Path], options: ReadOptions
) -> Dataset | None:
    """A validation split has its training split's classes, even those that it happens to lack."""
    training = format.read(places["train"], replace(options, split="train"))
    if training.problems:
        return None
    known = options.known.by_id if options.known else {}
    dataset = format.read(
        places["val"], replace(options, known=LabelSpace((known | training.labels.by_id).values()))
    )
    categories = (training.labels.by_id | dataset.labels.by_id).values()
    return replace(dataset, labels=LabelSpace(categories))


def _settle_unlabelled(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Apply the format's default, or the options, to pixels and pictures that have no label."""
    background = dataset.labels.background
    if options.unlabelled:
        background = options.unlabelled == "background"
    for record in dataset.records:
        record["unlabelled"] = BACKGROUND if background else VOID
    if options.keep_empty and dataset.has_labels:
        for record in dataset.records:
            if not record["pan_seg_file_name"]:
                record["pan_seg_file_name"] = record["file_name"]
                record["decode"], record["segments_info"] = decode_empty, ()
    if background == dataset.labels.background:
        return dataset
    classes = (category for category in dataset.labels.categories if category != UNLABELLED)
    return replace(dataset, labels=LabelSpace(classes, background))


def decode_empty(record: Record, labels: LabelSpace) -> Panoptic:
    size = record["height"], record["width"]
    if not all(size):
        raise InputError("cannot be read")
    check_pixel_limit(*size, record["file_name"])
    return Panoptic(np.full(size, record["unlabelled"], dtype=np.int32), {})


def _not_a_dataset(name: str, options: ReadOptions) -> str:
    """What was found, and what would be read."""
    path = resolve(name)
    if not path.exists():
        return f"{name}: no such file, folder or registered data set"
    formats = [FORMATS[options.format]] if options.format else FORMATS.values()
    found = f"It is a {path.suffix} file"
    if path.is_dir():
        entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(".")]
        folders = [f"{entry.name}/" for entry in entries if entry.is_dir()]
        files = islice((entry for entry in path.rglob("*.*") if entry.is_file()), 10_000)
        counts = Counter(file.suffix.lower() for file in files if file.suffix).most_common()
        kinds = name_some(f"{count:,} {suffix}" for suffix, count in counts)
        found = f"It holds {kinds or 'no'} files" + (
            f", in {name_some(folders)}" if folders else ""
        )
        inner = [e for e in entries if e.is_dir() or is_prediction_file(e)][:20]
        if inner := [entry for entry in inner if any(f.detect(entry, options) for f in formats)]:
            return f"{name}: not a data set, but it holds one. Give {name_some(inner)}"
    layouts = "".join(f"\n  {format.name}: {format.expects}" for format in formats)
    return f"{name}: not a data set. {found}. These layouts are read (--format):{layouts}"


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """A large JSON makes millions of containers and no cycles; collecting doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
