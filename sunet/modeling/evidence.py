"""From what the network says about an image to its outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor

from sunet.modeling.detections import detect
from sunet.modeling.fusion.base import Fusion
from sunet.modeling.label_maps import resize_labels
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import BoxMasks, Size

Detail = Literal["panoptic", "compact", "dense"]


class DetectorThresholds(NamedTuple):
    """Of Mask R-CNN's own output, which is scored by AP and does not pass through the fusion."""

    score: float
    nms: float
    most: int


@dataclass(frozen=True)
class Evidence:
    """The network's outputs for one image, before any decision is taken.

    Attributes:
        boxes: (R, K, 4) in pixels of the network's input.
        class_logits: (R, K + 1), background last.
        mask_logits: runs the mask head on N boxes with their (N,) classes, giving (N, M, M).
    """

    semantic: SemanticLogits
    boxes: Tensor
    class_logits: Tensor
    mask_logits: Callable[[Boxes, Tensor], Tensor]

    def decide(
        self, size: Size, detail: Detail, fusion: Fusion, detector: DetectorThresholds
    ) -> dict[str, Any]:
        """The outputs at the given size.

        Returns, by `detail`:
            "panoptic": only "panoptic_seg", the (H, W) ids and a dict for each segment.
            "compact": also "sem_seg_labels", (H, W), and "instances" for mask AP, whose
                `pred_masks` are `BoxMasks`.
            "dense": Detectron2's format: "panoptic_seg", "sem_seg" as (C, H, W) logits, and
                "instances" with (N, H, W) `pred_masks`.
        """
        semantic = self.semantic
        with torch.autocast(self.boxes.device.type, enabled=False):
            scores = self.class_logits.softmax(dim=1)
            things = fusion.select(self.boxes, scores, semantic.size)
            things.mask_logits = self.mask_logits(things.pred_boxes, things.pred_classes)
            output: dict[str, Any] = {"panoptic_seg": fusion(semantic, things, size)}
            if detail == "panoptic":
                return output
            found = detect(self.boxes, scores, semantic.size, *detector)
            found.mask_logits = self._masks_reusing(things, found)
            output["instances"] = found = detector_postprocess(found, *size)
            masks = BoxMasks(found.mask_logits.sigmoid(), found.pred_boxes.tensor, size, fade=True)
            found.remove("mask_logits")
            found.pred_masks = masks if detail == "compact" else masks.to_bitmasks()
            if detail == "compact":
                return output | {"sem_seg_labels": resize_labels(semantic.labels, size)}
            return output | {"sem_seg": semantic.dense(size)}

    def _masks_reusing(self, known: Instances, wanted: Instances) -> Tensor:
        """The mask logits of `wanted`. The head runs only on those that are not `known` too."""
        same = (wanted.pred_boxes.tensor[:, None] == known.pred_boxes.tensor).all(dim=2)
        same &= wanted.pred_classes[:, None] == known.pred_classes
        new = ~same.any(dim=1)
        logits = known.mask_logits.new_empty(len(wanted), *known.mask_logits.shape[1:])
        logits[new] = self.mask_logits(wanted.pred_boxes[new], wanted.pred_classes[new])
        targets, sources = same.nonzero(as_tuple=True)
        logits[targets] = known.mask_logits[sources]
        return logits
