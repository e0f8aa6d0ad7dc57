"""The panoptic head, in which the detector finds the objects and the semantic branch names them."""

from collections.abc import Callable

import torch
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from sunet.modeling.detections import detect
from sunet.modeling.fusion.base import FUSION_REGISTRY
from sunet.modeling.fusion.panoptic_head import PanopticHead
from sunet.modeling.fusion.segments import Segments
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.ops.roi_align import GatherROIAlign
from sunet.structures.box_masks import Size
from sunet.structures.numbering import NO_CLASS


@FUSION_REGISTRY.register()
class NamingPanopticHead(PanopticHead):
    """A box classifier needs many examples of a class, and the semantic branch only a few.

    So objects are selected by their probability of being any thing. Each then takes the class with
    the highest mean semantic logit under its mask. Its score falls if that class or the mask is in
    doubt. The mask head should be class-agnostic.
    """

    def select(self, boxes: Tensor, scores: Tensor, size: Size) -> Instances:
        return self._any_things(boxes, scores, size, self.score_threshold)

    def rank(
        self,
        semantic: SemanticLogits,
        boxes: Tensor,
        scores: Tensor,
        limit: int,
        masks_of: Callable[[Instances], Tensor],
    ) -> Instances:
        """The detections are named as the segments are, so that AP and PQ judge the same model."""
        found = self._any_things(boxes, scores, semantic.size, self.ap_score_threshold)
        found.mask_logits = masks_of(found)
        found = _named(semantic, found, self.ap_score_threshold)
        return found[semantic.numbering.reported_things(found.pred_classes) != NO_CLASS][:limit]

    def forward(self, semantic: SemanticLogits, things: Instances, size: Size) -> Segments:
        return super().forward(semantic, _named(semantic, things, self.score_threshold), size)

    def _any_things(self, boxes: Tensor, scores: Tensor, size: Size, threshold: float) -> Instances:
        classes = scores[:, :-1]
        is_best = classes.argmax(dim=1, keepdim=True) == torch.arange(classes.shape[1]).to(classes)
        any_thing = F.pad(is_best * (1 - scores[:, -1:]), (0, 1))
        return detect(boxes, any_thing, size, threshold, self.nms_threshold, across_classes=True)


def _named(semantic: SemanticLogits, things: Instances, threshold: float) -> Instances:
    """The things with their new classes and scores, best first, as far as they pass `threshold`."""
    masks = things.mask_logits.sigmoid()
    classes, scores = things.pred_classes, things.scores * _expected_iou(masks)
    numbering = semantic.numbering
    if numbering.num_channels - numbering.num_stuff > 1:
        logits = _under_masks(semantic, things.pred_boxes.tensor, masks)
        sureness, classes = logits.softmax(dim=1).max(dim=1)
        scores = scores * sureness
    fields = things.get_fields() | {"pred_classes": classes, "scores": scores}
    order = scores.argsort(descending=True)
    return Instances(things.image_size, **fields)[order[scores[order] > threshold]]


def _expected_iou(masks: Tensor) -> Tensor:
    """(N, M, M) probabilities -> (N,) each mask's IoU with the truth, if they are right."""
    inside = (masks > 0.5).float()
    return (masks * inside).sum(dim=(1, 2)) / masks.maximum(inside).sum(dim=(1, 2)).clamp(min=1)


def _under_masks(semantic: SemanticLogits, boxes: Tensor, masks: Tensor) -> Tensor:
    """(N, 4) boxes and (N, M, M) probabilities -> (N, K) mean logits of the thing classes."""
    weights = F.avg_pool2d(masks[:, None], 2)
    side = int(weights.shape[2])
    pool = GatherROIAlign((side, side), 1 / semantic.stride, sampling_ratio=1)
    logits = pool(semantic.values[None, semantic.numbering.num_stuff :], F.pad(boxes, (1, 0)))
    return (logits * weights).sum(dim=(2, 3)) / weights.sum(dim=(2, 3)).clamp(min=1e-6)
