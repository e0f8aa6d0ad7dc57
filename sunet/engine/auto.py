"""Values for the keys in `SUNET.AUTO`, from the training data and the starting weights."""

import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from sunet.checkpoint.weights import Weights
from sunet.config import fill_auto
from sunet.data.records import Dataset
from sunet.data.statistics import TypicalSizes, typical_sizes

logger = logging.getLogger(__name__)

OBJECT_SIDE = 36  # pictures are enlarged until the median object is this large ...
MOST_ZOOM = 1.5  # ... but by no more than this
MOST_PIXELS = 2**20  # of the network's input
SCALE_JITTER = (0.7, 1.2)  # of training sizes around the test size
CROP_PIXELS = 352 * 640
WIDEST_CROP = 640 / 352
SPECK_SHARE, SPECK_PIXELS = 0.005, 2048  # stuff that is larger than either is never dropped
EPOCHS = 40
STEP_LIMITS = (1000, 90_000)

GAIN = "SUNET.BLOCK.GAIN"
# Each width, and a tensor that has it as its length.
WIDTHS = {
    "MODEL.FPN.OUT_CHANNELS": "backbone.fpn_lateral2.weight",
    "MODEL.ROI_BOX_HEAD.FC_DIM": "roi_heads.box_head.fc1.weight",
    "MODEL.ROI_MASK_HEAD.CONV_DIM": "roi_heads.mask_head.deconv.bias",
}


def choose_settings(cfg: CfgNode, datasets: Sequence[Dataset], weights: Weights | None) -> None:
    """Fill in the config and say what was chosen. Afterwards `SUNET.AUTO` is empty."""
    needs_data = set(cfg.SUNET.AUTO) - {*WIDTHS, GAIN}
    sources = {
        "the data": _data_settings(cfg, datasets) if needs_data else {},
        "the weights": _layer_settings(weights) if weights else {},
    }
    for source, values in sources.items():
        if chosen := fill_auto(cfg, values):
            listed = ", ".join(f"{key} {value!r}" for key, value in chosen.items())
            logger.info(f"Chosen from {source}: {listed}")
    cfg.SUNET.AUTO = []


def _data_settings(cfg: CfgNode, datasets: Sequence[Dataset]) -> dict[str, Any]:
    sizes, images = typical_sizes(datasets), sum(len(dataset.records) for dataset in datasets)
    steps = round(EPOCHS * images / max(cfg.SOLVER.IMS_PER_BATCH, 1), -2)
    speck = min(int(SPECK_SHARE * sizes.short_side * sizes.long_side), SPECK_PIXELS)
    short_side = _test_size(cfg, sizes)
    shape = math.sqrt(np.clip(sizes.width_to_height, 1 / WIDEST_CROP, WIDEST_CROP))
    crop_side = math.sqrt(CROP_PIXELS)
    return {
        "INPUT.MIN_SIZE_TEST": short_side,
        "INPUT.MIN_SIZE_TRAIN": [math.ceil(factor * short_side) for factor in SCALE_JITTER],
        "INPUT.CROP.SIZE": [32 * round(crop_side * side / 32) for side in (1 / shape, shape)],
        "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": min(sizes.small_stuff_area, speck),
        "SOLVER.MAX_ITER": int(np.clip(steps, *STEP_LIMITS)),
    }


def _test_size(cfg: CfgNode, sizes: TypicalSizes) -> int:
    """The short side. Training and test sizes belong together, so one that is set leads."""
    if "INPUT.MIN_SIZE_TEST" not in cfg.SUNET.AUTO:
        return cfg.INPUT.MIN_SIZE_TEST or round(sizes.short_side)
    if "INPUT.MIN_SIZE_TRAIN" not in cfg.SUNET.AUTO:
        return round(statistics.fmean(cfg.INPUT.MIN_SIZE_TRAIN))
    wanted = np.clip(OBJECT_SIDE / sizes.object_side, 1, MOST_ZOOM)
    affordable = math.sqrt(MOST_PIXELS / (sizes.short_side * sizes.long_side))
    allowed = (cfg.SUNET.INPUT.MAX_SIDE or math.inf) / sizes.long_side
    return round(min(float(wanted), affordable, allowed) * sizes.short_side)


def _layer_settings(weights: Weights) -> dict[str, Any]:
    """What lets a trained detector's neck and heads be loaded. An ImageNet network has none."""
    tensors = weights.tensors
    settings = {key: len(tensors[name]) for key, name in WIDTHS.items() if name in tensors}
    if any(name.endswith(".activation.score.weight") for name in tensors):
        settings[GAIN] = any(name.endswith(".activation.gain") for name in tensors)
    return settings
