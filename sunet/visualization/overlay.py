"""Segments and their classes in, a picture out."""

import functools
import importlib.util
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sunet.structures.labels import Color, LabelSpace
from sunet.structures.runs import Runs
from sunet.structures.segments import BACKGROUND, Panoptic, Segment

OPACITY = 0.55
BACKGROUND_COLOR = (128, 128, 128)
BAND_PIXELS = 4_000_000  # A larger picture is drawn in bands, which need little memory.
FONT_SIZES = 10, 48
SMALL_IN_TAGS = 3  # A segment is small if this many copies of its name would cover it.


def draw_overlay(picture: np.ndarray, panoptic: Panoptic, labels: LabelSpace) -> np.ndarray:
    """(H, W, 3) RGB with each class in its own colour, outlines and names.

    Void is darkened, and the background of true labels is greyed.
    """
    colors = {segment.id: labels.by_id[segment.category].color for segment in panoptic.segments}
    colors[BACKGROUND] = BACKGROUND_COLOR
    height, width = panoptic.ids.shape
    thickness, rows = _line_thickness(panoptic), max(BAND_PIXELS // width, 1)
    canvas = np.empty((height, width, 3), np.uint8)
    for top in range(0, height, rows):
        band, margin = np.s_[top : top + rows], min(thickness, top)
        runs = panoptic.runs if rows >= height else Runs(panoptic.ids[band])
        canvas[band] = _tint(picture[band], runs, colors)
        edges = _edges(panoptic.ids[top - margin : top + rows + thickness])
        if thickness > 1:
            edges = cv2.dilate(edges, np.ones((thickness, thickness), np.uint8))
        canvas[band].reshape(-1, 3)[np.flatnonzero(edges[margin : margin + rows])] = 255
    _write_names(canvas, panoptic)
    return canvas


def side_by_side(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Pictures of one height in a row, with a white gap between them."""
    gap = np.full((len(pictures[0]), 6, 3), 255, np.uint8)
    return np.hstack([part for picture in pictures for part in (gap, picture)][1:])


def _tint(picture: np.ndarray, runs: Runs, colors: dict[int, Color]) -> np.ndarray:
    """Blend a colour into each segment, by id. Segments without one get black."""
    packed = [int.from_bytes(bytes(colors.get(id, ())), "little") for id in runs.ids.tolist()]
    paint = runs.paint(np.array(packed, "<u4")).view(np.uint8).reshape(*runs.shape, 4)
    return cv2.addWeighted(
        picture, 1 - OPACITY, cv2.cvtColor(paint, cv2.COLOR_RGBA2RGB), OPACITY, 0
    )


def _line_thickness(panoptic: Panoptic) -> int:
    """Lines grow with the picture, but stay thin beside its typical object."""
    areas = [segment.area for segment in panoptic.segments if segment.isthing]
    typical = statistics.median(areas) if areas else math.inf
    return int(min(min(panoptic.ids.shape) / 900, typical**0.5 / 30)) + 1


def _edges(ids: np.ndarray) -> np.ndarray:
    """(H, W) uint8, 1 where a pixel's id differs from that above it or to its left."""
    edges = np.zeros(ids.shape, dtype=bool)
    np.not_equal(ids[1:], ids[:-1], out=edges[1:])
    edges[:, 1:] |= ids[:, 1:] != ids[:, :-1]
    return edges.view(np.uint8)


def _write_names(canvas: np.ndarray, panoptic: Panoptic) -> None:
    """Name the segments, things first, wherever that hides no small object and no other name."""
    height, width = panoptic.ids.shape
    size = int(np.clip(round((height * width) ** 0.5 / 65), *FONT_SIZES))
    step = size // 4  # Places are sought on a grid of cells of this side.
    coarse = panoptic.ids[::step, ::step]
    depth = cv2.distanceTransform(np.pad(1 - _edges(coarse), 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    taken = np.zeros(coarse.shape, dtype=bool)

    def cells(x0: int, y0: int, x1: int, y1: int) -> tuple[slice, slice]:
        return np.s_[y0 // step : -(-y1 // step), x0 // step : -(-x1 // step)]

    def centres(segment: Segment, tag_height: int) -> Iterator[tuple[int, int]]:
        """Above or below a small object, and on the deepest free point of any other segment."""
        x0, y0, x1, y1 = segment.box
        if segment.id in small:
            gap = step + tag_height // 2 + 1
            for edge, y in ((y0, y0 - gap), (y1 - 1, y1 + gap)):
                columns = np.flatnonzero(panoptic.ids[edge, x0:x1] == segment.id)
                yield x0 + columns[len(columns) // 2], y
            return
        box = cells(*segment.box)
        free = np.where((coarse[box] == segment.id) & ~taken[box], depth[box], -1)
        if free.max() >= 0:
            row, column = np.unravel_index(free.argmax(), free.shape)
            yield (box[1].start + column) * step, (box[0].start + row) * step

    tags = {s.id: _tag(_caption(s), size)[:height, :width] for s in panoptic.segments}
    small = {s.id: s for s in panoptic.segments if _extent(s) < SMALL_IN_TAGS * tags[s.id].size}
    for segment in small.values():
        taken[cells(*segment.box)] = True
    for segment in sorted(panoptic.segments, key=lambda s: (not s.isthing, -s.area)):
        tag = tags[segment.id]
        for x, y in centres(segment, len(tag)):
            top = max(min(y - tag.shape[0] // 2, height - tag.shape[0]), 0)
            left = max(min(x - tag.shape[1] // 2, width - tag.shape[1]), 0)
            bottom, right = top + tag.shape[0], left + tag.shape[1]
            if not taken[cells(left, top, right, bottom)].any():
                taken[cells(left, top, right, bottom)] = True
                place = canvas[top:bottom, left:right]
                place[:] = np.maximum(place // 3, tag[..., None])
                break


def _extent(segment: Segment) -> int:
    """The area of a thing, and that of the box around stuff, which may be scattered."""
    x0, y0, x1, y1 = segment.box
    return segment.area if segment.isthing else (x1 - x0) * (y1 - y0)


def _caption(segment: Segment) -> str:
    text = " ".join(segment.name.split()) + (" (crowd)" if segment.iscrowd else "")
    return text if segment.score is None else f"{text} {segment.score:.0%}"


@functools.lru_cache(maxsize=4096)
def _tag(text: str, size: int) -> np.ndarray:
    """(h, w) uint8 white text. The font comes with matplotlib, which Detectron2 requires."""
    matplotlib = importlib.util.find_spec("matplotlib")
    assert matplotlib and matplotlib.origin
    file = Path(matplotlib.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    font = ImageFont.truetype(file, size)
    tag = Image.new("L", (round(font.getlength(text)) + 4, round(size * 1.25)))
    ImageDraw.Draw(tag).text((2, 0), text, fill=255, font=font)
    return np.asarray(tag)
