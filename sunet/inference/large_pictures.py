"""Pictures that cannot simply be resized for the network: finding their scale, and tiling them."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from sunet.data.resizing import is_far_larger, needs_tiles, usual_zoom
from sunet.inference.tiles import Output, predict_in_tiles
from sunet.structures.box_masks import Window

logger = logging.getLogger(__name__)

# It runs the network on an (H, W, 3) picture that it resizes by a factor, at a level of detail.
Predict = Callable[[np.ndarray, float, Any], Output]

SAMPLES = 3  # windows that are predicted at each scale that is tried


def predict_large(predict: Predict, picture: np.ndarray, cfg: CfgNode, detail: Any) -> Output:
    """The output for a picture at its scale, which is found out unless the config gives it."""
    height, width = picture.shape[:2]
    scale = cfg.SUNET.INPUT.SCALE or 1.0
    if not cfg.SUNET.INPUT.SCALE and is_far_larger(cfg, height, width):
        scale = choose_scale(predict, picture, cfg)
        kind = "a wider view than" if scale == 1 else f"{1 / scale:.1f} times as sharp as"
        logger.info(
            f"A {width}×{height} picture is taken to be {kind} those of training "
            f"(--scale {scale:.2g})"
        )
    zoom = scale * usual_zoom(cfg)
    if not needs_tiles(cfg, zoom * height, zoom * width):
        return predict(picture, zoom, detail)
    side = max(round(cfg.SUNET.INPUT.TILE / zoom), 1)
    return predict_in_tiles(
        lambda window: predict(picture[window], zoom, detail), (height, width), side
    )


def choose_scale(predict: Predict, picture: np.ndarray, cfg: CfgNode) -> float:
    """Of the scales from that of the whole picture up to 1, the one that the model does best at."""
    typical = cfg.SUNET.INPUT.TRAINED_ON[0]
    whole = math.sqrt(math.prod(typical) / math.prod(picture.shape[:2]))
    scales = np.geomspace(whole, 1, max(round(-math.log2(whole)), 1) + 1).tolist()

    def fitness(scale: float) -> float:
        size = [round(side / scale) for side in typical]
        windows = _sample_windows(picture, size, 1 if scale == whole else SAMPLES)
        zoom = scale * usual_zoom(cfg)
        return _fitness([predict(picture[window], zoom, "panoptic") for window in windows])

    return max(scales, key=fitness)


def _fitness(outputs: list[Output]) -> float:
    return float(np.mean([output["confidence"] for output in outputs]))


def _sample_windows(picture: np.ndarray, size: list[int], count: int) -> Iterator[Window]:
    """Windows of at most `size` along the picture's diagonal."""
    for n in range(count):
        share = (n + 1) / (count + 1)
        top, left = (round(share * max(room - side, 0)) for room, side in zip(picture.shape, size))
        yield slice(top, top + size[0]), slice(left, left + size[1])
