"""What every kind of output has in common."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np

from sunet.io.coco_panoptic import encode_bgr, encode_id_png, segment_to_json
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Panoptic

Entry = dict[str, Any]  # what is remembered of one picture: see `Labelled.entry`
Entries = Callable[[], Iterable[Entry]]  # reads them anew, one at a time, in the order of names

WIDELY_READ = frozenset({".jpg", ".jpeg", ".png", ".bmp"})


@dataclass(frozen=True)
class Labelled:
    """A picture with its segments, ready to be written.

    Attributes:
        name: after which its files are called.
        file_name: of the picture, or of the video or stack that it is a part of.
        original: its file, if it has one to itself and a viewer shows that as it was labelled.
    """

    panoptic: Panoptic
    picture: np.ndarray
    name: str
    image_id: int | str
    file_name: str
    original: Path | None = None
    is_frame: bool = False

    @cached_property
    def id_png(self) -> bytes:
        return encode_id_png(self.panoptic.ids)

    @cached_property
    def copy(self) -> tuple[str, bytes]:
        """The name and content of a file of the picture that labelling tools can open."""
        if self.original and self.original.suffix.lower() in WIDELY_READ:
            return self.name + self.original.suffix, self.original.read_bytes()
        suffix = ".jpg" if self.is_frame else ".png"
        return self.name + suffix, encode_bgr(cv2.cvtColor(self.picture, cv2.COLOR_RGB2BGR), suffix)

    def entry(self) -> Entry:
        """Its name, and its image and segments as COCO panoptic files list them."""
        height, width = self.panoptic.ids.shape
        image = {"id": self.image_id, "file_name": self.file_name, "height": height, "width": width}
        return {
            "name": self.name,
            "image": image | {"confidence": self.panoptic.confidence},
            "segments": [segment_to_json(segment) for segment in self.panoptic.segments],
        }


class Writer:
    """One kind of output: files for each picture, one file that lists them all, or both.

    A writer only says what the files hold. `PredictionFolder` puts them on disk.

    Attributes:
        folder: under which the pictures' files lie.
        listing: the file that lists them all, and `opening`, the text by which it is known as ours.
        second_listing: where a tool wants a copy of that file.
        editable: whether people correct the pictures' files in place.
        model: the identity of the model that predicts.
    """

    folder: ClassVar[str | None] = None
    listing: ClassVar[str | None] = None
    second_listing: ClassVar[str | None] = None
    opening: ClassVar[str] = ""
    editable: ClassVar[bool] = False

    def __init__(self, labels: LabelSpace, model: dict[str, Any] | None = None) -> None:
        self.labels = labels
        self.model = model

    def files(self, item: Labelled) -> dict[str, bytes]:
        """The content of each of a picture's files, by its path in the output folder."""
        return {}

    def remember(self, item: Labelled) -> dict[str, Any]:
        """What the listing needs in a picture's entry, beyond what all entries have."""
        return {}

    def list_all(self, entries: Entries) -> Iterator[str]:
        """The text of the listing, piece by piece."""
        return iter(())


def json_lines(items: Iterable[Any]) -> Iterator[str]:
    """The text of a JSON list, with one item on each line."""
    yield "["
    for number, item in enumerate(items):
        yield f"{',' if number else ''}\n{json.dumps(item)}"
    yield "\n]"
