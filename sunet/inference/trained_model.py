"""A model that is ready to predict, with its config and its classes."""

import copy
import hashlib
import json
import logging
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode

from sunet.checkpoint.loading import load_exactly
from sunet.checkpoint.settings import load_for_inference
from sunet.checkpoint.sources import locate
from sunet.checkpoint.stored import Description
from sunet.config import ConfigSource, Overrides, as_dict, config_for_set, config_to_dict
from sunet.data.mapper import PanopticMapper
from sunet.data.records import Dataset
from sunet.inference.backends.onnx_network import OnnxNetwork
from sunet.inference.large_pictures import find_scale, predict_large
from sunet.inference.tta import observe_augmented
from sunet.io.video import VideoReader
from sunet.modeling.build import build_fusion, build_network
from sunet.modeling.evidence import Detail, Evidence
from sunet.modeling.meta_arch import PanopticRCNN
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.ops.compiling import compile_frozen
from sunet.ops.optimize import freeze
from sunet.structures.joint_labels import check_overlap
from sunet.structures.labels import LabelSpace
from sunet.structures.numbering import Numbering
from sunet.structures.segments import Panoptic
from sunet.utils.devices import PRECISIONS
from sunet.utils.errors import InputError, name_some

logger = logging.getLogger(__name__)

Sample = dict[str, Any]

MOST_SCALE = 16
# The keys that do not change what a model predicts.
INCIDENTAL = (
    *("DATASETS.", "DATALOADER.", "SOLVER.", "OUTPUT_DIR", "SEED", "MODEL.WEIGHTS", "MODEL.DEVICE"),
    *("SUNET.DATA.", "SUNET.SOLVER.", "SUNET.AUTO", "SUNET.COMPILE", "SUNET.PREDICT_BATCH"),
)


