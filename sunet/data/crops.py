"""A decoded training image, and a piece of it. Both keep all their labels in one map."""

from typing import NamedTuple

import numpy as np
from detectron2.data import transforms as T

from sunet.io.coco_panoptic import rgb_to_ids


class Crop(NamedTuple):
    """A piece of a picture with S segments, not all of which need be in view.

    Attributes:
        picture: (H, W, 3) RGB.
        segments: (H, W) each pixel's segment, from 0 to S - 1.
        channels, is_object: (S,) a segment's semantic channel, and whether it is to be detected.
    """

    picture: np.ndarray
    segments: np.ndarray
    channels: np.ndarray
    is_object: np.ndarray


class Source(NamedTuple):
    """A whole image with S segments, from which crops are cut.

    Attributes:
        ranks: (H, W, 3) each pixel's segment as a colour, which Detectron2 transforms best.
        channels: (S,) each segment's semantic channel.
        objects, categories, boxes: (N,), (N,) and (N, 4), of the things that are no crowds.
    """

    picture: np.ndarray
    ranks: np.ndarray
    channels: np.ndarray
    objects: np.ndarray
    categories: np.ndarray
    boxes: np.ndarray

    def crop(self, view: T.AugInput, objects: np.ndarray) -> Crop:
        """From the transformed `picture` and `ranks`, and the segments that count as objects."""
        segments = rgb_to_ids(np.ascontiguousarray(view.sem_seg))
        is_object = np.isin(np.arange(len(self.channels)), objects)
        return Crop(view.image, segments, self.channels, is_object)
