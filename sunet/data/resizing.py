"""The size at which the network sees a picture."""

import math
from dataclasses import dataclass

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from PIL import Image

from sunet.utils.errors import InputError

FAR_LARGER = 3  # times the pixels


class LimitLongSide(T.Augmentation):
    def __init__(self, limit: int) -> None:
        self.limit = limit

    def get_transform(self, image: np.ndarray) -> T.Transform:
        return scaled(image, min(self.limit / max(image.shape[:2]), 1))


class ResizeShortestEdge(T.ResizeShortestEdge):
    """Detectron2's would shrink a very thin picture to no pixels."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        resize = super().get_transform(image)
        if isinstance(resize, T.ResizeTransform):
            resize.new_h, resize.new_w = max(resize.new_h, 1), max(resize.new_w, 1)
        return resize


class SameScale(T.Augmentation):
    """Scale each picture, whatever its size, as `resize` scales a `typical` one of (H, W)."""

    def __init__(self, resize: ResizeShortestEdge, typical: tuple[int, int]) -> None:
        self.resize, self.typical = resize, typical

    def get_transform(self, image: np.ndarray) -> T.Transform:
        return scaled(image, scale_of(self.resize.get_transform(blank(*self.typical))))


def build_resizing(cfg: CfgNode, is_train: bool) -> list[T.Augmentation]:
    stock, ours = cfg.INPUT, cfg.SUNET.INPUT
    sides = stock.MIN_SIZE_TRAIN if is_train else stock.MIN_SIZE_TEST
    style = stock.MIN_SIZE_TRAIN_SAMPLING if is_train else "choice"
    limit = [LimitLongSide(ours.MAX_SIDE)] if ours.MAX_SIDE else []
    if ours.SAME_SCALE:
        if not ours.TRAINED_ON:
            raise InputError("SUNET.INPUT.SAME_SCALE needs the size in SUNET.INPUT.TRAINED_ON")
        return [
            SameScale(ResizeShortestEdge(sides, sample_style=style), ours.TRAINED_ON[0]),
            *limit,
        ]
    longest = stock.MAX_SIZE_TRAIN if is_train else stock.MAX_SIZE_TEST
    return [*limit, ResizeShortestEdge(sides, longest, style)]


def config_scale(cfg: CfgNode, height: int, width: int, is_train: bool = False) -> float:
    """The factor by which the config resizes a picture of this size; a random one in training."""
    scale = 1.0
    for step in build_resizing(cfg, is_train):
        size = (max(round(scale * side), 1) for side in (height, width))
        scale *= scale_of(step.get_transform(blank(*size)))
    return scale


def usual_zoom(cfg: CfgNode) -> float:
    """The factor by which the config resizes the typical training picture; 1 if that is unknown."""
    trained_on = cfg.SUNET.INPUT.TRAINED_ON
    return config_scale(cfg, *trained_on[0]) if trained_on else 1.0


def is_far_larger(cfg: CfgNode, height: int, width: int) -> bool:
    """Whether a picture is so much larger than any of training that its scale is in doubt."""
    trained_on, limit = cfg.SUNET.INPUT.TRAINED_ON, cfg.SUNET.INPUT.MAX_SIDE
    return bool(trained_on) and not limit and height * width > FAR_LARGER * math.prod(trained_on[1])


def needs_tiles(cfg: CfgNode, height: float, width: float) -> bool:
    """Whether a network's input of this size is too large for one pass."""
    tile = cfg.SUNET.INPUT.TILE
    return height * width > 2 * tile**2 or max(height, width) > 4 * tile


def is_plain(cfg: CfgNode, height: int, width: int) -> bool:
    """Whether the config's resizing, and one pass of the network, are all that a picture needs."""
    if cfg.SUNET.INPUT.SCALE or is_far_larger(cfg, height, width):
        return False
    zoom = usual_zoom(cfg) if cfg.SUNET.INPUT.SAME_SCALE else 0
    return not needs_tiles(cfg, zoom * height, zoom * width)


@dataclass
class ScaledWindow(T.Transform):
    """`resize` and then `crop`, at the cost of the crop alone."""

    resize: T.ResizeTransform
    crop: T.CropTransform

    def apply_image(self, image: np.ndarray) -> np.ndarray:
        resize, crop = self.resize, self.crop
        steps = np.array([resize.w / resize.new_w, resize.h / resize.new_h] * 2)
        box = np.array([crop.x0, crop.y0, crop.x0 + crop.w, crop.y0 + crop.h]) * steps
        reach = np.ceil(steps) * [-1, -1, 1, 1]  # The filter reads this far beyond the box.
        x0, y0, x1, y1 = (box.round() + 2 * reach).clip(0, [resize.w, resize.h] * 2).astype(int)
        inner = tuple((box - [x0, y0] * 2).clip(0, [x1 - x0, y1 - y0] * 2))
        part = Image.fromarray(image[y0:y1, x0:x1])
        return np.asarray(part.resize((crop.w, crop.h), Image.Resampling.BILINEAR, inner))

    def apply_segmentation(self, labels: np.ndarray) -> np.ndarray:
        resize, crop = self.resize, self.crop
        rows = (np.arange(crop.y0, crop.y0 + crop.h) + 0.5) * resize.h / resize.new_h
        columns = (np.arange(crop.x0, crop.x0 + crop.w) + 0.5) * resize.w / resize.new_w
        return labels[rows.astype(int)[:, None], columns.astype(int)]

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        return self.crop.apply_coords(self.resize.apply_coords(coords))


def scaled(image: np.ndarray, scale: float) -> T.Transform:
    if scale == 1:
        return T.NoOpTransform()
    height, width = image.shape[:2]
    return T.ResizeTransform(
        height, width, max(round(height * scale), 1), max(round(width * scale), 1)
    )


def scale_of(resize: T.Transform) -> float:
    if not isinstance(resize, T.ResizeTransform):
        return 1.0
    return max(resize.new_h, resize.new_w) / max(resize.h, resize.w)


def blank(height: int, width: int) -> np.ndarray:
    """An (H, W, 3) picture that takes no memory, for augmentations that look only at its size."""
    return np.broadcast_to(np.uint8(0), (height, width, 3))
