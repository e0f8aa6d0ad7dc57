"""From scored boxes to detections."""

from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import batched_nms

from sunet.structures.box_masks import Size


def detect(
    boxes: Tensor,
    scores: Tensor,
    size: Size,
    threshold: float,
    nms_threshold: float,
    across_classes: bool = False,
) -> Instances:
    """Detectron2's score threshold and NMS, in a form that can be traced.

    Args:
        boxes, scores: (R, K, 4) and (R, K + 1), background last.
        across_classes: let a box suppress those of other classes too.

    Returns:
        `pred_boxes`, `scores` and `pred_classes`, best first.
    """
    rows, classes = (scores[:, :-1] > threshold).nonzero().unbind(dim=1)
    found, scores = Boxes(boxes[rows, classes].nan_to_num()), scores[rows, classes]
    found.clip(size)
    kept = batched_nms(found.tensor, scores, classes * int(not across_classes), nms_threshold)
    return Instances(size, pred_boxes=found, scores=scores, pred_classes=classes)[kept]
