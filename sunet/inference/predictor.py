"""Prediction from Python."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from sunet.data.mapper import PanopticMapper
from sunet.data.records import Dataset
from sunet.inference.trained_model import TrainedModel
from sunet.inference.writers.panoptic import panoptic_writer
from sunet.io.pictures import Picture, read_picture, write_picture
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Panoptic, Segment
from sunet.utils.errors import InputError
from sunet.utils.system import keep_freed_memory, map_in_threads
from sunet.visualization.overlay import draw_overlay

Prepared = tuple[np.ndarray, dict[str, Any], Path | None]  # picture, network input, source


class Prediction:
    """One picture's result.

    Attributes:
        ids: (H, W) int32 segment ids at the picture's full size, 0 for void.
        segments: a `Segment` for each id, things first.
        picture: (H, W, 3) RGB, as it was read.
    """

    def __init__(
        self, panoptic: Panoptic, labels: LabelSpace, picture: np.ndarray, source: Path | None
    ) -> None:
        self.panoptic = panoptic
        self.ids: np.ndarray = panoptic.ids
        self.segments: list[Segment] = panoptic.segments
        self.labels = labels
        self.picture = picture
        self.source = source

    def __repr__(self) -> str:
        return f"Prediction({self.ids.shape[1]}×{self.ids.shape[0]}, {len(self.segments)} segments)"

    def draw(self) -> Image.Image:
        """The picture with its segments coloured, outlined and named."""
        return Image.fromarray(draw_overlay(self.picture, self.panoptic, self.labels))

    def save(self, path: str | PathLike) -> None:
        """`x.jpg` or `x.png` gets the drawing, and `x.json` the COCO panoptic labels, with their
        PNG in `x/`. A folder gets both, named after the picture."""
        path, source = Path(path), self.source or Path("image")
        if path.is_dir() or not path.suffix:
            self.save(path / f"{source.stem}_overlay.jpg")
            self.save(path / f"{source.stem}_panoptic.json")
            return
        is_json = path.suffix.lower() == ".json"
        image_file = path.with_suffix("") / f"{source.stem}.png" if is_json else path
        if self.source and image_file.resolve() == self.source.resolve():
            raise InputError(f"{image_file}: is the picture itself. Save under another name")
        if is_json:
            with panoptic_writer(path, self.labels) as writer:
                writer.add(self.panoptic, source.stem, source.stem, source.name)
        else:
            write_picture(path, draw_overlay(self.picture, self.panoptic, self.labels))


class Predictor:
    """Labels pictures with a trained model.

    Args:
        checkpoint: a file that training or `sunet export` wrote.
        overrides: `[KEY, VALUE, ...]` to change in its config.
        config: a config name or file, for weights from elsewhere.
        reuse_memory: make the C allocator of the whole process keep freed memory. That is much
            faster on a CPU, but the process never shrinks again.
        compile: use `torch.compile`, which is slow to start and gains little on a CPU.
    """

    def __init__(
        self,
        checkpoint: str | PathLike,
        overrides: Sequence[Any] = (),
        *,
        config: str | PathLike | None = None,
        reuse_memory: bool = False,
        compile: bool = False,
    ) -> None:
        if reuse_memory:
            keep_freed_memory()
        overrides = [*overrides, "SUNET.COMPILE", True] if compile else overrides
        self.model = TrainedModel.load(checkpoint, config, overrides)
        self._mapper = PanopticMapper(self.model.cfg, is_train=False)

    @property
    def labels(self) -> LabelSpace:
        """The classes that it reports."""
        return self.model.labels

    def adapted_to(self, dataset: Dataset) -> "Predictor":
        """One that uses a data set's category ids, and predicts no class that the set lacks."""
        adapted = copy.copy(self)
        adapted.model = self.model.adapted_to(dataset)
        adapted._mapper = PanopticMapper(adapted.model.cfg, is_train=False)
        return adapted

    @overload
    def __call__(self, pictures: Picture) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Iterable[Picture]) -> list[Prediction]: ...
    def __call__(self, pictures: Any) -> Prediction | list[Prediction]:
        """A path, a PIL image or an RGB array gives one result, and a list of them a list."""
        is_batch = isinstance(pictures, np.ndarray) and pictures.ndim == 4
        is_many = isinstance(pictures, Iterable) and not isinstance(pictures, Picture | bytes)
        if is_batch or (is_many and not hasattr(pictures, "shape")):
            return list(self.stream(pictures))
        return self.predict(self.prepare(pictures))

    def stream(self, pictures: Iterable[Picture]) -> Iterator[Prediction]:
        """Results one by one, in steady memory, while the next pictures are being read."""
        return map(self.predict, map_in_threads(self.prepare, pictures, threads=1))

    def prepare(self, picture: Picture) -> Prepared:
        """The first half of a call: read and resize. It may run in another thread."""
        pixels = read_picture(picture)
        source = Path(picture) if isinstance(picture, str | PathLike) else None
        return pixels, self._mapper.network_input(pixels), source

    def predict(self, prepared: Prepared) -> Prediction:
        """The second half: network and fusion."""
        picture, sample, source = prepared
        output = self.model(sample, "panoptic")
        return Prediction(Panoptic.from_output(output, self.labels), self.labels, picture, source)
