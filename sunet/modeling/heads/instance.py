"""The Instance Thing Branch (SUNet, figure 4): Detectron2's Mask R-CNN heads, read as logits."""

from typing import Any

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.poolers import (
    ROIPooler,
    assign_boxes_to_levels,
    convert_boxes_to_pooler_format,
)
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from sunet.ops.linear import Float32Linear, WideLinear
from sunet.ops.roi_align import GatherROIAlign


class ChannelsLastPooler(ROIPooler):
    """Detectron2's multi-level pooler, with output in the features' layout and precision."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """Levels (B, C, h, w) and the R boxes of all B images -> (R, C, size, size)."""
        if torch.jit.is_tracing():
            return super().forward(x, box_lists)
        rois = convert_boxes_to_pooler_format(box_lists)
        levels = assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        order = levels.argsort(stable=True)
        groups = rois[order].split(levels.bincount(minlength=len(x)).tolist())
        pooled = [
            pooler(level, group).permute(0, 2, 3, 1)
            for pooler, level, group in zip(self.level_poolers, x, groups)
        ]
        return torch.cat(pooled).index_select(0, order.argsort()).permute(0, 3, 1, 2)


def adapt_to_fast_path(rpn: RPN, roi_heads: StandardROIHeads) -> None:
    """Swap in faster kernels, and keep boxes, scores and losses in fp32 under autocast."""
    for pooler in (roi_heads.box_pooler, roi_heads.mask_pooler):
        if all(type(level) is ROIAlign for level in pooler.level_poolers):
            pooler.__class__ = ChannelsLastPooler
            pooler.level_poolers = nn.ModuleList(
                GatherROIAlign(p.output_size, p.spatial_scale, p.sampling_ratio, p.aligned)
                for p in pooler.level_poolers
            )
    for layer in getattr(roi_heads.box_head, "fcs", ()):
        layer.__class__ = WideLinear
    for layer in (roi_heads.box_predictor.cls_score, roi_heads.box_predictor.bbox_pred):
        layer.__class__ = Float32Linear
    for layer in (rpn.rpn_head.objectness_logits, rpn.rpn_head.anchor_deltas):
        layer.register_forward_hook(_output_to_float32)
    roi_heads.mask_head.predictor.register_forward_hook(_output_to_float32)


def _output_to_float32(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.float()


def score_proposals(
    roi_heads: StandardROIHeads, features: dict[str, Tensor], proposals: Instances
) -> tuple[Tensor, Tensor]:
    """One image's R proposals -> (R, K, 4) boxes and (R, K + 1) logits, background last."""
    levels = [features[name] for name in roi_heads.box_in_features]
    pooled = roi_heads.box_pooler(levels, [proposals.proposal_boxes])
    logits, deltas = roi_heads.box_predictor(roi_heads.box_head(pooled))
    transform = roi_heads.box_predictor.box2box_transform
    boxes = transform.apply_deltas(deltas, proposals.proposal_boxes.tensor)
    boxes = boxes.view(-1, roi_heads.box_predictor.bbox_pred.out_features // 4, 4)
    return boxes.expand(-1, roi_heads.num_classes, -1), logits


def mask_logits(
    roi_heads: StandardROIHeads, features: dict[str, Tensor], boxes: list[Boxes], classes: Tensor
) -> Tensor:
    """The N boxes of all images and their (N,) classes -> (N, M, M) logits of those classes."""
    levels = [features[name] for name in roi_heads.mask_in_features]
    logits = roi_heads.mask_head.layers(roi_heads.mask_pooler(levels, boxes))
    if logits.shape[1] == 1:
        return logits[:, 0]
    side = int(logits.shape[2])
    return logits.gather(1, classes.view(-1, 1, 1, 1).expand(-1, 1, side, side))[:, 0]
