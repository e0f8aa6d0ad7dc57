"""What a config takes from the weights that it is used with."""

import logging
from os import PathLike
from typing import Any

from detectron2.config import CfgNode

from sunet.checkpoint.conventions import Convention
from sunet.checkpoint.parts import check_parts
from sunet.checkpoint.weights import Weights, read_weights
from sunet.config import ConfigSource, Overrides, config_to_dict, get_config, resolve
from sunet.data.catalog import open_dataset
from sunet.data.splits import read_options
from sunet.modeling.pyramids import uses_timm
from sunet.structures.joint_labels import join
from sunet.structures.labels import LabelSpace
from sunet.structures.numbering import Numbering
from sunet.structures.standard_labels import CITYSCAPES, coco_labels
from sunet.utils.devices import check_device
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)

# Each width, and a tensor that has it as its length.
WIDTHS = {
    "MODEL.FPN.OUT_CHANNELS": "backbone.fpn_lateral2.weight",
    "MODEL.ROI_BOX_HEAD.FC_DIM": "roi_heads.box_head.fc1.weight",
    "MODEL.ROI_MASK_HEAD.CONV_DIM": "roi_heads.mask_head.deconv.bias",
}


def load_for_inference(
    model: str | PathLike | Weights, config: ConfigSource | None = None, overrides: Overrides = ()
) -> tuple[Weights, CfgNode, LabelSpace]:
    """The weights, their resolved config and their classes. Our own files need no `config`."""
    weights = model if isinstance(model, Weights) else read_weights(model)
    cfg = get_config(config or own_config(weights, "panoptic_fpn_R50_coco"), overrides)
    check_device(cfg.MODEL.DEVICE)
    trained_with = config_to_dict(weights.config) if weights.config else {}
    resolve(cfg, {"the weights": settings_from_weights(weights, cfg) | trained_with})
    if weights.config and not cfg.SUNET.INPUT.TRAINED_ON:
        for key in ("TRAINED_ON", "OUTLINES"):
            cfg.SUNET.INPUT[key] = weights.config.SUNET.INPUT[key]
    check_compatible(weights, cfg)
    labels = weights.labels or _labels_of_training_sets(cfg, weights)
    set_class_counts(cfg, labels)
    return weights, cfg, labels


def own_config(weights: Weights, for_the_zoo: str) -> ConfigSource:
    """The config in one of our files, or the shipped one for the model zoo's Panoptic FPN."""
    if weights.config:
        return weights.config
    if weights.labels and "sem_seg_head.predictor.weight" in weights.tensors:
        return for_the_zoo
    raise InputError(f"{weights.source}: holds no config. Name its model with --config")


def settings_from_weights(weights: Weights, cfg: CfgNode) -> dict[str, Any]:
    """The input that the weights expect, and the sizes of those layers that they have."""
    tensors = weights.tensors
    settings: dict[str, Any] = {
        key: len(tensors[name]) for key, name in WIDTHS.items() if name in tensors
    }
    if any(name.endswith(".activation.score.weight") for name in tensors):
        settings["SUNET.BLOCK.GAIN"] = any(name.endswith(".activation.gain") for name in tensors)
    if weights.classifier and weights.source.startswith("timm/") and weights.convention:
        settings |= dict.fromkeys(("MODEL.WEIGHTS", "SUNET.BACKBONE.NAME"), weights.source)
    elif weights.config and uses_timm(weights.config):
        settings["SUNET.BACKBONE.NAME"] = weights.config.SUNET.BACKBONE.NAME
    return settings | _other_convention(weights, cfg)


def check_compatible(weights: Weights, cfg: CfgNode) -> None:
    """Refuse a resolved config whose input or parts are not those that the weights need."""
    if weights.description:
        check_parts(weights.source, cfg, weights.description.parts)
    if differences := _other_convention(weights, cfg):
        settings = ", ".join(f"{key} {value}" for key, value in differences.items())
        if weights.convention:
            raise InputError(
                f"{weights.source}: these weights need {settings}, but the config differs"
            )
        # The user's word goes before a guess.
        logger.warning(
            f"{weights.source}: these weights seem to need {settings}; the config differs"
        )


def set_class_counts(cfg: CfgNode, labels: LabelSpace) -> None:
    numbering = Numbering.of(labels, cfg.SUNET.MERGED_THINGS)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = numbering.num_things
    cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = numbering.num_channels


def _other_convention(weights: Weights, cfg: CfgNode) -> dict[str, Any]:
    expected = weights.convention or Convention.guess(weights.tensors)
    return expected.differences(Convention.of(cfg)) if expected else {}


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
