"""Bringing 16-bit and floating-point pixels down to the 8 bits that networks and screens take."""

import math

import numpy as np

TAIL = 0.1  # percent of the values at each end that are taken for outliers
SAMPLE = 1_000_000  # values from which the range is estimated
FEWEST_LEVELS = 8  # fewer distinct values may lie on an even grid by chance
STRIP = 256  # rows converted at a time, so that no floating-point copy of the picture is made

# What white becomes when an 8-bit picture is stored more deeply, by shifting or by scaling.
INTEGER_WHITES = [white for bits in (16, 14, 12, 10) for white in (255 << (bits - 8), 2**bits - 1)]


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """(H, W, C) numbers -> (H, W, C) uint8. NaN is black.

    An 8-bit picture that was only stored more deeply gets its own values back. Any other is
    stretched between its low and high percentiles, with one range for all bands to keep colours.
    """
    if values.dtype == np.uint8:
        return values
    step = math.isqrt(values.size // SAMPLE) + 1
    sample = values[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    result = np.zeros(values.shape, dtype=np.uint8)
    if not sample.size:
        return result
    white = _white_of_eight_bits(np.unique(sample), values.dtype)
    low, high = (0, white) if white else _range(sample)
    for top in range(0, len(values), STRIP):
        strip = np.nan_to_num(values[top : top + STRIP].astype(np.float64), nan=low)
        result[top : top + STRIP] = np.rint((strip.clip(low, high) - low) * (255 / (high - low)))
    return result


def _white_of_eight_bits(levels: np.ndarray, dtype: np.dtype) -> float | None:
    """The value of white, if the sorted distinct `levels` all lie on a grid of 256 even steps."""
    if len(levels) < FEWEST_LEVELS or levels[0] < 0:
        return None
    # A camera's 16-bit values may stay under 256 too, so only wider types are taken as they are.
    whites = [255] * (dtype.itemsize > 2) + [1] * (dtype.kind == "f") + INTEGER_WHITES
    for white in whites:
        steps = levels * (255 / white)
        nearest = np.rint(steps)
        tolerance = 0.99 * 255 / white if white > 255 else 0.001  # whole numbers were rounded
        on_grid = nearest[-1] <= 255 and np.abs(steps - nearest).max() <= tolerance
        if on_grid and np.diff(nearest).min() == 1:
            return white
    return None


def _range(sample: np.ndarray) -> tuple[float, float]:
    """The values that become black and white."""
    low = np.percentile(sample, TAIL, method="higher")
    high = np.percentile(sample, 100 - TAIL, method="lower")
    if low >= high:  # all that there is to see lies in the tails
        low, high = sample.min(), sample.max()
    return (low, high) if low < high else (0, max(high, 1))
