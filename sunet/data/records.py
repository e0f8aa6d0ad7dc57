"""The one kind of record that every reader produces."""

import base64
import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from sunet.io.files import read_json
from sunet.io.pictures import open_image, read_picture
from sunet.structures.joint_labels import common_name
from sunet.structures.labels import LabelSpace, name_key
from sunet.structures.runs import Runs
from sunet.structures.segments import VOID, Meaning, Panoptic
from sunet.utils.errors import InputError
from sunet.utils.problems import Problem, ProblemError, problems_in, refusal

CHOICES = {"unlabelled": ("background", "ignore"), "exif": ("apply", "ignore")}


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
    unlabelled: int  # the id that `decode` gives to pixels without a label: BACKGROUND or VOID
    as_stored: bool  # whether the labels lie on the stored pixels of a photo that EXIF turns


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

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            if (value := getattr(self, option)) and value not in choices:
                raise InputError(f"--{option} is {value!r}; use {' or '.join(choices)}")

    @property
    def tells_stuff(self) -> bool:
        return self.stuff is not None or self.known is not None

    def is_stuff(self, name: str) -> bool:
        """Whether `stuff`, or else `known`, has a stuff class of this name."""
        if self.stuff is not None:
            return name_key(name) in map(name_key, self.stuff)
        return name_key(common_name(name)) in self._known_stuff

    @cached_property
    def _known_stuff(self) -> set[str]:
        return {name_key(common_name(c.name)) for c in (self.known.stuff if self.known else ())}


@dataclass(frozen=True)
class Dataset:
    """Records with their classes.

    Attributes:
        name: as the user gave it.
        layout: the name of the format that read it.
        labels: its classes, and whether its unlabelled pixels are background.
        problems: faults met while reading. They are collected so that all can be told at once.
        kind: the benchmark, if it is a known one, for `SUNET.DATA.PER_SET`.
        notes: sentences on what was skipped or assumed.
        has_validation: whether the same name also stands for a validation split.
        lists_classes: False where the classes are only those that happen to be drawn.
        follows_exif: whether the file shows that it was made from photos as EXIF tags turn them.
    """

    name: str
    layout: str
    labels: LabelSpace
    records: list[Record]
    problems: tuple[Problem, ...] = ()
    kind: str = ""
    notes: tuple[str, ...] = ()
    has_validation: bool = False
    lists_classes: bool = True
    follows_exif: bool = False

    @property
    def has_labels(self) -> bool:
        """False for a mere list of pictures, such as a benchmark's test split."""
        return any(record["pan_seg_file_name"] for record in self.records)

    def labelled_records(self) -> list[Record]:
        return [record for record in self.records if record["pan_seg_file_name"]]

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
    """`height` and `width` are those of the labels. `open_dataset` fills in missing ones."""
    return {
        "file_name": str(picture),
        "image_id": name if image_id is None else image_id,
        "name": name,
        "height": max(height or 0, 0),
        "width": max(width or 0, 0),
        "pan_seg_file_name": None if label_file is None else str(label_file),
        "segments_info": segments_info,
        "decode": decode,
        "unlabelled": VOID,
        "as_stored": False,
    }


def split_records(records: list[Record], count: int) -> tuple[list[Record], list[Record]]:
    """The rest, and `count` records drawn by a hash of their names: a seeded, stable draw."""
    order = sorted(records, key=lambda r: hashlib.sha256(ascii(r["name"]).encode()).digest())
    drawn = set(map(id, order[:count]))
    return [r for r in records if id(r) not in drawn], [r for r in records if id(r) in drawn]


def read_record_picture(record: Record) -> np.ndarray:
    """(H, W, 3) RGB, turned as the labels are."""
    path = record["file_name"]
    if not path.lower().endswith(".json"):
        return read_picture(path, as_stored=record["as_stored"])
    with open_image(path, embedded(read_json(Path(path))["imageData"])) as image:
        return read_picture(image)


def embedded(text: str) -> io.BytesIO:
    """A file that is stored in another as base64. Damage shows when it is opened as a picture."""
    try:
        return io.BytesIO(base64.b64decode(text))
    except ValueError:
        return io.BytesIO()


def read_truth(record: Record, labels: LabelSpace, picture: np.ndarray | None = None) -> Panoptic:
    """Decode a record's labels. Given the picture, make sure that the two have one size."""
    try:
        truth = record["decode"](record, labels)
    except InputError as error:
        raise ProblemError(*problems_in(error, *label_place(record))) from None
    if picture is not None:
        check_same_size(record, truth.ids.shape, picture.shape)
    return truth


def label_place(record: Record) -> tuple[str, str]:
    """The label file, and the image's name too unless the file is named after it."""
    file = str(record["pan_seg_file_name"])
    return file, "" if Path(record["name"]).name in Path(file).name else record["name"]


def panoptic_from_codes(
    codes: np.ndarray, decode: Callable[[int], tuple[int, Meaning] | int]
) -> Panoptic:
    """From an (H, W) map of a format's own codes.

    `decode` gives a code's segment id and meaning, or else VOID or BACKGROUND alone.
    """
    runs = Runs(codes)
    decoded = [decode(code) for code in runs.ids.tolist()]
    ids = [entry[0] if isinstance(entry, tuple) else entry for entry in decoded]
    meanings = dict(entry for entry in decoded if isinstance(entry, tuple))
    return Panoptic(runs.paint(np.array(ids, dtype=np.int32)), meanings)


def check_same_size(record: Record, labels: tuple[int, ...], picture: tuple[int, ...]) -> None:
    if labels[:2] != picture[:2]:
        turned = labels[:2] == picture[1::-1]
        raise refusal(
            str(record["pan_seg_file_name"]),
            f"the labels' size is {labels[1]}×{labels[0]}, but {record['file_name']} is "
            f"{picture[1]}×{picture[0]}",
            "One was turned: turn it back" if turned else "Export both at one size",
        )
