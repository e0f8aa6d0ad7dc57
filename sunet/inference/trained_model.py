"""A model that is ready to predict, with its config and its classes."""

import copy
import logging
from collections.abc import Collection, Sequence
from os import PathLike
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from sunet.checkpoint.loading import load_exactly, match_convention
from sunet.checkpoint.weights import Weights, read_weights
from sunet.config import apply_overrides, config_for_set, get_config
from sunet.data.catalog import open_dataset
from sunet.data.records import Dataset
from sunet.data.splits import read_options
from sunet.errors import InputError, name_some
from sunet.inference.tta import observe_augmented
from sunet.joint_labels import find_channels, join
from sunet.labels import UNLABELLED, LabelSpace
from sunet.layers.conv import bake_norms
from sunet.modeling.class_view import ClassView
from sunet.modeling.heads.instance import Float32Linear
from sunet.modeling.meta_arch import Detail, Evidence, PanopticRCNN
from sunet.runtime import PRECISIONS, check_device
from sunet.standard_labels import CITYSCAPES, COCO

logger = logging.getLogger(__name__)


class TrainedModel:
    """Owns a network with its norms folded and its weights stored in the precision of its work.

    Attributes:
        labels: the classes in which it reports.
    """

    def __init__(self, network: PanopticRCNN, cfg: CfgNode, labels: LabelSpace) -> None:
        self.cfg = cfg
        self.labels = labels
        self.parameter_count = sum(parameter.numel() for parameter in network.parameters())
        self.network = network.eval()
        self._view, self._fusion = ClassView(), network.fusion
        bake_norms(network)
        for module in network.requires_grad_(False).modules():
            dense = isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)
            if dense and not isinstance(module, Float32Linear):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(PRECISIONS[network.precision])

    @classmethod
    def snapshot(cls, network: PanopticRCNN, cfg: CfgNode, labels: LabelSpace) -> "TrainedModel":
        """Of a network that goes on training."""
        return cls(copy.deepcopy(network), cfg, labels)

    @classmethod
    def load(
        cls,
        checkpoint: str | PathLike,
        config: str | PathLike | None = None,
        overrides: Sequence[Any] = (),
    ) -> "TrainedModel":
        """Our checkpoints bring their config; weights from elsewhere need one."""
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
        labels = weights.labels or _labels_of_training_sets(cfg, weights)
        set_class_counts(cfg, labels)
        match_convention(cfg, weights, user_keys, adopt=weights.config is not None)
        with torch.random.fork_rng(devices=[]):  # leave the caller's random stream as it is
            network = build_network(cfg)
        load_exactly(network, weights)
        return cls(network, cfg, labels)

    def adapted_to(self, dataset: Dataset) -> "TrainedModel":
        """The same network in a data set's classes, with that set's input and fusion settings."""
        adapted = copy.copy(self)
        adapted.cfg, adapted.labels = (
            config_for_set(self.cfg, dataset.name, dataset.kind),
            dataset.labels,
        )
        adapted._view = class_view(self.labels, dataset.labels, dataset.name)
        adapted._fusion = type(self._fusion)(adapted.cfg)
        return adapted

    @torch.inference_mode()
    def __call__(self, sample: dict[str, Any], detail: Detail) -> dict[str, Any]:
        """One sample of `PanopticMapper` -> the outputs that `PanopticRCNN.decide` describes."""

        def observe(image: torch.Tensor) -> Evidence:
            return self.network.observe([{"image": image}], self._view)[0]

        augmented = self.cfg.TEST.AUG.ENABLED
        evidence = (
            observe_augmented(observe, sample, self.cfg) if augmented else observe(sample["image"])
        )
        return self.network.decide(
            evidence, (sample["height"], sample["width"]), detail, self._fusion
        )


def build_network(cfg: CfgNode) -> PanopticRCNN:
    try:
        network = build_model(cfg)
    except InputError:
        raise
    except (KeyError, AssertionError, ValueError) as error:  # how Detectron2 rejects a config
        raise InputError(f"the config's model cannot be built: {error}") from None
    if not isinstance(network, PanopticRCNN):
        kind = cfg.MODEL.META_ARCHITECTURE
        raise InputError(
            f"MODEL.META_ARCHITECTURE is {kind}; our commands run SUNet and EfficientPS"
        )
    return network


def class_view(model: LabelSpace, labels: LabelSpace, dataset_name: str) -> ClassView:
    """Report in a data set's classes, and never predict one that it lacks."""
    if labels == model:
        return ClassView()
    channels = find_channels(model, labels)
    unknown = [c.name for c in labels.categories if c.id not in channels and c != UNLABELLED]
    if not channels.keys() - {UNLABELLED.id}:
        raise InputError(
            f"{dataset_name}: the model knows none of its classes ({name_some(unknown)}). "
            f"It has {name_some(category.name for category in model.categories)}"
        )
    if unknown:
        logger.warning(f"{dataset_name}: the model cannot predict {name_some(unknown)}")
    first_thing = len(model.stuff)
    stuff = [channels.get(category.id, -1) for category in labels.stuff]
    things = [channels.get(c.id, first_thing - 1) - first_thing for c in labels.things]
    return ClassView(stuff, things)


def set_class_counts(cfg: CfgNode, labels: LabelSpace) -> None:
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(labels.things)
    cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = (
        len(labels.stuff) + 1 if cfg.SUNET.MERGED_THINGS else len(labels)
    )


def _labels_of_training_sets(cfg: CfgNode, weights: Weights) -> LabelSpace:
    """The classes of weights that do not name theirs. Cityscapes and COCO need not be on disk."""
    if not cfg.DATASETS.TRAIN:
        raise InputError(f"{weights.source}: names no classes. Set DATASETS.TRAIN to its data set")
    spaces = []
    for name in cfg.DATASETS.TRAIN:
        if name.startswith("cityscapes_fine_panoptic_"):
            spaces.append(CITYSCAPES)
        elif name.startswith("coco_2017_"):
            spaces.append(COCO)
        else:
            spaces.append(open_dataset(name, read_options(cfg, "train")).labels)
    return join(spaces)
