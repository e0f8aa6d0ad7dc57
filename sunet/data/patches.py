"""Patches: objects of the training pictures, with their surroundings, pasted into a training crop.

Most of a crop is background that the model soon knows, and most crops have no rare object. Patches
put such objects into every step, at no cost to the network.
"""

import math
from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T

from sunet.data.augmentation import build_variations
from sunet.data.crops import Crop, Source
from sunet.data.resizing import config_scale, scaled

# A class is drawn in proportion to this power of its number of objects.
BALANCE = 0.25
DECODED_PIXELS = 2**22  # A crop's patches come from as many pictures as have this many, or one.
# An object is shrunk until its box has at most this share of the crop's height, width and area.
MOST_SIDE, MOST_AREA = 0.5, 0.05
# The surroundings reach beyond the box by these shares of its mean side and the crop's, together.
OBJECT_MARGIN, CROP_MARGIN = 0.25, 0.05
# A neighbour with less of its box in the patch, or that is shrunk to fewer pixels across, keeps its
# class, but is no object to detect.
LEAST_SHOWN, LEAST_SIDE = 0.25, 6
# A patch goes where it hides the fewest objects' pixels, of so many random places.
PLACES = 8


class Donors:
    """Draws the objects of a data set from which a crop's `count` patches are cut.

    Args:
        pixels: of a typical picture. Large ones are slow to decode, so each gives several patches.
    """

    def __init__(
        self, objects_per_image: Sequence[Sequence[int]], count: int, pixels: float = 1
    ) -> None:
        pairs = [(image, id) for image, ids in enumerate(objects_per_image) for id in ids]
        counts = Counter(id for _, id in pairs)
        self.count = max(count, 0) if pairs else 0
        self.images = min(max(int(DECODED_PIXELS / pixels), 1), self.count)
        self.pairs = np.array(pairs, int).reshape(-1, 2)
        # Each object owns a stretch of a line, as long as it is likely. An image's lie together.
        self.edges = np.cumsum([0, *(counts[id] ** (BALANCE - 1) for _, id in pairs)])
        self.image_edges = self.edges[np.cumsum([0, *map(len, objects_per_image)])]

    def draw(self) -> list[list[int]]:
        """Pairs of an image's index and the class of one of its objects."""
        drawn: list[list[int]] = []
        for n in range(self.count):
            start, end = 0, self.edges[-1]
            if n >= self.images:
                image, _ = drawn[n - self.images]
                start, end = self.image_edges[image : image + 2]
            spot = np.random.uniform(start, end)
            drawn.append(self.pairs[self.edges[:-1].searchsorted(spot, "right") - 1].tolist())
        return drawn


def cut_patch(source: Source, category: int, room: tuple[int, int], cfg: CfgNode) -> Crop | None:
    """An object of the class, for a crop of (H, W) `room`, at the scale of training or smaller.

    There is none if the object is too large for a patch, and shrinking would spoil it.
    """
    candidates = np.flatnonzero(source.categories == category)
    if not len(candidates):  # The object's outline covers no pixel.
        return None
    chosen = candidates[np.random.randint(len(candidates))]
    box = source.boxes[chosen]
    sides = box[2:] - box[:2]
    mean_side, room_side = math.sqrt(sides.prod()), math.sqrt(math.prod(room))
    height, width = source.picture.shape[:2]
    usual = config_scale(cfg, height, width, is_train=True)
    scale = min(usual, *(MOST_SIDE * (room[::-1] / sides)), MOST_AREA**0.5 * room_side / mean_side)
    if scale < usual and cfg.SUNET.INPUT.SAME_SCALE:  # There an object's size may tell its class.
        return None
    reach = OBJECT_MARGIN * mean_side + CROP_MARGIN * room_side / scale
    margins = reach * np.random.uniform(0.5, 1.5, 4) * [-1, -1, 1, 1]
    x0, y0, x1, y1 = (box + margins).round().clip(0).astype(int)
    patch = T.AugInput(source.picture[y0:y1, x0:x1], sem_seg=source.ranks[y0:y1, x0:x1])
    patch.transform(scaled(patch.image, scale))
    varied = T.AugInput(patch.image, sem_seg=patch.sem_seg)
    T.AugmentationList(build_variations(cfg))(varied)
    if varied.image.size == patch.image.size:  # A user's augmentation may give it a crop's size.
        patch = varied

    whole, inside = source.boxes, source.boxes.clip([x0, y0] * 2, [x1, y1] * 2)
    area, shown = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (whole, inside))
    least = np.maximum(LEAST_SHOWN * area, (LEAST_SIDE / scale) ** 2 * (scale < usual))
    cut = source.crop(patch, source.objects[shown >= least])
    return None if scale < usual and _is_thin(cut.segments == source.objects[chosen]) else cut


def _is_thin(mask: np.ndarray) -> bool:
    """Whether three quarters of an (H, W) mask are outline, as in a line of under three pixels."""
    return 4 * cv2.erode(mask.astype(np.uint8), np.ones((3, 3), np.uint8)).sum() <= mask.sum()


def paste(crop: Crop, patch: Crop) -> Crop:
    """The crop with the patch in it. A patch that does not fit is left out."""
    height, width = patch.segments.shape
    slack = np.subtract(crop.segments.shape, (height, width))
    if slack.min() < 0:
        return crop
    places = [
        np.s_[top : top + height, left : left + width]
        for top, left in np.random.randint(slack + 1, size=(PLACES, 2))
    ]
    place = min(places, key=lambda place: crop.is_object[crop.segments[place]].sum())
    picture, segments = crop.picture.copy(), crop.segments.copy()
    picture[place], segments[place] = patch.picture, patch.segments + len(crop.channels)
    return Crop(
        picture,
        segments,
        np.concatenate([crop.channels, patch.channels]),
        np.concatenate([crop.is_object, patch.is_object]),
    )
