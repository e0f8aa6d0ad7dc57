"""Pictures that cannot simply be resized for the network: finding their scale, and tiling them."""

import functools
import logging
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from sunet.data.resizing import is_far_larger, needs_tiles, scaled, usual_zoom
from sunet.inference.tiles import Output, predict_in_tiles

logger = logging.getLogger(__name__)

# It runs the network on an (H, W, 3) picture that it resizes by a factor, at a level of detail.
Predict = Callable[[np.ndarray, float, Any], Output]

SAMPLES = 2  # This many windows are predicted at each scale that is tried.
CLEAR_LEAD = 0.05  # in confidence, which runs from 0 to 1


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
    """The scale at which the model is surest of itself, on a sample of the picture.

    The least that is tried makes the picture as small as a training picture, and the most is 1.
    """
    typical, tile, zoom = cfg.SUNET.INPUT.TRAINED_ON[0], cfg.SUNET.INPUT.TILE, usual_zoom(cfg)
    least = math.sqrt(math.prod(typical) / math.prod(picture.shape[:2]))
    scales = np.geomspace(least, 1, max(round(-math.log2(least)), 1) + 1).tolist()
    sample_size = np.clip(zoom * np.array(typical), tile / 2, tile)  # in the network's pixels

    @functools.cache
    def confidence(scale: float) -> float:
        size = (sample_size / (scale * zoom)).round().astype(int).tolist()
        windows = dict.fromkeys(_sample_windows(picture.shape[:2], size))
        parts = (picture[top:bottom, left:right] for top, bottom, left, right in windows)
        resized = (scaled(part, scale * zoom).apply_image(part) for part in parts)
        return statistics.fmean(predict(part, 1.0, "panoptic")["confidence"] for part in resized)

    # Most large pictures are sharper ones, which need not pay for the scales in between.
    is_clear = confidence(least) > confidence(1.0) + CLEAR_LEAD
    return least if is_clear else max(scales, key=confidence)


def _sample_windows(shape: tuple[int, ...], size: list[int]) -> Iterator[tuple[int, ...]]:
    """Top, bottom, left and right of windows of at most `size`, along the picture's diagonal."""
    for n in range(SAMPLES):
        share = (n + 0.5) / SAMPLES
        top, left = (round(share * max(room - side, 0)) for room, side in zip(shape, size))
        yield top, top + size[0], left, left + size[1]
