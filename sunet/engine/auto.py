"""The values that the training data suggests for the keys in `SUNET.AUTO`."""

import math
import statistics
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from sunet.data.splits import Splits
from sunet.data.statistics import Statistics, measure

OBJECT_SIDE = 36  # Pictures are enlarged until the median object is this large.
SMALLEST_DETAIL = 20  # Pictures are tiled rather than shrunk until a common class is smaller.
MOST_PIXELS = 2**20  # of the network's input, without tiles
SCALE_JITTER = (0.7, 1.2)  # of training sizes around the test size
CROP_PIXELS = 352 * 640
WIDEST_CROP = 640 / 352
SPECK_SHARE, SPECK_PIXELS = 0.005, 2048  # Stuff that is larger than either is never dropped.
# With this many classes, and so few images for each, the fitted classifier gets more weight. It
# knows the rare classes better than the trained layers do, but its outlines are coarse.
MANY_CLASSES, FEW_IMAGES, RARE_CLASS_WEIGHT = 40, 10, 1.5
EPOCHS = 40
STEP_LIMITS = (1000, 90_000)
MOST_REGIONS = 512  # that the ROI heads train on, in a crop
# Crops of more objects than this lack no examples, and patches would only cut objects into pieces.
CROWD = 32
VALIDATION_SHARE, MOST_VALIDATIONS = 0.1, 10  # of a run's time, and in a run
STEP_PASSES = 3  # A training step costs about this many predictions of its crops.
VALIDATION_OVERHEAD = 3  # Copying and saving the model costs about this many steps.
# These are the keys that the data has a say in, or their beginnings.
KEYS = (
    *("INPUT.MIN_SIZE_", "INPUT.CROP.", "SUNET.INPUT.", "MODEL.PANOPTIC_FPN."),
    *("MODEL.ROI_HEADS.", "SOLVER.MAX_ITER", "TEST."),
)


def settings_from_data(cfg: CfgNode, data: Splits) -> dict[str, Any]:
    """The papers' configs leave nothing to the data, and then none of it is read."""
    if not any(key.startswith(KEYS) for key in cfg.SUNET.AUTO):
        return {}
    found, images = measure(data.train), sum(len(dataset.records) for dataset in data.train)
    steps = round(EPOCHS * images / max(cfg.SOLVER.IMS_PER_BATCH, 1), -2)
    steps = int(np.clip(steps, *STEP_LIMITS))
    steps = steps if "SOLVER.MAX_ITER" in cfg.SUNET.AUTO else cfg.SOLVER.MAX_ITER
    short_side = _test_size(cfg, found)
    zoom = short_side / found.short_side
    pixels = zoom**2 * found.short_side * found.long_side
    speck = min(int(SPECK_SHARE * found.short_side * found.long_side), SPECK_PIXELS)
    widest = WIDEST_CROP if found.has_up else 1  # A square crop is the same when it is turned.
    shape = math.sqrt(np.clip(found.width_to_height, 1 / widest, widest))
    classes = len(data.labels)
    has_rare_classes = classes >= MANY_CLASSES and images < FEW_IMAGES * classes
    crop_side = math.sqrt(CROP_PIXELS)
    return {
        "INPUT.MIN_SIZE_TEST": short_side,
        "INPUT.MIN_SIZE_TRAIN": [math.ceil(factor * short_side) for factor in SCALE_JITTER],
        "INPUT.CROP.SIZE": [32 * round(crop_side * side / 32) for side in (1 / shape, shape)],
        "SUNET.INPUT.SAME_SCALE": found.larger_is_wider or pixels > 1.1 * MOST_PIXELS,
        "SUNET.INPUT.AUGMENTATIONS": [] if found.has_up else ["turns", "color"],
        "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": min(found.small_stuff_area, speck),
        "SUNET.DIRECT_WEIGHT": RARE_CLASS_WEIGHT if has_rare_classes else 1.0,
        "SOLVER.MAX_ITER": steps,
        "TEST.EVAL_PERIOD": _validation_period(cfg, data, steps, pixels),
        **_settings_for_crowds(cfg, found, zoom, pixels),
    }


def _test_size(cfg: CfgNode, found: Statistics) -> int:
    """The short side. Training and test sizes belong together, so one that is set leads."""
    if "INPUT.MIN_SIZE_TEST" not in cfg.SUNET.AUTO:
        return cfg.INPUT.MIN_SIZE_TEST or round(found.short_side)
    if "INPUT.MIN_SIZE_TRAIN" not in cfg.SUNET.AUTO:
        return round(statistics.fmean(cfg.INPUT.MIN_SIZE_TRAIN))
    # A picture that would not even fill a crop is cheap, and may be enlarged twice over.
    filling = 1.1 * math.sqrt(CROP_PIXELS / (found.short_side * found.long_side))
    most_zoom = np.clip(filling, cfg.SUNET.INPUT.MOST_ZOOM, cfg.SUNET.INPUT.MOST_ZOOM**2)
    wanted = float(np.clip(OBJECT_SIDE / found.object_side, 1, most_zoom))
    affordable = math.sqrt(MOST_PIXELS / (found.short_side * found.long_side))
    zoom = min(wanted, affordable)
    if affordable < 1 and affordable * found.detail < SMALLEST_DETAIL:
        zoom = min(OBJECT_SIDE / found.detail, wanted)
    allowed = (cfg.SUNET.INPUT.MAX_SIDE or math.inf) / found.long_side
    return round(min(zoom, allowed) * found.short_side)


def _settings_for_crowds(
    cfg: CfgNode, found: Statistics, zoom: float, pixels: float
) -> dict[str, int]:
    """The recipe's own values, changed where the pictures have more objects than they allow for."""
    in_crop = found.objects_per_pixel / zoom**2 * min(pixels, CROP_PIXELS)
    regions = min(2 ** math.ceil(math.log2(max(4 * in_crop, 1))), MOST_REGIONS)
    return {
        "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": max(
            cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE, regions
        ),
        "TEST.DETECTIONS_PER_IMAGE": max(cfg.TEST.DETECTIONS_PER_IMAGE, found.most_objects),
        "SUNET.INPUT.PATCHES": cfg.SUNET.INPUT.PATCHES if in_crop <= CROWD else 0,
    }


def _validation_period(cfg: CfgNode, data: Splits, steps: int, picture_pixels: float) -> int:
    """The steps between validations. Costs are reckoned in pixels, not timed, so runs repeat."""
    crop = cfg.INPUT.CROP
    crop_pixels = math.prod(crop.SIZE) if crop.ENABLED and crop.TYPE == "absolute" else math.inf
    step = STEP_PASSES * cfg.SOLVER.IMS_PER_BATCH * min(picture_pixels, crop_pixels)
    images = sum(len(dataset.records) for dataset in data.validation)
    cost = images * picture_pixels / step + VALIDATION_OVERHEAD  # in steps
    validations = min(int(VALIDATION_SHARE * steps / cost) + 1, MOST_VALIDATIONS)
    return math.ceil(steps / validations) if validations > 1 else 0
