"""The Instance Thing Branch (SUNet, figure 4): Detectron2's Mask R-CNN heads, read as logits."""

import torch
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes
from torch import Tensor, nn

from sunet.modeling.semantic_logits import in_chunks
from sunet.ops.roi_align import ChannelsLastPooler
from sunet.structures.box_masks import Size
from sunet.utils.errors import InputError

# How many regions go through the box head, and through the mask head, at a time.
BOX_CHUNK, MASK_CHUNK = 2048, 256


def check_roi_heads(heads: nn.Module) -> None:
    """Refuse heads whose boxes and masks cannot be read as logits."""
    mask_head = getattr(heads, "mask_head", None)
    if not isinstance(heads, StandardROIHeads) or not hasattr(mask_head, "layers"):
        raise InputError(
            f"{type(heads).__name__} cannot be the ROI heads. They must derive from "
            "StandardROIHeads or CascadeROIHeads, with MODEL.MASK_ON, and their mask head needs "
            "`layers(pooled)`, which returns (N, K, M, M) logits"
        )


def for_pooling(heads: StandardROIHeads, features: dict[str, Tensor]) -> dict[str, Tensor]:
    """Detectron2's own poolers round the boxes to the features' precision, so they get fp32."""
    if all(isinstance(p, ChannelsLastPooler) for p in (heads.box_pooler, heads.mask_pooler)):
        return features
    return {name: level.float() for name, level in features.items()}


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
    regions, logits = Boxes(proposals), []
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
