"""From what the network says about an image to its outputs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor

from sunet.modeling.fusion.base import Fusion
from sunet.modeling.label_maps import relabel, resize_labels
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import BoxMasks, Size
from sunet.structures.numbering import Numbering
from sunet.structures.segments import MAX_SEGMENTS

logger = logging.getLogger(__name__)

Detail = Literal["panoptic", "compact", "dense"]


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

    def reported_as(self, numbering: Numbering) -> "Evidence":
        """The same evidence, whose outputs report other classes. All classes still compete."""
        return replace(self, semantic=replace(self.semantic, numbering=numbering))

    def things(self, fusion: Fusion, more: bool) -> Instances:
        """The detections that take part in the fusion, with their `mask_logits`."""
        chosen = fusion.select(self.boxes, self.class_logits.softmax(dim=1), self.semantic.size)
        things = chosen[: fusion.limit(self.semantic.numbering, more)]
        things.mask_logits = self.mask_logits(things.pred_boxes, things.pred_classes)
        return things

    def decide(self, fusion: Fusion, size: Size, detail: Detail, more: bool) -> dict[str, Any]:
        """The outputs at the given size. With `more`, only the limit of segments applies.

        Returns, by `detail`:
            "panoptic": "panoptic_seg", the (H, W) ids and a dict for each segment, and the
                image's "confidence" from 0 to 1.
            "compact": also "sem_seg_labels", (H, W) `Numbering.reported_channels`, and
                "instances" for mask AP, whose `pred_masks` are `BoxMasks`.
            "dense": Detectron2's format, which has "sem_seg" as (C, H, W) logits of the model's
                own channels, and "instances" with (N, H, W) `pred_masks`.
        """
        semantic = self.semantic
        with torch.autocast(self.boxes.device.type, enabled=False):
            things = self.things(fusion, more)
            if more and len(things) == fusion.limit(semantic.numbering, more):
                logger.warning(
                    f"A picture reaches the limit of {MAX_SEGMENTS:,} segments, so its least "
                    "likely objects are left out. Cut it up"
                )
            segments = fusion(semantic, things, size)
            output: dict[str, Any] = {
                "panoptic_seg": segments.panoptic_seg(semantic.numbering),
                "confidence": segments.confidence(semantic),
            }
            if detail == "panoptic":
                return output
            found = detector_postprocess(self._ranked(fusion, things, more), *size)
            masks = BoxMasks(found.mask_logits.sigmoid(), found.pred_boxes.tensor, size, fade=True)
            found.remove("mask_logits")
            found.pred_masks = masks if detail == "compact" else masks.to_bitmasks()
            output["instances"] = found
            if detail == "dense":
                return output | {"sem_seg": semantic.dense(size)}
            channels = semantic.labels.new_tensor(semantic.numbering.reported_channels())
            labels = resize_labels(relabel(semantic.labels, channels), size)
            return output | {"sem_seg_labels": labels}

    def _ranked(self, fusion: Fusion, things: Instances, more: bool) -> Instances:
        """The detections that AP scores, in their reported classes."""
        numbering, scores = self.semantic.numbering, self.class_logits.softmax(dim=1)
        # AP also ranks doubtful detections, so a crowd gets room for as many again.
        limit = max(fusion.max_detections, 2 * len(things) * more)
        masks_of = partial(self._masks_reusing, things)
        found = fusion.rank(self.semantic, self.boxes, scores, limit, masks_of)
        found.pred_classes = numbering.split(numbering.reported_things(found.pred_classes))[1]
        return found

    def _masks_reusing(self, known: Instances, wanted: Instances) -> Tensor:
        """The mask logits of `wanted`. The head runs only on those that are not `known` too."""

        def keys(found: Instances) -> list[tuple[float, ...]]:
            boxes, classes = found.pred_boxes.tensor.tolist(), found.pred_classes.tolist()
            return [(*box, thing) for box, thing in zip(boxes, classes)]

        position = {key: index for index, key in enumerate(keys(known))}
        sources = wanted.pred_classes.new_tensor([position.get(key, -1) for key in keys(wanted)])
        new = sources < 0
        logits = known.mask_logits.new_empty(len(wanted), *known.mask_logits.shape[1:])
        logits[new] = self.mask_logits(wanted.pred_boxes[new], wanted.pred_classes[new])
        logits[~new] = known.mask_logits[sources[~new]]
        return logits


def without_things(semantic: SemanticLogits) -> Evidence:
    """The evidence of a model that has no instance branch."""
    empty = semantic.values.new_zeros
    return Evidence(semantic, empty(0, 1, 4), empty(0, 2), lambda *_: empty(0, 1, 1))
