"""Segments and their classes in, a picture out."""

import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from sunet.structures.labels import Color, LabelSpace
from sunet.structures.segments import Panoptic

OPACITY = 0.55


def draw_overlay(picture: np.ndarray, panoptic: Panoptic, labels: LabelSpace) -> np.ndarray:
    """(H, W, 3) RGB with each class in its own colour, outlines and names. Void is darkened."""
    colors = {segment.id: labels.by_id[segment.category].color for segment in panoptic.segments}
    canvas = tint(picture, panoptic, colors)
    edges = _edges(panoptic.ids)
    if (thickness := min(edges.shape) // 900 + 1) > 1:
        edges = cv2.dilate(edges, np.ones((thickness, thickness), np.uint8))
    canvas.reshape(-1, 3)[np.flatnonzero(edges)] = 255
    _write_names(canvas, panoptic)
    return canvas


def tint(picture: np.ndarray, panoptic: Panoptic, colors: dict[int, Color]) -> np.ndarray:
    """Blend a colour into each segment, by id. Segments without one get black."""
    packed = {id: int.from_bytes(bytes(color), "little") for id, color in colors.items()}
    paint = panoptic.paint(packed, 0, "<u4").view(np.uint8).reshape(*picture.shape[:2], 4)
    return cv2.addWeighted(
        picture, 1 - OPACITY, cv2.cvtColor(paint, cv2.COLOR_RGBA2RGB), OPACITY, 0
    )


def side_by_side(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Pictures of one height in a row, with a white gap between them."""
    gap = np.full((len(pictures[0]), 6, 3), 255, np.uint8)
    return np.hstack([part for picture in pictures for part in (gap, picture)][1:])


def _edges(ids: np.ndarray) -> np.ndarray:
    """(H, W) uint8, 1 where a pixel's id differs from that above it or to its left."""
    edges = np.zeros(ids.shape, dtype=bool)
    np.not_equal(ids[1:], ids[:-1], out=edges[1:])
    edges[:, 1:] |= ids[:, 1:] != ids[:, :-1]
    return edges.view(np.uint8)


def _write_names(canvas: np.ndarray, panoptic: Panoptic) -> None:
    """Each name goes on its segment's deepest point, things first, unless it would hide another."""
    height, width = panoptic.ids.shape
    step = max(min(height, width) // 200, 1)
    coarse = panoptic.ids[::step, ::step]
    interior = np.pad(1 - _edges(coarse), 1)
    depth = cv2.distanceTransform(interior, cv2.DIST_L2, 3)[1:-1, 1:-1]
    size = max(round((height * width) ** 0.5 / 65), 10)
    taken = np.zeros((height, width), dtype=bool)
    for segment in sorted(panoptic.segments, key=lambda s: (not s.isthing, -s.area)):
        x0, y0, x1, y1 = (-(-bound // step) for bound in segment.box)
        own = np.where(coarse[y0:y1, x0:x1] == segment.id, depth[y0:y1, x0:x1], -1)
        if not own.size or own.max() < 0:
            continue
        row, column = np.unravel_index(own.argmax(), own.shape)
        text = segment.name + (" (crowd)" if segment.iscrowd else "")
        tag = _tag(text if segment.score is None else f"{text} {segment.score:.0%}", size)
        tag = tag[:height, :width]
        top = np.clip((y0 + row) * step - tag.shape[0] // 2, 0, height - tag.shape[0])
        left = np.clip((x0 + column) * step - tag.shape[1] // 2, 0, width - tag.shape[1])
        place = np.s_[top : top + tag.shape[0], left : left + tag.shape[1]]
        if not taken[place].any():
            taken[place] = True
            canvas[place] = np.maximum(canvas[place] // 3, tag[..., None])


@functools.lru_cache(maxsize=4096)
def _tag(text: str, size: int) -> np.ndarray:
    """(h, w) uint8 white text. The font comes with matplotlib, which Detectron2 requires."""
    matplotlib = importlib.util.find_spec("matplotlib")
    assert matplotlib and matplotlib.origin
    file = Path(matplotlib.origin).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    font, text = ImageFont.truetype(file, size), " ".join(text.split())
    tag = Image.new("L", (round(font.getlength(text)) + 4, round(size * 1.25)))
    ImageDraw.Draw(tag).text((2, 0), text, fill=255, font=font)
    return np.asarray(tag)
