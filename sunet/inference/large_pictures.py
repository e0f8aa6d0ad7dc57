"""Pictures that cannot simply be resized for the network: finding their scale, and tiling them."""

import functools
import logging
import math
import statistics
from collections.abc import Callable, Iterator

import numpy as np
from detectron2.config import CfgNode

from sunet.data.resizing import is_far_larger, needs_tiles, usual_zoom
from sunet.data.statistics import outline_density
from sunet.inference.tiles import Output, predict_in_tiles
from sunet.modeling.semantic_logits import SemanticLogits

logger = logging.getLogger(__name__)

# These run the network on an (H, W, 3) picture, which they resize by a factor.
Predict = Callable[[np.ndarray, float], Output]
Look = Callable[[np.ndarray, float], SemanticLogits]

SAMPLES = 3  # At most this many windows are looked at, at each scale that is tried.
CLEAR_DOUBT = 0.08
LEAST_DOUBT = 0.02  # Less doubt than this says only that a window is empty.
CROWD_OUTLINES = 0.5  # A far sharper picture has less than this share of training's outlines.


def find_scale(look: Look, picture: np.ndarray, cfg: CfgNode) -> float:
    """The factor that makes the picture as sharp as those of training."""
    height, width = picture.shape[:2]
    if cfg.SUNET.INPUT.SCALE or not is_far_larger(cfg, height, width):
        return cfg.SUNET.INPUT.SCALE or 1.0
    scale = _choose_scale(look, picture, cfg)
    kind = "a wider view than" if scale == 1 else f"{1 / scale:.1f} times as sharp as"
    logger.info(
        f"A {width}×{height} picture is taken to be {kind} those of training (--scale {scale:.2g})"
    )
    return scale


def predict_large(predict: Predict, picture: np.ndarray, scale: float, cfg: CfgNode) -> Output:
    """The output for a picture at that scale, in tiles if it is still large."""
    height, width = picture.shape[:2]
    zoom = scale * usual_zoom(cfg)
    if not needs_tiles(cfg, zoom * height, zoom * width):
        return predict(picture, zoom)
    side = max(round(cfg.SUNET.INPUT.TILE / zoom), 1)
    return predict_in_tiles(lambda window: predict(picture[window], zoom), (height, width), side)


def _choose_scale(look: Look, picture: np.ndarray, cfg: CfgNode) -> float:
    """1 for a wider view, or the scale that makes a sharper picture as small as those of training.

    Both are tried on a sample. At the right one the model is in little doubt, and it finds about as
    many outlines in a pixel as the training labels had.
    """
    ours, zoom = cfg.SUNET.INPUT, usual_zoom(cfg)
    typical = np.array(ours.TRAINED_ON[0])
    sample_size = np.clip(zoom * typical, ours.TILE / 2, ours.TILE)  # in the network's pixels

    @functools.cache
    def measure(scale: float) -> tuple[float, float]:
        """The doubt, and the outlines as a multiple of those of training."""
        size = (sample_size / (scale * zoom)).round().astype(int).tolist()
        doubts, outlines = [], []
        for top, bottom, left, right in dict.fromkeys(_sample_windows(picture.shape[:2], size)):
            semantic = look(picture[top:bottom, left:right], scale * zoom)
            certainty, classes = semantic.probabilities.max(dim=0)
            doubts.append(1 - float(certainty.mean()))
            outlines.append(outline_density(classes.cpu().numpy()) / semantic.stride * zoom)
        multiple = statistics.fmean(outlines) / ours.OUTLINES if ours.OUTLINES else 1
        return statistics.fmean(doubts), multiple

    def strangeness(scale: float) -> float:
        doubt, outlines = measure(scale)
        return math.log(max(doubt, LEAST_DOUBT)) + abs(math.log(outlines + 0.01))

    # Where training kept one scale, many outlines are a crowd, which shrinking would wipe out.
    if ours.SAME_SCALE and measure(1.0)[1] > CROWD_OUTLINES:
        return 1.0
    # Most large pictures are sharper ones, which need no second look if the first is clear.
    shrunk = math.sqrt(typical.prod() / math.prod(picture.shape[:2]))
    first = strangeness(shrunk)
    return shrunk if first < math.log(CLEAR_DOUBT) or first <= strangeness(1.0) else 1.0


def _sample_windows(shape: tuple[int, ...], size: list[int]) -> Iterator[tuple[int, ...]]:
    """Top, bottom, left and right of windows of at most `size`, along the picture's diagonal."""
    for n in range(SAMPLES):
        share = (n + 0.5) / SAMPLES
        top, left = (round(share * max(room - side, 0)) for room, side in zip(shape, size))
        yield top, top + size[0], left, left + size[1]
