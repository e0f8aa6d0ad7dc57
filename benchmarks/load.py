"""One load of detections for every side.

Untrained heads find nothing, and trained ones each find something else. So every layer runs, and
hooks then replace its answer: by boxes of the sizes that KITTI has, by round masks, and by
semantic logits that follow the image's real labels.
"""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from sunet.data.catalog import open_dataset
from sunet.data.records import read_record_picture, read_truth

PROPOSALS, THINGS, STUFF = 1000, 8, 11


class Load:
    """A real street image at (height, width), with `count` detections."""

    def __init__(self, data: Path, size: tuple[int, int], count: int, device: str) -> None:
        dataset = open_dataset(str(data / "kitti" / "val"))
        truths = [read_truth(record, dataset.labels) for record in dataset.records[:10]]
        self.picture = cv2.resize(read_record_picture(dataset.records[0]), size[::-1])
        self.size, self.count = size, count
        random = np.random.default_rng(0)
        torch.manual_seed(0)

        scale = np.divide(size[::-1], truths[0].ids.shape[::-1]).prod() ** 0.5
        extents = [
            np.subtract(s.box[2:], s.box[:2]) * scale
            for t in truths
            for s in t.segments
            if s.isthing
        ]
        boxes = torch.empty(0, 4)
        while len(boxes) < count:
            extent = np.clip(extents[random.integers(len(extents))], 8, size[::-1])
            corner = random.random(2) * (size[::-1] - extent)
            box = torch.tensor([[*corner, *(corner + extent)]]).float()
            boxes = boxes if (box_iou(boxes, box) > 0.2).any() else torch.cat([boxes, box])
        proposals = boxes[torch.arange(PROPOSALS) % count]
        proposals[count:] += 2 * torch.randn(PROPOSALS - count, 4)
        self.proposals = proposals.to(device)
        self.classes = torch.arange(count, device=device) % THINGS
        self.class_logits = torch.zeros(PROPOSALS, THINGS + 1, device=device)
        self.class_logits[count:, -1] = 9
        self.class_logits[torch.arange(count), self.classes] = torch.linspace(8, 5, count).to(
            device
        )
        axis = torch.linspace(-1, 1, 28, device=device)
        self.mask = 10 * (1 - axis[:, None] ** 2 - axis**2)

        padded = [-(-side // 32) * 8 for side in size]
        channels = truths[0].paint(truths[0].channels(dataset.labels.channel), 0, np.int64)
        hot = F.one_hot(torch.from_numpy(channels), STUFF + THINGS).permute(2, 0, 1)[None].float()
        noise = F.interpolate(torch.randn(1, STUFF + THINGS, 12, 36), padded, mode="bilinear")
        self.semantic = (6 * F.interpolate(hot, padded, mode="area") + noise).to(device)
        for (x0, y0, x1, y1), thing in zip((boxes / 4).long().tolist(), self.classes):
            self.semantic[0, STUFF + thing, y0:y1, x0:x1] += 8

    def semantic_logits(self, channels: int) -> Tensor:
        """With 12 channels, all things are channel 0, as in Panoptic FPN."""
        stuff, things = self.semantic[:, :STUFF], self.semantic[:, STUFF:]
        return self.semantic if channels > 12 else torch.cat([things.amax(1, True), stuff], dim=1)


class Imposed:
    """Makes a model, ours or the peer, answer with `self.load`."""

    load: Load

    def __init__(self, model: Any) -> None:
        def proposals(_: nn.Module, _inputs: Any, output: Any) -> Any:
            boxes = Boxes(self.load.proposals.clone())
            return [Instances(self.load.size, proposal_boxes=boxes)], output[1]

        def predictions(_: nn.Module, _inputs: Any, output: Any) -> Any:
            return self.load.class_logits, torch.zeros_like(output[1])

        model.proposal_generator.register_forward_hook(proposals)
        model.roi_heads.box_predictor.register_forward_hook(predictions)
        model.roi_heads.mask_head.predictor.register_forward_hook(
            lambda _, _inputs, output: self.load.mask.expand_as(output)
        )
        model.sem_seg_head.predictor.register_forward_hook(
            lambda _, _inputs, output: self.load.semantic_logits(output.shape[1])
        )
