"""What a label format must provide, and the registry of formats."""

from abc import ABC, abstractmethod
from collections import Counter
from pathlib import Path
from typing import ClassVar

from sunet.data.records import Dataset, ReadOptions, Record, read_truth
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Panoptic

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
}


class Format(ABC):
    """One way of storing labels. Subclass it, and decorate the class with `register_format`.

    A format need not care for `train/` and `val/` folders, picture sizes, EXIF, `--unlabelled` or
    `--keep-empty`: `open_dataset` does that for all.

    Attributes:
        name: what `--format` calls it.
        expects: its layout in a few words, for the message that a folder is no data set.
        follows_exif: whether its tools are known to show photos as their EXIF tag turns them.
    """

    name: ClassVar[str]
    expects: ClassVar[str] = ""
    follows_exif: ClassVar[bool] = False

    @abstractmethod
    def detect(self, path: Path, options: ReadOptions) -> bool:
        """Whether the file or folder is in this format. Every format is asked, so be quick."""

    @abstractmethod
    def read(self, path: Path, options: ReadOptions) -> Dataset:
        """List the classes and the images. Each record's `decode` reads its pixels later."""

    def splits(self, path: Path, options: ReadOptions) -> dict[str, Path]:
        """What to `read` for the "train" split and, if `path` holds one, for the "val" split."""
        return {"train": path}

    def list_objects(self, record: Record, labels: LabelSpace) -> list[int]:
        """The category id of each thing, crowds aside. Override it if that needs no decoding."""
        return decode_objects(record, labels)

    def count_oddities(self, record: Record, labels: LabelSpace, truth: Panoptic) -> Counter[str]:
        """What `check` should count in an image besides its segments, by a description of it."""
        return Counter()


FORMATS: dict[str, Format] = {}


def register_format[FormatType: type[Format]](format: FormatType) -> FormatType:
    """A class decorator. Later formats are tried first, and replace those of the same name."""
    earlier = {name: other for name, other in FORMATS.items() if name != format.name}
    FORMATS.clear()
    FORMATS.update({format.name: format(), **earlier})
    return format


def decode_objects(record: Record, labels: LabelSpace) -> list[int]:
    """`Format.list_objects` the slow way, from the pixels."""
    segments = read_truth(record, labels).segments if labels.things else []
    return [segment.category for segment in segments if segment.isthing and not segment.iscrowd]


def split_folders(folder: Path) -> dict[str, Path]:
    """Its subfolders that are named like a split, as "train" and "val"."""
    entries = sorted(folder.glob("[tTvV][rRaA]*"), reverse=True) if folder.is_dir() else []
    named = [entry for entry in entries if entry.name.lower() in SPLIT_NAMES and entry.is_dir()]
    return {SPLIT_NAMES[entry.name.lower()]: entry for entry in named}
