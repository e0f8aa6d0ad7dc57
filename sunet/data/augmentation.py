"""The image transforms that a config asks for."""

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import detection_utils
from detectron2.data import transforms as T
from detectron2.utils.registry import Registry

from sunet.structures.segments import Panoptic
from sunet.utils.errors import registered

# An entry takes the config, and returns one of Detectron2's augmentations.
AUGMENTATION_REGISTRY = Registry("SUNET_AUGMENTATION")


class LimitLongSide(T.Augmentation):
    def __init__(self, limit: int) -> None:
        self.limit = limit

    def get_transform(self, image: np.ndarray) -> T.Transform:
        return _scaled(image, min(self.limit / max(image.shape[:2]), 1))


class ResizeShortestEdge(T.ResizeShortestEdge):
    """Detectron2's would shrink a very thin picture to no pixels."""

    def get_transform(self, image: np.ndarray) -> T.Transform:
        resize = super().get_transform(image)
        if isinstance(resize, T.ResizeTransform):
            resize.new_h, resize.new_w = max(resize.new_h, 1), max(resize.new_w, 1)
        return resize


class ScaleAndCrop(T.Augmentation):
    """Scale by a random factor, then crop at random to no more than the size before."""

    def __init__(self, low: float, high: float) -> None:
        self.low, self.high = low, high

    def get_transform(self, image: np.ndarray) -> T.Transform:
        scale = np.random.uniform(self.low, self.high)
        height, width = image.shape[:2]
        if scale <= 1:
            return _scaled(image, scale)
        left, top = (np.random.randint(round(side * scale) - side + 1) for side in (width, height))
        return T.TransformList([_scaled(image, scale), T.CropTransform(left, top, width, height)])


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


def draw_object(truth: Panoptic) -> np.ndarray | None:
    """The (1, 4) box of a random object, for `ObjectCrop`. Each class present is equally likely."""
    objects = [s for s in truth.segments if s.isthing and not s.iscrowd]
    if not objects:
        return None
    category = np.random.choice(sorted({s.category for s in objects}))
    boxes = np.array([s.box for s in objects if s.category == category], dtype=np.float32)
    return boxes[[np.random.randint(len(boxes))]]


def build_augmentations(cfg: CfgNode, is_train: bool) -> list[T.Augmentation]:
    """Detectron2's resize and flip. A crop comes after all resizing, so it sets the input size."""
    resize, *flip = detection_utils.build_augmentation(cfg, is_train)
    resize = ResizeShortestEdge(resize.short_edge_length, resize.max_size, resize.sample_style)
    ours = cfg.SUNET.INPUT
    steps = [LimitLongSide(ours.MAX_SIDE), resize] if ours.MAX_SIDE else [resize]
    if is_train and ours.SCALE_RANGE:
        steps.append(ScaleAndCrop(*ours.SCALE_RANGE))
    if is_train and cfg.INPUT.CROP.ENABLED:
        steps.append(ObjectCrop(cfg.INPUT.CROP.TYPE, cfg.INPUT.CROP.SIZE, ours.OBJECT_CROPS))
    names = ours.AUGMENTATIONS if is_train else ()
    own = [registered(AUGMENTATION_REGISTRY, n, "SUNET.INPUT.AUGMENTATIONS")(cfg) for n in names]
    return steps + flip + own


def _scaled(image: np.ndarray, scale: float) -> T.Transform:
    if scale == 1:
        return T.NoOpTransform()
    height, width = image.shape[:2]
    return T.ResizeTransform(
        height, width, max(round(height * scale), 1), max(round(width * scale), 1)
    )
