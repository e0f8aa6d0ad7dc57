"""True instance masks: ours, which share one id map, and Detectron2's."""

from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.structures import BitMasks, Instances, PolygonMasks
from pycocotools import mask as rle
from torch import Tensor


class SegmentMasks(BitMasks):
    """`BitMasks` that store an (H, W) id map and N ids, in place of (N, H, W) booleans.

    The ROI heads pick one mask for each of their hundreds of proposals. Here that copies ids only.
    """

    def __init__(self, id_map: Tensor, ids: Tensor) -> None:
        self.id_map = id_map
        self.ids = ids
        self.image_size = id_map.shape

    @property
    def tensor(self) -> Tensor:
        return self.id_map == self.ids.view(-1, 1, 1)

    @property
    def device(self) -> torch.device:
        return self.id_map.device

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, item: Any) -> "SegmentMasks":
        return SegmentMasks(self.id_map, self.ids[item].view(-1))

    def to(self, *args: Any, **kwargs: Any) -> "SegmentMasks":
        return SegmentMasks(self.id_map.to(*args, **kwargs), self.ids.to(*args, **kwargs))

    def crop_and_resize(self, boxes: Tensor, mask_size: int) -> Tensor:
        """(N, 4) boxes -> (N, mask_size, mask_size) bool. Each distinct mask is built once."""
        pool = ROIAlign((mask_size, mask_size), 1.0, sampling_ratio=0)
        rois = torch.nn.functional.pad(boxes, (1, 0))
        crops = boxes.new_zeros(len(self), mask_size, mask_size, dtype=torch.bool)
        ids, counts = self.ids.unique(return_counts=True)
        for id, members in zip(ids, self.ids.argsort().split(counts.tolist())):
            mask = (self.id_map == id).float()
            crops[members] = pool(mask[None, None], rois[members])[:, 0] >= 0.5
        return crops


def object_map(objects: Instances, stride: int) -> Tensor:
    """At every `stride`-th pixel, the index of the last object whose true mask covers it, or -1."""
    masks, (height, width) = objects.gt_masks, objects.image_size
    shape = -(-height // stride), -(-width // stride)
    found = torch.full(shape, -1, device=objects.gt_classes.device)
    if isinstance(masks, SegmentMasks) and len(masks):
        pixels = masks.id_map[::stride, ::stride].contiguous()
        ids, order = masks.ids.sort()
        nearest = torch.searchsorted(ids, pixels).clamp(max=len(ids) - 1)
        return torch.where(ids[nearest] == pixels, order[nearest], found)
    for index in range(len(masks)):
        if isinstance(masks, PolygonMasks):
            pieces = rle.frPyObjects(masks.polygons[index], height, width)
            mask = torch.from_numpy(rle.decode(rle.merge(pieces))).to(found.device, torch.bool)
        else:
            mask = masks.tensor[index]
        found.masked_fill_(mask[::stride, ::stride], index)
    return found
