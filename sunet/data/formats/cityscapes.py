"""Cityscapes as downloaded, and its layout with other classes, as CVAT and Datumaro export it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from cityscapesscripts.helpers.labels import labels as official_labels

from sunet.data.formats.base import Format, split_folders
from sunet.data.formats.label_maps import MaskClasses, read_label_map
from sunet.data.formats.masks import sample_values
from sunet.data.formats.pairing import Pair, label_files_in, pair_files
from sunet.data.records import Dataset, ReadOptions, Record, make_record, panoptic_from_codes
from sunet.io.pictures import open_image
from sunet.structures.labels import LabelSpace, name_key
from sunet.structures.segments import Meaning, Panoptic
from sunet.structures.standard_labels import CITYSCAPES
from sunet.utils.errors import InputError

LAST_LABEL = max(label.id for label in official_labels)
PICTURE_FOLDERS = ("leftImg8bit", "imgsFine/leftImg8bit")

# From a value of a label PNG to its label, and its instance unless it has none.
Unpack = Callable[[int], tuple[int, int | None]]


class Cityscapes(Format):
    name = "cityscapes"
    expects = "leftImg8bit/ and gtFine/"

    def detect(self, path: Path, options: ReadOptions) -> bool:
        return _is_split(path) or any((path / f).is_dir() for f in ("gtFine", "leftImg8bit"))

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        if _is_split(path):
            return {"train": path}
        trees = [tree for tree in (path / "gtFine", path / "leftImg8bit") if tree.is_dir()]
        found = split_folders(trees[-1]) | split_folders(trees[0])
        others = sorted(entry for entry in trees[0].iterdir() if entry.is_dir())
        return found or {"train": others[0] if others else trees[0] / options.split}

    def read(self, path: Path, options: ReadOptions) -> Dataset:
        """`path` is a split's folder in leftImg8bit/ or in gtFine/."""
        root, split = path.parent.parent, path.name
        folders = [root / folder / split for folder in PICTURE_FOLDERS]
        pictures = options.images or next(filter(Path.is_dir, folders), folders[0])
        label_files = label_files_in(root / "gtFine" / split, {".png"}, "_gtFine_instanceIds")
        own_classes = own_label_map(root)
        if (
            split == "test" and not own_classes
        ):  # its files mark only the ego vehicle and the border
            label_files = {}
        pairs = pair_files(
            label_files, pictures, ending="_leftImg8bit", with_unlabelled=not options.images
        )
        return read_street_scenes(path, self.name, pairs, _unpack, own_classes, options)


def own_label_map(root: Path) -> Path | None:
    """The file that lists an export's classes, unless there is none or they are Cityscapes'."""
    for file in filter(Path.is_file, (root / "label_colors.txt", root / "label_color.txt")):
        listed = [name_key(entry.name) for entry in read_label_map(file, by_color=False)]
        official = [name_key(label.name) for label in official_labels if label.id >= 0]
        return None if listed[: len(official)] == official else file
    return None


def read_street_scenes(
    path: Path,
    format: str,
    pairs: list[Pair],
    unpack: Unpack,
    label_map: Path | None,
    options: ReadOptions,
) -> Dataset:
    """The benchmark that `format` names or, given a `label_map`, a data set in its layout."""
    if label_map is None:
        decode = partial(_decode_official, unpack)
        dataset = Dataset(str(path), format, CITYSCAPES, [], kind=format)
    else:
        classes = _own_classes(label_map, pairs, unpack, options)
        decode = partial(_decode_own, unpack, classes)
        dataset = Dataset(str(path), format, classes.labels, [])
    # The benchmarks' frames have unique names, by which their evaluators know them.
    records = [
        make_record(
            picture,
            name if label_map else picture.stem,
            decode,
            label_file,
            image_id=name if label_map else name.rpartition("/")[2],
        )
        for name, picture, label_file in pairs
    ]
    return replace(dataset, records=records)


def read_codes(record: Record) -> np.ndarray:
    """(H, W) values of a record's 16-bit label PNG."""
    with open_image(str(record["pan_seg_file_name"])) as image:
        if image.mode not in ("I", "I;16", "L"):
            raise InputError(f"expected a 16-bit grey PNG, not {image.mode}. Restore the original")
        return np.asarray(image)


def _is_split(path: Path) -> bool:
    return path.parent.name in ("leftImg8bit", "gtFine") and path.is_dir()


def _unpack(value: int) -> tuple[int, int | None]:
    """A value is label × 1000 + instance, or the bare label for stuff and crowds."""
    return divmod(value, 1000) if value >= 1000 else (value, None)


def _own_classes(
    label_map: Path, pairs: list[Pair], unpack: Unpack, options: ReadOptions
) -> MaskClasses:
    """Unless a model tells, a class is also stuff if a sample of the masks never numbers it."""
    entries = read_label_map(label_map, by_color=False)
    sample = [] if options.known else sample_values(pairs, 200)
    seen = {unpack(value) for values in sample for value in values}
    bare = {label for label, _ in seen} - {label for label, number in seen if number is not None}
    stuff = {entry.name for entry in entries if entry.value in bare}
    return MaskClasses(entries, lambda name: name in stuff or options.is_stuff(name), options)


def _decode_own(
    unpack: Unpack, classes: MaskClasses, record: Record, labels: LabelSpace
) -> Panoptic:
    """A thing with no instance is an object here, as these tools number objects from 0."""

    def segment(value: int) -> tuple[int, Meaning] | int:
        if (label := unpack(value)[0]) not in classes.values:
            raise InputError(f"label {label} is not in label_colors.txt. Export both again")
        return classes.segment(record, labels, label, value)

    return panoptic_from_codes(read_codes(record), segment)


def _decode_official(unpack: Unpack, record: Record, labels: LabelSpace) -> Panoptic:
    """Ids as in Cityscapes' own panoptic files. Instance numbers on stuff are dropped."""

    def segment(value: int) -> tuple[int, Meaning] | int:
        label, instance = unpack(value)
        category = CITYSCAPES.by_id.get(label)
        if category is None:
            if label > LAST_LABEL and label != 65:  # the licence plate, -1, wraps round to 65,535
                raise InputError(f"{label} is no Cityscapes label. Restore the original file")
            return record["unlabelled"]
        if category.isthing and instance is not None:
            return label * 1000 + instance, Meaning(category)
        return label, Meaning(category, iscrowd=category.isthing)

    codes = read_codes(record)
    if codes.dtype == np.uint8 and unpack is not _unpack:
        raise InputError("has 8 bits where KITTI's instance labels have 16. Restore the original")
    return panoptic_from_codes(codes, segment)
