"""The one kind of record that every reader produces."""

import base64
import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from sunet.io.files import read_json
from sunet.io.pictures import open_image, picture_size, read_picture
from sunet.structures.labels import LabelSpace, name_key
from sunet.structures.segments import Panoptic
from sunet.utils.errors import InputError


class Record(TypedDict):
    """One image, as a Detectron2 data set dict. No pixels are read until they are needed."""

    file_name: str  # the picture, or the labelme file that embeds it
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
        stuff: names of the stuff classes, for files that do not mark them.
        known: classes of the model or training set at hand, which stand in for `stuff`.
        whole: take all of a data set that has no official split, and that we would divide.
        format: the name of the layout, where guessing fails.
        unlabelled: what pixels without a label are: "background", which is none of the classes, or
            "ignore". Each format has its default.
        keep_empty: pictures without any label show nothing but background, and are not left out.
        exif: whether labels were drawn on photos as their EXIF tag turns them, "apply", or on the
            stored pixels, "ignore". By default the sizes that the labels state settle it.
    """

    split: str = "val"
    images: Path | None = None
    stuff: tuple[str, ...] | None = None
    known: LabelSpace | None = None
    whole: bool = False
    format: str | None = None
    unlabelled: str | None = None
    keep_empty: bool = False
    exif: str | None = None

    def stuff_keys(self) -> set[str] | None:
        """The `name_key` of each stuff class, if they are known."""
        if self.stuff is not None:
            return set(map(name_key, self.stuff))
        return None if self.known is None else {name_key(c.name) for c in self.known.stuff}


@dataclass(frozen=True)
class Dataset:
    """Records with their classes.

    Attributes:
        name: as the user gave it.
        layout: which reader it came from.
        problems: faults met while reading. They are collected so that all can be told at once.
        kind: the benchmark, if it is a known one, for `SUNET.DATA.PER_SET`.
    """

    name: str
    layout: str
    labels: LabelSpace
    records: list[Record]
    problems: tuple[str, ...] = ()
    kind: str = ""

    def files(self) -> set[Path]:
        """Its pictures and label files."""
        names = {name for r in self.records for name in (r["file_name"], r["pan_seg_file_name"])}
        return {Path(name) for name in names if name}


def make_record(
    picture: str | Path,
    name: str,
    decode: Decoder,
    label_file: str | Path | None = None,
    *,
    image_id: int | str | None = None,
    height: int | None = None,
    width: int | None = None,
    segments_info: Any = (),
) -> Record:
    """Without a stated size, the picture's header is read."""
    if not (height and width):
        try:
            height, width = picture_size(picture)
        except InputError:  # the checks report it, together with all else that is wrong
            height, width = 0, 0
    return {
        "file_name": str(picture),
        "image_id": name if image_id is None else image_id,
        "name": name,
        "height": int(height),
        "width": int(width),
        "pan_seg_file_name": None if label_file is None else str(label_file),
        "segments_info": segments_info,
        "decode": decode,
    }


def split_records(records: list[Record], count: int) -> tuple[list[Record], list[Record]]:
    """The rest, and `count` records drawn by a hash of their names: a seeded, stable draw."""
    order = sorted(records, key=lambda r: hashlib.sha256(ascii(r["name"]).encode()).digest())
    drawn = set(map(id, order[:count]))
    return [r for r in records if id(r) not in drawn], [r for r in records if id(r) in drawn]


def read_record_picture(record: Record) -> np.ndarray:
    """(H, W, 3) RGB."""
    path = record["file_name"]
    if path != record["pan_seg_file_name"]:
        return read_picture(path)
    with open_image(path, embedded(read_json(Path(path))["imageData"])) as image:
        return read_picture(image)


def embedded(text: str) -> io.BytesIO:
    """A file that labelme stored as base64. Damage shows when it is opened as a picture."""
    try:
        return io.BytesIO(base64.b64decode(text))
    except ValueError:
        return io.BytesIO()


def read_truth(record: Record, labels: LabelSpace, picture: np.ndarray | None = None) -> Panoptic:
    """Decode a record's labels. Given the picture, make sure that the two have one size."""
    try:
        truth = record["decode"](record, labels)
    except InputError as error:
        raise InputError("\n".join(in_label_file(record, str(error).splitlines()))) from None
    if picture is not None:
        check_same_size(record, truth.ids.shape, picture.shape)
    return truth


def in_label_file(record: Record, faults: list[str]) -> list[str]:
    """Begin each fault with the label file, and with the image too where one file has many."""
    file = str(record["pan_seg_file_name"])
    place = file if Path(record["name"]).name in file else f"{file} (image {record['name']})"
    return [fault if fault.startswith(file) else f"{place}: {fault}" for fault in faults]


def check_same_size(record: Record, labels: tuple[int, ...], picture: tuple[int, ...]) -> None:
    if labels[:2] != picture[:2]:
        turned = labels[:2] == picture[1::-1]
        fix = (
            "Is one turned, perhaps by EXIF? Turn it back" if turned else "Export both at one size"
        )
        raise InputError(
            f"{record['pan_seg_file_name']}: the labels' size is {labels[1]}×{labels[0]}, but "
            f"{record['file_name']} is {picture[1]}×{picture[0]}. {fix}"
        )
