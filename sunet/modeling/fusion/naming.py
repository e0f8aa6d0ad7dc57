"""The panoptic head, in which the detector finds the objects and the semantic branch names them."""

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


@FUSION_REGISTRY.register()
class NamingPanopticHead(PanopticHead):
    """A box classifier needs many examples of a class, and the semantic branch only a few.

    So objects are selected by their probability of being any thing. Each then takes the class with
    the highest mean semantic logit under its mask, and its score falls if that class is in doubt.
    The mask head should be class-agnostic.
    """

    def select(self, boxes: Tensor, scores: Tensor, size: Size) -> Instances:
        classes = scores[:, :-1]
        is_best = classes.argmax(dim=1, keepdim=True) == torch.arange(classes.shape[1]).to(classes)
        any_thing = F.pad(is_best * (1 - scores[:, -1:]), (0, 1))
        return detect(
            boxes, any_thing, size, self.score_threshold, self.nms_threshold, across_classes=True
        )

    def forward(self, semantic: SemanticLogits, things: Instances, size: Size) -> Segments:
        numbering = semantic.numbering
        if numbering.num_channels - numbering.num_stuff > 1:
            things = self._named(semantic, things)
        return super().forward(semantic, things, size)

    def _named(self, semantic: SemanticLogits, things: Instances) -> Instances:
        masks = F.avg_pool2d(things.mask_logits[:, None].sigmoid(), 2)  # (N, 1, m, m)
        side = int(masks.shape[2])
        pool = GatherROIAlign((side, side), 1 / semantic.stride, sampling_ratio=1)
        logits = semantic.values[None, semantic.numbering.num_stuff :]
        in_boxes = pool(logits, F.pad(things.pred_boxes.tensor, (1, 0)))  # (N, K, m, m)
        means = (in_boxes * masks).sum(dim=(2, 3)) / masks.sum(dim=(2, 3)).clamp(min=1e-6)
        sureness, classes = means.softmax(dim=1).max(dim=1)
        named = things.get_fields() | {"pred_classes": classes, "scores": things.scores * sureness}
        order = named["scores"].argsort(descending=True)
        order = order[named["scores"][order] > self.score_threshold]
        return Instances(things.image_size, **named)[order]
