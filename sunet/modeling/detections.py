"""From scored boxes to detections."""

import torch
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Boxes, Instances
from torch import Tensor

from sunet.structures.box_masks import Size


def detect(
    boxes: Tensor, scores: Tensor, size: Size, threshold: float, nms_threshold: float, most: int
) -> Instances:
    """Detectron2's score threshold and per-class NMS on (R, K, 4) boxes and (R, K + 1) scores."""
    if not len(boxes):
        classes = scores.new_zeros(0, dtype=torch.int64)
        return Instances(
            size, pred_boxes=Boxes([]).to(boxes.device), scores=scores[:, 0], pred_classes=classes
        )
    # It clips the boxes in place, hence the copy.
    return fast_rcnn_inference_single_image(
        boxes.flatten(1).clone(), scores, size, threshold, nms_threshold, most
    )[0]
