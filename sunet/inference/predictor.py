"""Prediction from Python."""

import copy
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import Any, overload

import numpy as np

from sunet.config import ConfigSource, Overrides, as_dict
from sunet.data.records import Dataset
from sunet.inference.prediction import Prediction
from sunet.inference.sources import Part, Source, expand
from sunet.inference.trained_model import TrainedModel
from sunet.io.pictures import Picture, read_picture
from sunet.structures.labels import LabelSpace
from sunet.utils.errors import InputError
from sunet.utils.system import keep_freed_memory, map_in_threads


def with_switches(
    overrides: Overrides, conf: float | None, scale: float | None, tta: bool, compile: bool
) -> dict[str, Any]:
    """The overrides, and the config values that the keywords for inference stand for."""
    if conf is not None and not 0 <= conf <= 1:
        raise InputError(f"--conf is {conf}; give a score from 0 to 1")
    values = {
        "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH": conf,
        "SUNET.INPUT.SCALE": scale,
        "TEST.AUG.ENABLED": tta or None,
        "SUNET.COMPILE": compile or None,
    }
    return as_dict(overrides) | {key: value for key, value in values.items() if value is not None}


class Predictor:
    """Labels pictures with a trained model.

    Args:
        checkpoint: a file that training or `sunet export` wrote, a run's folder, a URL or "coco".
        overrides: `[KEY, VALUE, ...]` or a dict, to change in its config.
        config: a config name or file, for weights from elsewhere.
        conf: the least score, from 0 to 1, at which an object is kept.
        scale: of pictures far larger than those of training: 1 for a wider view, and less for a
            sharper one. By default it is found out for each.
        tta: average over flips and scales.
        reuse_memory: make the C allocator of the whole process keep freed memory. That is much
            faster on a CPU, but the process never shrinks again.
        compile: use `torch.compile`, which is slow to start and gains little on a CPU.
    """

    def __init__(
        self,
        checkpoint: str | PathLike,
        overrides: Overrides = (),
        *,
        config: ConfigSource | None = None,
        conf: float | None = None,
        scale: float | None = None,
        tta: bool = False,
        reuse_memory: bool = False,
        compile: bool = False,
    ) -> None:
        if reuse_memory:
            keep_freed_memory()
        changes = with_switches(overrides, conf, scale, tta, compile)
        self.model = TrainedModel.load(checkpoint, config, changes)

    @property
    def labels(self) -> LabelSpace:
        """The classes that it reports."""
        return self.model.labels

    def adapted_to(self, dataset: Dataset) -> "Predictor":
        """One that uses a data set's category ids, and predicts no class that the set lacks."""
        adapted = copy.copy(self)
        adapted.model = self.model.adapted_to(dataset)
        return adapted

    @overload
    def __call__(self, pictures: Picture) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Iterable[Picture]) -> list[Prediction]: ...
    def __call__(self, pictures: Any) -> Prediction | list[Prediction]:
        """A path, a PIL image or an RGB array gives one result.

        A list of them gives a list, and so do a folder, a glob, a video and a TIFF with pages.
        """
        results = list(self.stream(pictures))
        if isinstance(pictures, str | PathLike):
            is_one = Path(pictures).expanduser().is_file() and results[0].frame is None
            return results[0] if is_one else results
        return results if _is_many(pictures) else results[0]

    def stream(self, pictures: Picture | Iterable[Picture]) -> Iterator[Prediction]:
        """Results one by one, in steady memory, while the next pictures are being read."""

        def prepare(part: Part) -> tuple[Part, np.ndarray, dict[str, Any]]:
            return part, (pixels := part.read()), self.model.prepare(pixels, part.video)

        given: Any = pictures if _is_many(pictures) else [pictures]
        prepared = map_in_threads(prepare, (part for one in given for part in _parts(one)), 1)
        identity = self.model.identity
        for batch in batched(prepared, self.model.batch_size, strict=False):
            panoptics = self.model.segment([sample for _, _, sample in batch])
            for (part, pixels, _), panoptic in zip(batch, panoptics):
                yield Prediction(panoptic, self.labels, pixels, part.path, part.number, identity)


def _is_many(pictures: Any) -> bool:
    if hasattr(pictures, "shape"):
        return isinstance(pictures, np.ndarray) and pictures.ndim == 4
    return isinstance(pictures, Iterable) and not isinstance(pictures, Picture | bytes)


def _parts(picture: Picture) -> Iterator[Part]:
    if isinstance(picture, str | PathLike):
        for path in expand(str(Path(picture))):
            yield from Source(path, path.stem).parts()
    else:
        yield Part(None, None, partial(read_picture, picture))
