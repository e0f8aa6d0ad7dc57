"""One picture's result, as Python users get it."""

import io
import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from sunet.inference.folder import MANIFEST
from sunet.inference.writers.base import Entry, Labelled
from sunet.inference.writers.panoptic import PanopticWriter
from sunet.io.coco_panoptic import is_prediction_file
from sunet.io.files import one_writer, read_json, replacing
from sunet.io.pictures import write_picture
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Panoptic, Segment
from sunet.utils.errors import InputError
from sunet.visualization.overlay import draw_overlay

NOTEBOOK_SIDE = 1600  # A notebook stores what it shows, so larger pictures are shrunk to this.


class Prediction:
    """A picture with its segments. A notebook shows it drawn.

    Attributes:
        ids: (H, W) int32 segment ids at the picture's full size, 0 for void.
        segments: a `Segment` for each id, things first.
        confidence: how sure the model is of the whole picture, from 0 to 1.
        picture: (H, W, 3) RGB, as it was read.
        source: the file that it was read from, if any.
        frame: its number in that file, if that is a video or has pages.
    """

    def __init__(
        self,
        panoptic: Panoptic,
        labels: LabelSpace,
        picture: np.ndarray,
        source: Path | None = None,
        frame: int | None = None,
        model: dict[str, Any] | None = None,
    ) -> None:
        self.panoptic = panoptic
        self.ids: np.ndarray = panoptic.ids
        self.segments: list[Segment] = panoptic.segments
        self.confidence = panoptic.confidence
        self.labels = labels
        self.picture = picture
        self.source = source
        self.frame = frame
        self._model = model

    def __repr__(self) -> str:
        return f"Prediction({self.ids.shape[1]}×{self.ids.shape[0]}, {len(self.segments)} segments)"

    def _repr_png_(self) -> bytes:
        scale = min(NOTEBOOK_SIDE / max(self.ids.shape), 1)
        height, width = (max(round(side * scale), 1) for side in self.ids.shape)
        picture = cv2.resize(self.picture, (width, height), interpolation=cv2.INTER_AREA)
        panoptic, png = self.panoptic.resized((height, width), self.labels), io.BytesIO()
        Prediction(panoptic, self.labels, picture).draw().save(png, "PNG", compress_level=1)
        return png.getvalue()

    def draw(self) -> Image.Image:
        """The picture with its segments coloured, outlined and named."""
        return Image.fromarray(draw_overlay(self.picture, self.panoptic, self.labels))

    def save(self, path: str | PathLike) -> None:
        """Write the drawing, the labels, or both.

        `x.jpg` or `x.png` gets the drawing. `x.json` gets the COCO panoptic labels, beside those
        of other pictures that it holds, with the PNG in `x/`. A folder gets both, under a name
        that no other picture there has.
        """
        path = Path(path)
        if path.is_dir() or not path.suffix:
            name = next(name for name in self._names() if self._may_replace(path, name))
            self._save_labels(path / f"{name}_panoptic.json")
            self.save(path / f"{name}_overlay.jpg")
        elif path.suffix.lower() == ".json":
            self._save_labels(path)
        else:
            self._refuse_source(path)
            write_picture(path, draw_overlay(self.picture, self.panoptic, self.labels))

    @cached_property
    def _digest(self) -> str:
        return f"{zlib.crc32(np.ascontiguousarray(self.picture).data):08x}"

    def _names(self) -> Iterator[str]:
        """Ever longer names for the picture, of which the first that is free is taken."""
        stem = self.source.stem if self.source else "image"
        stem += "" if self.frame is None else f"_{self.frame:06d}"
        yield from (stem, f"{stem}_{self._digest}")
        yield from (f"{stem}_{self._digest}_{number}" for number in count(2))

    def _may_replace(self, folder: Path, name: str) -> bool:
        """Only the result of the same file is replaced. Arrays cannot be told to be the same."""
        labels = folder / f"{name}_panoptic.json"
        if not (self.source and is_prediction_file(labels)):
            return not labels.exists()
        return all(map(self._is_same_picture, read_json(labels)["images"]))

    def _is_same_picture(self, image: dict[str, Any]) -> bool:
        return image.get("digest", self._digest) == self._digest

    def _is_same_model(self, earlier: dict[str, Any]) -> bool:
        labels = LabelSpace.from_json(earlier["categories"], self.labels.background)
        return (earlier["info"].get("model"), labels) == (self._model, self.labels)

    def _save_labels(self, json_file: Path) -> None:
        if json_file.exists() and not is_prediction_file(json_file):
            raise InputError(f"{json_file}: exists and is not our prediction. Write somewhere else")
        if json_file.name == PanopticWriter.listing and (json_file.parent / MANIFEST).exists():
            raise InputError(f"{json_file}: belongs to `sunet predict`. Write somewhere else")
        with one_writer(pngs := json_file.with_suffix("")):
            earlier = read_json(json_file) if json_file.exists() else {}
            entries = _entries_in(earlier)
            taken = {n for n, entry in entries.items() if not self._is_same_picture(entry["image"])}
            name = next(name for name in self._names() if name not in taken)
            if entries.keys() - {name} and not self._is_same_model(earlier):
                raise InputError(
                    f"{json_file}: holds a prediction by another model, or in other classes. "
                    "Write somewhere else"
                )
            self._refuse_source(pngs / f"{name}.png")
            file_name = self.source.name if self.source else name
            item = Labelled(self.panoptic, self.picture, name, name, file_name)
            entries[name] = item.entry()
            entries[name]["image"]["digest"] = self._digest
            with replacing(pngs / f"{name}.png") as file:
                file.write(item.id_png)
            with replacing(json_file) as file:
                text = PanopticWriter(self.labels, self._model).list_all(entries.values)
                file.write("".join(text).encode())

    def _refuse_source(self, file: Path) -> None:
        if self.source and file.resolve() == self.source.resolve():
            raise InputError(f"{file}: is the picture itself. Save under another name")


def _entries_in(content: dict[str, Any]) -> dict[str, Entry]:
    """The pictures of a panoptic JSON that we wrote, by name."""
    entries = {}
    for image, annotation in zip(content.get("images", ()), content.get("annotations", ())):
        name = annotation["file_name"].removesuffix(".png")
        entries[name] = {"name": name, "image": image, "segments": annotation["segments_info"]}
    return entries
