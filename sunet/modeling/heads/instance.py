"""The Instance Thing Branch (SUNet, figure 4): Detectron2's Mask R-CNN heads, read as logits."""

import torch
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn

from sunet.modeling.fusion import Fusion
from sunet.modeling.heads.rpn import SparseRPN
from sunet.modeling.semantic_logits import in_chunks
from sunet.ops.roi_align import ChannelsLastPooler
from sunet.structures.box_masks import Size
from sunet.utils.errors import InputError

# How many regions go through the box head, and through the mask head, at a time.
BOX_CHUNK, MASK_CHUNK = 2048, 256
# Each object takes several proposals. With this many objects, or a quarter as many as there are
# proposals, others may have been crowded out.
CROWD = 50
SURE = 1.0  # the logit of an anchor with about three chances in four


def check_roi_heads(heads: nn.Module) -> None:
    """Refuse heads whose boxes and masks cannot be read as logits."""
    mask_head = getattr(heads, "mask_head", None)
    if not isinstance(heads, StandardROIHeads) or not hasattr(mask_head, "layers"):
        raise InputError(
            f"{type(heads).__name__} cannot be the ROI heads. They must derive from "
            "StandardROIHeads or CascadeROIHeads, with MODEL.MASK_ON, and their mask head needs "
            "`layers(pooled)`, which returns (N, K, M, M) logits"
        )
    for predictor in (m for m in heads.modules() if isinstance(m, FastRCNNOutputLayers)):
        own_scores = type(predictor).predict_probs is not FastRCNNOutputLayers.predict_probs
        if own_scores or getattr(predictor, "use_sigmoid_ce", False):
            raise InputError(
                f"{type(predictor).__name__} cannot be the box predictor: its class scores must "
                "be the softmax of its logits"
            )


def for_pooling(heads: StandardROIHeads, features: dict[str, Tensor]) -> dict[str, Tensor]:
    """Detectron2's own poolers round the boxes to the features' precision, so they get fp32."""
    if all(isinstance(p, ChannelsLastPooler) for p in (heads.box_pooler, heads.mask_pooler)):
        return features
    return {name: level.float() for name, level in features.items()}


def find_candidates(
    rpn: nn.Module,
    heads: StandardROIHeads,
    fusion: Fusion,
    image: ImageList,
    features: dict[str, Tensor],
    more: bool | Tensor,
) -> tuple[Tensor, Tensor]:
    """One image's boxes and logits, as `score_proposals` gives them.

    With `more`, an image in which the fusion would select a crowd gets further proposals.
    """
    size: Size = image.image_sizes[0]

    def score(proposals: Instances) -> tuple[Tensor, Tensor]:
        return score_proposals(heads, features, proposals.proposal_boxes.tensor, size)

    if more is False or not isinstance(rpn, SparseRPN):
        return score(rpn(image, features)[0][0])
    anchors = rpn.score_anchors(features)
    boxes, logits = score(rpn.predict_proposals(*anchors, [size])[0])
    found = fusion.select(boxes, logits.softmax(dim=1), size).scores
    # Both stages must see the crowd, as an untrained model finds doubtful objects everywhere.
    # The counts stay tensors, so that a traced graph decides anew for each picture.
    sure = (torch.cat(anchors[1], dim=1) > SURE).sum()
    wanted = (sure.minimum((found >= 0).sum()) >= min(CROWD, rpn.post_nms_topk[False] / 4)) & more
    if not (torch.jit.is_tracing() or wanted):
        return boxes, logits
    more_boxes, more_logits = score(rpn.likely_proposals(anchors, size, wanted))
    count = wanted * more_logits.shape[0]
    return torch.cat([boxes, more_boxes[:count]]), torch.cat([logits, more_logits[:count]])


def score_proposals(
    heads: StandardROIHeads, features: dict[str, Tensor], proposals: Tensor, size: Size
) -> tuple[Tensor, Tensor]:
    """One image's (R, 4) proposals -> (R, K, 4) boxes and (R, K + 1) logits, background last.

    Each stage of a cascade refines the boxes of the one before, and their probabilities are
    averaged.
    """
    levels = [features[name] for name in heads.box_in_features]
    is_cascade = isinstance(heads, CascadeROIHeads)
    stages = (
        zip(heads.box_head, heads.box_predictor)
        if is_cascade
        else [(heads.box_head, heads.box_predictor)]
    )
    regions = Boxes(proposals)
    logits: list[Tensor] = []
    for head, predictor in stages:
        if logits:
            regions.clip(size)
        chunks = in_chunks(regions.tensor, BOX_CHUNK)
        outputs = [predictor(head(heads.box_pooler(levels, [Boxes(chunk)]))) for chunk in chunks]
        scores, deltas = (torch.cat(output).float() for output in zip(*outputs))
        logits.append(scores)
        boxes = predictor.box2box_transform.apply_deltas(deltas, regions.tensor)
        regions = Boxes(boxes) if is_cascade else regions
    boxes = boxes.view(-1, int(deltas.shape[1]) // 4, 4).expand(-1, heads.num_classes, -1)
    return boxes, torch.stack(logits).softmax(dim=2).mean(dim=0).log() if is_cascade else logits[0]


def mask_logits(
    heads: StandardROIHeads, features: dict[str, Tensor], boxes: list[Boxes], classes: Tensor
) -> Tensor:
    """The N boxes of all images and their (N,) classes -> (N, M, M) logits of those classes."""
    levels = [features[name] for name in heads.mask_in_features]
    logits = heads.mask_head.layers(heads.mask_pooler(levels, boxes)).float()
    if logits.shape[1] == 1:
        return logits[:, 0]
    side = int(logits.shape[2])
    return logits.gather(1, classes.view(-1, 1, 1, 1).expand(-1, 1, side, side))[:, 0]
