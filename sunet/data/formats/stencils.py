"""The pixels of one shape, in time and memory that follow its box and not the picture's size."""

from collections.abc import Sequence
from typing import IO, Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta
from pycocotools import mask as rle

from sunet.io.pictures import open_image
from sunet.utils.errors import InputError

Size = tuple[int, int]  # height, width
Coordinate = Annotated[float, Meta(ge=-1e7, le=1e7)]  # as files may have it, which rules out NaN

HOLE_OVERLAP = 0.95  # share of a polygon that must lie within another for it to be a hole


class Stencil(NamedTuple):
    """An (h, w) bool mask, and where its corner lies in the picture."""

    top: int
    left: int
    mask: np.ndarray

    def over(self, canvas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A view of the (H, W) `canvas` under the stencil, and the mask's part that is on it."""
        mask = self.mask[max(-self.top, 0) :, max(-self.left, 0) :]
        top, left = max(self.top, 0), max(self.left, 0)
        window = canvas[top : top + mask.shape[0], left : left + mask.shape[1]]
        return window, mask[: window.shape[0], : window.shape[1]]


NOTHING = Stencil(0, 0, np.zeros((0, 0), dtype=bool))


def box_around(points: np.ndarray, size: Size) -> tuple[np.ndarray, Size]:
    """The x and y of the corner, and the size, of the picture's part that holds (N, 2) points."""
    corner = points.min(axis=0).clip(0, size[::-1]).astype(int)
    width, height = (points.max(axis=0) + 2).clip(0, size[::-1]).astype(int) - corner
    return corner, (int(height), int(width))


def trace_polygons(pieces: Sequence[Any], size: Size) -> Stencil:
    """Fill polygons x0, y0, x1, y1, ... as pycocotools does: points are the corners of pixels.

    A piece that lies within another and winds the other way is a hole in it.
    """
    # pycocotools walks along every edge, so a far-off point would take it for ever.
    reach = 4 * max(size)
    rings = [np.array(piece, dtype=float).reshape(-1, 2).clip(-reach, reach) for piece in pieces]
    if len(rings) == 1:
        return _trace_polygon(rings[0], size)
    (left, top), shape = box_around(np.concatenate(rings), size)
    winding = np.zeros(shape, dtype=np.int8)
    for area, ring in sorted(zip(map(_signed_area, rings), rings), key=lambda pair: -abs(pair[0])):
        window, mask = _trace_polygon(ring - (left, top), shape).over(winding)
        sign, under = 1 if area > 0 else -1, window[mask]
        is_hole = np.count_nonzero(under == -sign) > HOLE_OVERLAP * under.size
        window[mask] = 0 if is_hole else sign
    return Stencil(top, left, winding != 0)


def trace_fractions(points: Any, size: Size) -> Stencil:
    """Fill one polygon whose coordinates are shares of the picture's width and height."""
    return trace_polygons([np.reshape(points, (-1, 2)) * size[::-1]], size)


def box_outline(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, x + width, y, x + width, y + height, x, y + height]


def trace_run_lengths(own_size: Size, counts: str | list[int], size: Size) -> Stencil:
    """Decode COCO's RLE: the lengths of alternating runs of 0 and 1, column by column."""
    if own_size != size:
        raise InputError(
            f"a mask's size is {list(own_size)}, but the image's is {list(size)}. "
            "Export both at one size"
        )
    lengths = _decompress(counts.encode()) if isinstance(counts, str) else np.array(counts, int)
    if lengths.min(initial=0) < 0 or lengths.sum() != size[0] * size[1]:
        raise InputError("a mask's RLE is damaged. Export it again")
    runs = np.cumsum(lengths)[: len(lengths) // 2 * 2].reshape(-1, 2)
    runs = runs[runs[:, 0] < runs[:, 1]] - (0, 1)  # the first and last pixel of each run of 1
    if not len(runs):
        return NOTHING
    columns, rows = np.divmod(runs, size[0])
    wraps = (columns[:, 0] < columns[:, 1]).any()
    top, height = (0, size[0]) if wraps else (rows.min(), np.ptp(rows) + 1)
    left, width = columns[0, 0], np.ptp(columns) + 1
    edges = ((columns - left) * height + rows - top + (0, 1)).ravel()
    lengths = np.diff(edges, prepend=0, append=height * width)
    pixels = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    return Stencil(top, left, pixels.reshape(width, height).T)


def read_embedded_mask(png: IO[bytes]) -> np.ndarray:
    """(h, w) bool, from a small picture that is stored within a label file."""
    try:
        with open_image("", png) as image:
            opacity = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
            return np.asarray(opacity or image.convert("L")) > 0
    except InputError:  # without a file of its own, it is told as a fault of the label file
        raise InputError("the picture of a mask is damaged. Export it again") from None


def _decompress(text: bytes) -> np.ndarray:
    """The run lengths of compressed RLE.

    Each character holds five bits of a signed number, lowest first, and a sixth that says whether
    more follow. From the fourth on, a number is the difference from the length two before.
    """
    digits = np.frombuffer(text, dtype=np.uint8).astype(np.int64) - 48
    lasts = np.flatnonzero(digits & 32 == 0)
    if not len(lasts):
        return lasts
    widths = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - widths
    shifts = 5 * (np.arange(lasts[-1] + 1) - np.repeat(firsts, widths))
    numbers = np.add.reduceat((digits[: lasts[-1] + 1] & 31) << shifts, firsts)
    numbers -= (digits[lasts] >> 4 & 1) << 5 * widths
    numbers[1::2], numbers[2::2] = np.cumsum(numbers[1::2]), np.cumsum(numbers[2::2])
    return numbers


def _trace_polygon(points: np.ndarray, size: Size) -> Stencil:
    (left, top), shape = box_around(points, size)
    if not all(shape):
        return NOTHING
    (code,) = rle.frPyObjects([(points - (left, top)).ravel().tolist()], *shape)
    return Stencil(top, left, rle.decode(code).view(bool))


def _signed_area(points: np.ndarray) -> float:
    x, y = points.T
    return float(x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2
