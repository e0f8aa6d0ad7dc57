"""ROI heads for short runs: more examples from each object, and scores that rank by overlap."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, Instances
from detectron2.structures.boxes import matched_pairwise_iou
from torch import Tensor

PASSES = 2
# Each true box also gives this many proposals, whose sides stray by this share of its size.
COPIES, STRAY = 4, 0.12
MOST_COPIES = 256  # in an image
# A box's target score rises from 0 to 1 between these overlaps with its object.
WORTHLESS_IOU, PERFECT_IOU = 0.3, 0.9
# The mask head learns from this many boxes of an image, which fit as well as refined ones do.
MOST_MASKS, MASK_IOU = 24, 0.65


class OverlapScores(FastRCNNOutputLayers):
    """Teaches a score to say how well the predicted box fits, so that NMS keeps the best box."""

    def losses(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> dict[str, Tensor]:
        losses = super().losses(predictions, proposals)
        classes = torch.cat([own.gt_classes for own in proposals])
        with torch.no_grad():
            boxes = Boxes(torch.cat(self.predict_boxes(predictions, proposals)))
            ious = matched_pairwise_iou(boxes, Boxes.cat([own.gt_boxes for own in proposals]))
            target = (ious.nan_to_num() - WORTHLESS_IOU) / (PERFECT_IOU - WORTHLESS_IOU)
        log_p = predictions[0].log_softmax(dim=1)
        of_class, of_background = log_p.gather(1, classes[:, None])[:, 0], log_p[:, -1]
        total = -of_background.lerp(of_class, target.clamp(0, 1)).sum()
        return losses | {"loss_cls": total / max(len(classes), 1)}


@ROI_HEADS_REGISTRY.register()
class RefiningROIHeads(CascadeROIHeads):
    """A cascade whose stages are one box head, run twice. It has no more to learn than one."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        parts = StandardROIHeads._init_box_head(cfg, input_shape)
        head = parts.pop("box_head")
        del parts["box_predictor"]
        transform = Box2BoxTransform(cfg.MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS)
        predictor = OverlapScores(
            cfg, head.output_shape, box2box_transform=transform, cls_agnostic_bbox_reg=True
        )
        matcher = Matcher(cfg.MODEL.ROI_HEADS.IOU_THRESHOLDS[:1], [0, 1])
        stages = {"box_heads": head, "box_predictors": predictor, "proposal_matchers": matcher}
        return parts | {name: [part] * PASSES for name, part in stages.items()}

    @torch.no_grad()
    def label_and_sample_proposals(
        self, proposals: list[Instances], targets: list[Instances]
    ) -> list[Instances]:
        """Strayed copies of the true boxes give examples before the RPN finds any."""
        proposals = [
            Instances.cat([own, _strayed(truth)]) for own, truth in zip(proposals, targets)
        ]
        sampled = super().label_and_sample_proposals(proposals, targets)
        for own in sampled:
            if not own.has("gt_boxes"):  # The image has no objects.
                own.gt_boxes = own.proposal_boxes
        return sampled

    def _forward_mask(self, features: dict[str, Tensor], instances: list[Instances]) -> Any:
        if self.training:
            instances = [
                own[matched_pairwise_iou(own.proposal_boxes, own.gt_boxes) > MASK_IOU][:MOST_MASKS]
                for own in instances
            ]
        return super()._forward_mask(features, instances)


def _strayed(truth: Instances) -> Instances:
    """Proposals around an image's true boxes."""
    corners = truth.gt_boxes.tensor.repeat(COPIES, 1)
    corners = corners[torch.randperm(len(corners))[:MOST_COPIES]]
    sizes = (corners[:, 2:] - corners[:, :2]).repeat(1, 2)
    boxes = Boxes(corners + STRAY * sizes * torch.randn_like(corners))
    boxes.clip(truth.image_size)
    found = Instances(truth.image_size, proposal_boxes=boxes, objectness_logits=corners[:, 0] * 0)
    return found[boxes.nonempty()]
