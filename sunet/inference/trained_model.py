"""A model that is ready to predict, with its config and its classes."""

import copy
from collections.abc import Collection, Sequence
from os import PathLike
from typing import Any

import torch
from detectron2.config import CfgNode

from sunet.checkpoint.loading import load_exactly, match_convention
from sunet.checkpoint.weights import Weights, read_weights
from sunet.config import apply_overrides, config_for_set, config_to_dict, fill_auto, get_config
from sunet.data.catalog import open_dataset
from sunet.data.records import Dataset
from sunet.data.splits import read_options
from sunet.inference.backends.onnx_network import OnnxNetwork
from sunet.inference.backends.torch_network import Network, TorchNetwork, build_network
from sunet.inference.classes import class_view, set_class_counts
from sunet.inference.tta import observe_augmented
from sunet.modeling.class_view import ClassView
from sunet.modeling.evidence import Detail, DetectorThresholds
from sunet.modeling.fusion import FUSION_REGISTRY
from sunet.modeling.meta_arch import PanopticRCNN
from sunet.structures.joint_labels import join
from sunet.structures.labels import LabelSpace
from sunet.structures.standard_labels import CITYSCAPES, coco_labels
from sunet.utils.devices import check_device
from sunet.utils.errors import InputError


class TrainedModel:
    """A network, and all that turns its evidence into outputs.

    Attributes:
        labels: the classes in which it reports.
    """

    def __init__(
        self, network: Network, cfg: CfgNode, labels: LabelSpace, view: ClassView | None = None
    ) -> None:
        self.network = network
        self.cfg = cfg
        self.labels = labels
        self.fusion = FUSION_REGISTRY.get(cfg.SUNET.FUSION.NAME)(cfg)
        self._view = view
        heads = cfg.MODEL.ROI_HEADS
        self._detector = DetectorThresholds(
            heads.SCORE_THRESH_TEST, heads.NMS_THRESH_TEST, cfg.TEST.DETECTIONS_PER_IMAGE
        )

    @classmethod
    def snapshot(cls, model: PanopticRCNN, cfg: CfgNode, labels: LabelSpace) -> "TrainedModel":
        """Of a model that goes on training."""
        return cls(TorchNetwork(copy.deepcopy(model)), cfg, labels)

    @classmethod
    def load(
        cls,
        checkpoint: str | PathLike,
        config: str | PathLike | None = None,
        overrides: Sequence[Any] = (),
    ) -> "TrainedModel":
        """Our checkpoints and ONNX files bring their config; weights from elsewhere need one."""
        if str(checkpoint).lower().endswith(".onnx"):
            if config is not None:
                raise InputError(f"{checkpoint}: holds its own config; leave out --config")
            network = OnnxNetwork(checkpoint, overrides)
            return cls(network, network.cfg, network.labels)
        weights = read_weights(checkpoint)
        cfg = weights.config if config is None else get_config(config)
        if cfg is None:
            raise InputError(f"{checkpoint}: holds no config. Name its model with --config")
        apply_overrides(cfg, overrides)
        return cls.from_weights(weights, cfg, overrides[::2])

    @classmethod
    def from_weights(
        cls, weights: Weights, cfg: CfgNode, user_keys: Collection[str] = ()
    ) -> "TrainedModel":
        check_device(cfg.MODEL.DEVICE)
        cfg = cfg.clone()
        if weights.config:
            fill_auto(cfg, config_to_dict(weights.config))
        labels = weights.labels or _labels_of_training_sets(cfg, weights)
        set_class_counts(cfg, labels)
        match_convention(cfg, weights, user_keys, adopt=weights.config is not None)
        with torch.random.fork_rng(devices=[]):  # leave the caller's random stream as it is
            model = build_network(cfg)
        load_exactly(model, weights)
        return cls(TorchNetwork(model, cfg.SUNET.COMPILE), cfg, labels)

    def adapted_to(self, dataset: Dataset) -> "TrainedModel":
        """The same network in a data set's classes, with that set's input and fusion settings."""
        cfg = config_for_set(self.cfg, dataset.name, dataset.kind)
        view = class_view(self.labels, dataset, cfg.SUNET.MERGED_THINGS)
        return TrainedModel(self.network, cfg, dataset.labels, view)

    @torch.no_grad()
    def __call__(self, sample: dict[str, Any], detail: Detail) -> dict[str, Any]:
        """One sample of `PanopticMapper` -> the outputs that `Evidence.decide` describes."""
        if self.cfg.TEST.AUG.ENABLED:
            evidence = observe_augmented(self.network.observe, sample, self.cfg)
        else:
            evidence = self.network.observe(sample["image"])
        evidence = self._view(evidence) if self._view else evidence
        size = sample["height"], sample["width"]
        return evidence.decide(size, detail, self.fusion, self._detector)


def _labels_of_training_sets(cfg: CfgNode, weights: Weights) -> LabelSpace:
    """The classes of weights that do not name theirs. Cityscapes and COCO need not be on disk."""
    if not cfg.DATASETS.TRAIN:
        raise InputError(f"{weights.source}: names no classes. Set DATASETS.TRAIN to its data set")
    spaces = []
    for name in cfg.DATASETS.TRAIN:
        if name.startswith("cityscapes_fine_panoptic_"):
            spaces.append(CITYSCAPES)
        elif name.startswith("coco_2017_"):
            spaces.append(coco_labels())
        else:
            spaces.append(open_dataset(name, read_options(cfg, "train")).labels)
    return join(spaces)
