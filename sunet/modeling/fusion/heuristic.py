"""Panoptic FPN's merge (Kirillov et al., 2019): masks by falling score, over the stuff."""

import math

import torch
from detectron2.structures import Instances
from torch import Tensor

from sunet.modeling.fusion.base import FUSION_REGISTRY, Fusion
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import Size, corners, paste, plan_pasting, put

MOST_PIXELS = 2**24  # A larger output is enlarged from this many, which bounds the memory.


@FUSION_REGISTRY.register()
class HeuristicMerge(Fusion):
    """Gives the segments of Detectron2's `PanopticFPN`, so it works at the output's size."""

    def assign(self, semantic: SemanticLogits, things: Instances, size: Size) -> Tensor:
        resized = things.pred_boxes.clone()
        if size != semantic.size:
            shrink = min(math.sqrt(MOST_PIXELS / (size[0] * size[1])), 1)
            size = math.ceil(shrink * size[0]), math.ceil(shrink * size[1])
            resized.scale(size[1] / semantic.size[1], size[0] / semantic.size[0])
            resized.clip(size)
        masks, boxes = things.mask_logits.sigmoid(), resized.tensor
        kept = self.prune(masks, boxes, size, fade=True, level=0.5)
        return _paint(
            semantic.numbering.stuff_owners(semantic.labels_at(size)),
            (semantic.numbering.first_object + kept).int(),
            masks[kept],
            *plan_pasting(boxes[kept], size, int(masks.shape[1]), True),
        )


@torch.jit.script_if_tracing
def _paint(
    owners: Tensor, objects: Tensor, masks: Tensor, weights: Tensor, places: Tensor
) -> Tensor:
    """Paint the masks of these objects over the (H, W) owners, the best one last."""
    for step in range(masks.size(0)):
        n = masks.size(0) - 1 - step
        x0, y0, x1, y1 = corners(places[n])
        mask = paste(masks[n], weights, places[n]) > 0.5
        owners = put(owners, torch.where(mask, objects[n], owners[y0:y1, x0:x1]), places[n])
    return owners
