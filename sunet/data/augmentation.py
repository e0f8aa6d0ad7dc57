"""The image transforms that a config asks for."""

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.utils.registry import Registry

from sunet.data.resizing import ScaledWindow, blank, build_resizing, scaled
from sunet.utils.errors import registered

# An entry takes the config, and returns one of Detectron2's augmentations.
AUGMENTATION_REGISTRY = Registry("SUNET_AUGMENTATION")

LARGE_PICTURE = 2**21  # pixels
COLOR_JITTER = 0.25


class ScaleAndCrop(T.Augmentation):
    """Scale by a random factor, then crop at random to no more than the size before."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def get_transform(self, image: np.ndarray) -> T.Transform:
        scale = np.random.uniform(self.low, self.high)
        height, width = image.shape[:2]
        if scale <= 1:
            return scaled(image, scale)
        left, top = (np.random.randint(round(side * scale) - side + 1) for side in (width, height))
        return T.TransformList([scaled(image, scale), T.CropTransform(left, top, width, height)])


class ObjectCrop(T.RandomCrop):
    """A random crop that, in `share` of the cases, is placed on the input's first box."""

    def __init__(self, crop_type: str, crop_size: tuple[float, float], share: float) -> None:
        super().__init__(crop_type, crop_size)
        self.share = share

    def get_transform(self, image: np.ndarray, boxes: np.ndarray | None) -> T.Transform:
        if boxes is None or not len(boxes) or np.random.random() >= self.share:
            return super().get_transform(image)
        size = np.array(self.get_crop_size(image.shape[:2])[::-1])
        # Between these two corners the crop holds the whole box, or as much of it as fits.
        ends = np.clip([boxes[0, 2:] - size, boxes[0, :2]], 0, image.shape[1::-1] - size)
        corner = np.random.uniform(ends.min(axis=0), ends.max(axis=0)).round().astype(int)
        return T.CropTransform(*corner.tolist(), *size.tolist())


class ResizeThenCrop(T.Augmentation):
    """The two in turn. Of a large picture, only the part that the crop keeps is resized."""

    def __init__(self, resize: T.Augmentation, crop: ObjectCrop) -> None:
        self.resize, self.crop = resize, crop

    def get_transform(self, image: np.ndarray, boxes: np.ndarray | None) -> T.Transform:
        resize = self.resize.get_transform(image)
        if not isinstance(resize, T.ResizeTransform):
            return self.crop.get_transform(image, boxes)
        moved = None if boxes is None else resize.apply_box(boxes)
        crop = self.crop.get_transform(blank(resize.new_h, resize.new_w), moved)
        is_large = max(resize.h * resize.w, resize.new_h * resize.new_w) > LARGE_PICTURE
        return ScaledWindow(resize, crop) if is_large else T.TransformList([resize, crop])


class QuarterTurns(T.Transform):
    """Turn an (H, W, ...) image anticlockwise `count` times."""

    def __init__(self, count: int, height: int, width: int) -> None:
        self.count, self.height, self.width = count, height, width

    def apply_image(self, image: np.ndarray) -> np.ndarray:
        return np.rot90(image, self.count)

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        for width in [self.width, self.height, self.width][: self.count]:
            coords = np.stack([coords[:, 1], width - coords[:, 0]], axis=1)
        return coords


class RandomTurns(T.Augmentation):
    def get_transform(self, image: np.ndarray) -> T.Transform:
        return QuarterTurns(np.random.randint(4), *image.shape[:2])


@AUGMENTATION_REGISTRY.register()
def turns(cfg: CfgNode) -> T.Augmentation:
    """With the usual flip, this gives all eight mirror images and quarter turns."""
    return RandomTurns()


@AUGMENTATION_REGISTRY.register()
def color(cfg: CfgNode) -> T.Augmentation:
    """Brightness, contrast and saturation. Hues stay, since they may tell the classes apart."""
    kinds = T.RandomBrightness, T.RandomContrast, T.RandomSaturation
    return T.AugmentationList([kind(1 - COLOR_JITTER, 1 + COLOR_JITTER) for kind in kinds])


def draw_object(categories: np.ndarray, boxes: np.ndarray) -> np.ndarray | None:
    """One of N objects' (N, 4) boxes, as (1, 4), for `ObjectCrop`. Each class is equally likely."""
    if not len(boxes):
        return None
    own = boxes[categories == np.random.choice(np.unique(categories))]
    return own[[np.random.randint(len(own))]]


def build_augmentations(cfg: CfgNode, is_train: bool) -> list[T.Augmentation]:
    """Resize, crop, flip, and what the config names. So the crop sets the size of the input."""
    steps, ours = build_resizing(cfg, is_train), cfg.SUNET.INPUT
    if not is_train:
        return steps
    if ours.SCALE_RANGE:
        steps.append(ScaleAndCrop(*ours.SCALE_RANGE))
    if cfg.INPUT.CROP.ENABLED:
        crop = ObjectCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE, ours.OBJECT_CROPS)
        steps.append(crop if ours.SCALE_RANGE else ResizeThenCrop(steps.pop(), crop))
    return steps + build_variations(cfg)


def build_variations(cfg: CfgNode) -> list[T.Augmentation]:
    """The flip, and the augmentations that the config names."""
    _, *flip = detection_utils.build_augmentation(cfg, is_train=True)
    names, key = cfg.SUNET.INPUT.AUGMENTATIONS, "SUNET.INPUT.AUGMENTATIONS"
    return flip + [registered(AUGMENTATION_REGISTRY, name, key)(cfg) for name in names]
