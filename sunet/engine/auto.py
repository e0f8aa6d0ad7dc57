"""The values that the training data suggests for the keys in `SUNET.AUTO`."""

import math
import statistics
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from sunet.data.splits import Splits
from sunet.data.statistics import TypicalSizes, typical_sizes

OBJECT_SIDE = 36  # Pictures are enlarged until the median object is this large.
MOST_PIXELS = 2**20  # of the network's input
SCALE_JITTER = (0.7, 1.2)  # of training sizes around the test size
CROP_PIXELS = 352 * 640
WIDEST_CROP = 640 / 352
SPECK_SHARE, SPECK_PIXELS = 0.005, 2048  # stuff that is larger than either is never dropped
EPOCHS = 40
STEP_LIMITS = (1000, 90_000)
VALIDATION_SHARE, MOST_VALIDATIONS = 0.1, 10  # of a run's time, and in a run
STEP_PASSES = 3  # A training step costs about this many predictions of its crops.
VALIDATION_OVERHEAD = 3  # Copying and saving the model costs about this many steps.
KEYS = (
    "INPUT.MIN_SIZE_TEST",
    "INPUT.MIN_SIZE_TRAIN",
    "INPUT.CROP.SIZE",
    "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT",
    "SOLVER.MAX_ITER",
    "TEST.EVAL_PERIOD",
)


def settings_from_data(cfg: CfgNode, data: Splits) -> dict[str, Any]:
    """The papers' configs leave nothing to the data, and then none of it is read."""
    if not any(key in cfg.SUNET.AUTO for key in KEYS):
        return {}
    sizes, images = typical_sizes(data.train), sum(len(dataset.records) for dataset in data.train)
    steps = round(EPOCHS * images / max(cfg.SOLVER.IMS_PER_BATCH, 1), -2)
    steps = int(np.clip(steps, *STEP_LIMITS))
    steps = steps if "SOLVER.MAX_ITER" in cfg.SUNET.AUTO else cfg.SOLVER.MAX_ITER
    speck = min(int(SPECK_SHARE * sizes.short_side * sizes.long_side), SPECK_PIXELS)
    short_side = _test_size(cfg, sizes)
    shape = math.sqrt(np.clip(sizes.width_to_height, 1 / WIDEST_CROP, WIDEST_CROP))
    pixels = short_side**2 * sizes.long_side / sizes.short_side
    crop_side = math.sqrt(CROP_PIXELS)
    return {
        "INPUT.MIN_SIZE_TEST": short_side,
        "INPUT.MIN_SIZE_TRAIN": [math.ceil(factor * short_side) for factor in SCALE_JITTER],
        "INPUT.CROP.SIZE": [32 * round(crop_side * side / 32) for side in (1 / shape, shape)],
        "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": min(sizes.small_stuff_area, speck),
        "SOLVER.MAX_ITER": steps,
        "TEST.EVAL_PERIOD": _validation_period(cfg, data, steps, pixels),
    }


def _test_size(cfg: CfgNode, sizes: TypicalSizes) -> int:
    """The short side. Training and test sizes belong together, so one that is set leads."""
    if "INPUT.MIN_SIZE_TEST" not in cfg.SUNET.AUTO:
        return cfg.INPUT.MIN_SIZE_TEST or round(sizes.short_side)
    if "INPUT.MIN_SIZE_TRAIN" not in cfg.SUNET.AUTO:
        return round(statistics.fmean(cfg.INPUT.MIN_SIZE_TRAIN))
    wanted = np.clip(OBJECT_SIDE / sizes.object_side, 1, cfg.SUNET.INPUT.MOST_ZOOM)
    affordable = math.sqrt(MOST_PIXELS / (sizes.short_side * sizes.long_side))
    allowed = (cfg.SUNET.INPUT.MAX_SIDE or math.inf) / sizes.long_side
    return round(min(float(wanted), affordable, allowed) * sizes.short_side)


def _validation_period(cfg: CfgNode, data: Splits, steps: int, picture_pixels: float) -> int:
    """As often as a tenth of the run's time allows, going by pixels so that every run is alike."""
    crop = cfg.INPUT.CROP
    crop_pixels = math.prod(crop.SIZE) if crop.ENABLED and crop.TYPE == "absolute" else math.inf
    step = STEP_PASSES * cfg.SOLVER.IMS_PER_BATCH * min(picture_pixels, crop_pixels)
    images = sum(len(dataset.records) for dataset in data.validation)
    cost = images * picture_pixels / step + VALIDATION_OVERHEAD  # in steps
    validations = min(int(VALIDATION_SHARE * steps / cost) + 1, MOST_VALIDATIONS)
    return math.ceil(steps / validations) if validations > 1 else 0