class TrainedModel:
    """A network with the config that prepares its input, and the classes that it reports.

    Attributes:
        labels: the classes in which it reports, which `adapted_to` changes.
        digest: a hash of the weights, or "" for those of a run in progress.
        description: what its file says about it, if that is one of ours.
    """

    def __init__(
        self,
        network: PanopticRCNN | OnnxNetwork,
        cfg: CfgNode,
        labels: LabelSpace,
        digest: str = "",
        description: Description | None = None,
    ) -> None:
        if cfg.SUNET.MORE_OBJECTS not in ("always", "predicting", "never"):
            setting = cfg.SUNET.MORE_OBJECTS
            raise InputError(f"SUNET.MORE_OBJECTS is {setting!r}; use always, predicting or never")
        if not 0 <= cfg.SUNET.INPUT.SCALE <= MOST_SCALE:
            raise InputError(
                f"--scale is {cfg.SUNET.INPUT.SCALE}; give a factor up to {MOST_SCALE}"
            )
        self.network = network
        self.cfg = self._own_cfg = cfg
        self.labels = self._own_labels = labels
        self.digest = digest
        self.description = description
        self.fusion = network.fusion
        self._video_scales: dict[Path | None, float] = {}
        self.numbering = Numbering.of(labels, cfg.SUNET.MERGED_THINGS)
        self._mapper = PanopticMapper(cfg, is_train=False)

    @classmethod
    def snapshot(cls, model: PanopticRCNN, cfg: CfgNode, labels: LabelSpace) -> "TrainedModel":
        """From a copy of the model, so that the model itself can go on training."""
        return cls(_frozen(copy.deepcopy(model)), cfg, labels)

    @classmethod
    def load(
        cls, source: str | PathLike, config: ConfigSource | None = None, overrides: Overrides = ()
    ) -> "TrainedModel":
        """Our checkpoints and ONNX files bring their config; weights from elsewhere need one."""
        changes = as_dict(overrides)
        if (path := locate(source)).suffix.lower() == ".onnx":
            if config is not None:
                raise InputError(f"{source}: holds its own config; leave out --config")
            graph = OnnxNetwork(path, changes)
            stored = graph.description
            return cls(graph, stored.cfg, stored.labels, graph.digest, stored)
        weights, cfg, labels = load_for_inference(source, config, changes)
        with torch.random.fork_rng(devices=[]):  # This leaves the caller's random stream as it is.
            model = build_network(cfg)
        load_exactly(model, weights)
        _frozen(model)
        if cfg.SUNET.COMPILE:  # Backbone and neck see no detections, so only a new size recompiles.
            compile_frozen(model.backbone)
        return cls(model, cfg, labels, weights.digest, weights.description)

    @property
    def identity(self) -> dict[str, Any]:
        """All that its predictions depend on, as plain values without paths."""
        settings = {
            k: v for k, v in config_to_dict(self.cfg).items() if not k.startswith(INCIDENTAL)
        }
        content = json.dumps([settings, self.labels.to_json()], sort_keys=True).encode()
        return {
            "weights": self.digest,
            "precision": self.network.precision,
            "settings": hashlib.sha256(content).hexdigest()[:16],
        }

    @property
    def batch_size(self) -> int:
        """How many samples to hand over at once. Only a GPU gains from more than one."""
        on_gpu = isinstance(self.network, PanopticRCNN) and self.network.device.type != "cpu"
        return max(self.cfg.SUNET.PREDICT_BATCH or (4 if on_gpu else 1), 1)

    def adapted_to(self, dataset: Dataset) -> "TrainedModel":
        """The same network in a data set's classes, with that set's input and fusion settings."""
        check_overlap(self._own_labels, dataset.labels, dataset.name)
        adapted = copy.copy(self)
        adapted.cfg = cfg = config_for_set(self._own_cfg, dataset.name, dataset.kind)
        adapted.labels = dataset.labels
        adapted.numbering = self.numbering.viewed_as(self._own_labels, dataset.labels)
        if unknown := adapted.numbering.never_reported():
            logger.warning(f"{dataset.name}: the model cannot predict {name_some(unknown)}")
        adapted._mapper = PanopticMapper(cfg, is_train=False)
        adapted.fusion = self.network.fusion
        if cfg != self._own_cfg:  # The set may have thresholds of its own, but never weights.
            adapted.fusion = build_fusion(cfg).eval()
            adapted.fusion.load_state_dict(self.network.fusion.state_dict(), assign=True)
        return adapted

    def prepare(self, picture: np.ndarray, video: Path | None = None) -> Sample:
        """(H, W, 3) RGB -> the resized sample. It may run in another thread.

        Args:
            video: the file that the picture is a frame of. Its frames all get one scale.
        """
        return self._mapper.network_input(picture) | {"video": video}

    def segment(self, samples: Sequence[Sample]) -> list[Panoptic]:
        """The segments of prepared pictures, each at its picture's full size."""
        return [
            Panoptic.from_output(o, self.labels) for o in self.predict_batch(samples, "panoptic")
        ]

    def __call__(self, sample: Sample, detail: Detail) -> dict[str, Any]:
        """One sample of `PanopticMapper` -> the outputs that `Evidence.decide` describes."""
        return self.predict_batch([sample], detail)[0]

    @torch.no_grad()
    def predict_batch(self, samples: Sequence[Sample], detail: Detail) -> list[dict[str, Any]]:
        """The same for several samples. Neighbours of one size run as a batch of `batch_size`."""
        outputs = []
        for is_resized, group in groupby(samples, lambda sample: "image" in sample):
            if is_resized:
                outputs += self._predict_resized(list(group), detail)
            else:
                outputs += [self._predict_large(sample, detail) for sample in group]
        return outputs

    def _predict_large(self, sample: Sample, detail: Detail) -> dict[str, Any]:
        def predict(part: np.ndarray, scale: float) -> dict[str, Any]:
            return self._predict_resized([self._mapper.network_input(part, scale)], detail)[0]

        def look(part: np.ndarray, scale: float) -> SemanticLogits:
            image = self._mapper.network_input(part, scale)["image"]
            return self.network.observe([image], False)[0].semantic

        picture, video = sample["picture"], sample.get("video")
        if not (scale := self._video_scales.get(video)):
            # A resumed run or another process starts at a later frame, and must still agree.
            first = next(iter(VideoReader(video))).pixels() if video else picture
            scale = find_scale(look, first, self.cfg)
        self._video_scales = {video: scale} if video else {}
        return predict_large(predict, picture, scale, self.cfg)

    def _predict_resized(self, samples: Sequence[Sample], detail: Detail) -> list[dict[str, Any]]:
        setting = self.cfg.SUNET.MORE_OBJECTS
        more = setting == "always" or (setting == "predicting" and detail == "panoptic")
        outputs = []
        for sample, evidence in zip(samples, self._observe(samples, more)):
            size = sample["height"], sample["width"]
            outputs.append(
                evidence.reported_as(self.numbering).decide(self.fusion, size, detail, more)
            )
            if math.isnan(outputs[-1]["confidence"]):
                fix = (
                    "Set SUNET.PRECISION fp32"
                    if self.network.precision == "fp16"
                    else "Its training diverged"
                )
                raise InputError(f"the model's outputs are not finite numbers. {fix}")
        return outputs

    def _observe(self, samples: Sequence[Sample], more: bool) -> Iterator[Evidence]:
        """Sizes are never mixed in a batch, because padding would change the results."""
        if self.cfg.TEST.AUG.ENABLED:
            for sample in samples:
                yield observe_augmented(
                    lambda x: self.network.observe([x], more)[0], sample, self.cfg
                )
            return
        for _, group in groupby((sample["image"] for sample in samples), lambda image: image.shape):
            images = list(group)
            for first in range(0, len(images), self.batch_size):
                yield from self.network.observe(images[first : first + self.batch_size], more)


def _frozen(model: PanopticRCNN) -> PanopticRCNN:
    """The model, made faster and unable to train. Its fusion runs in fp32, outside autocast."""
    for part in model.eval().children():
        freeze(part, torch.float32 if part is model.fusion else PRECISIONS[model.precision])
    return model
