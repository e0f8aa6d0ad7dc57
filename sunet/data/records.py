"""The one kind of record that every reader produces."""

import unicodedata
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from sunet.errors import InputError, name_some
from sunet.labels import LabelSpace
from sunet.pictures import picture_size
from sunet.segments import Panoptic


class Record(TypedDict):
    """One image, as a Detectron2 data set dict. No pixels are read until they are needed."""

    file_name: str
    image_id: int | str
    name: str  # the picture's path within its data set, without the suffix
    height: int  # 0 if neither the label file nor the picture tells
    width: int
    pan_seg_file_name: str | None  # the file with the labels; None if the image has none
    segments_info: Any  # whatever else `decode` needs
    decode: "Decoder"


Decoder = Callable[[Record, LabelSpace], Panoptic]


@dataclass(frozen=True)
class ReadOptions:
    """What a data set's files cannot say.

    Attributes:
        split: the one to take from a folder that holds several.
        images: the folder of pictures, where the layout does not tell.
        stuff: names of the stuff classes, for formats that do not mark them.
        stuff_is_hint: `stuff` comes from a model; it yields to the file, and may name more classes.
    """

    split: str = "val"
    images: Path | None = None
    stuff: tuple[str, ...] | None = None
    stuff_is_hint: bool = False

    def stuff_among(self, names: Collection[str], source: Path) -> set[str]:
        """Those of a file's class names that are stuff, however their accents are composed."""
        spelling = {unicodedata.normalize("NFC", name): name for name in names}
        wanted = {unicodedata.normalize("NFC", name) for name in self.stuff or ()}
        if (unknown := sorted(wanted - spelling.keys())) and not self.stuff_is_hint:
            raise InputError(
                f"{source}: --stuff names {name_some(unknown)}, but the classes are "
                f"{name_some(sorted(names), 30)}"
            )
        return {spelling[name] for name in wanted & spelling.keys()}


@dataclass(frozen=True)
class Dataset:
    """Records with their classes.

    Attributes:
        name: as the user gave it.
        layout: which reader it came from.
        problems: faults met while reading, which concern single images.
    """

    name: str
    layout: str
    labels: LabelSpace
    records: list[Record]
    problems: tuple[str, ...] = ()


def make_record(
    picture: Path,
    name: str,
    label_file: Path | None,
    decode: Decoder,
    *,
    image_id: int | str | None = None,
    segments_info: Any = None,
) -> Record:
    return {
        "file_name": str(picture),
        "image_id": name if image_id is None else image_id,
        "name": name,
        **stated_or_real_size({}, picture),  # type: ignore[typeddict-item]
        "pan_seg_file_name": None if label_file is None else str(label_file),
        "segments_info": segments_info,
        "decode": decode,
    }


def stated_or_real_size(entry: dict[str, Any], picture: str | Path) -> dict[str, int]:
    """Height and width from a JSON entry, or else from the picture's header."""
    height, width = entry.get("height"), entry.get("width")
    if not (height and width):
        try:
            height, width = picture_size(picture)
        except InputError:  # the checks report it, together with all else that is wrong
            height, width = 0, 0
    return {"height": int(height), "width": int(width)}


def read_truth(record: Record, labels: LabelSpace, picture: np.ndarray | None = None) -> Panoptic:
    """Decode a record's labels. Given the picture, make sure that the two have one size."""
    label_file = record["pan_seg_file_name"]
    if label_file is None:
        raise InputError(unlabelled(record))
    try:
        truth = record["decode"](record, labels)
    except InputError as error:
        if str(error).startswith((label_file, record["file_name"])):
            raise
        raise InputError(f"{label_file}: {error}") from None
    if picture is not None:
        check_same_size(record, truth.ids.shape, picture.shape)
    return truth


def unlabelled(record: Record) -> str:
    return f"{record['file_name']}: has no labels. Label it, or take it out of the data set"


def check_same_size(record: Record, labels: tuple[int, ...], picture: tuple[int, ...]) -> None:
    if labels[:2] != picture[:2]:
        turned = labels[:2] == picture[1::-1]
        fix = "Remove the picture's EXIF rotation or turn the labels" if turned else "Export both at one size"
        raise InputError(
            f"{record['pan_seg_file_name']}: the labels are {labels[1]}×{labels[0]} but "
            f"{record['file_name']} is {picture[1]}×{picture[0]}. {fix}"
        )
