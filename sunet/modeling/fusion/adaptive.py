"""EfficientPS's adaptive fusion (Mohan and Valada, 2021).

For instance i, with A_i its scaled mask logit and B_i the semantic logit of its class,

    F_i = (σ(A_i) + σ(B_i)) ⊙ (A_i + B_i)

so the two branches amplify each other where they agree. F_i competes with the stuff logits.
"""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.structures import Instances
from torch import Tensor

from sunet.modeling.fusion.base import FUSION_REGISTRY, Fusion
from sunet.modeling.semantic_logits import SemanticLogits, upsampled_window
from sunet.structures.box_masks import Size, corners, on_host, paste, plan_pasting, put


@FUSION_REGISTRY.register()
class AdaptiveFusion(Fusion):
    """An instance competes only inside its box. `mask_scale` is the α in A_i = α·Y_i."""

    @configurable
    def __init__(self, *, mask_scale: float = 4.0, **thresholds: Any) -> None:
        super().__init__(**thresholds)
        self.mask_scale = mask_scale

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {**super().from_config(cfg), "mask_scale": cfg.SUNET.FUSION.MASK_SCALE}

    def assign(self, semantic: SemanticLogits, things: Instances, size: Size) -> Tensor:
        numbering = semantic.numbering
        kept = self.prune(things.mask_logits, things.pred_boxes.tensor, semantic.size, fade=True)
        masks, boxes = things.mask_logits[kept], things.pred_boxes.tensor[kept]
        weights, places = plan_pasting(boxes, semantic.size, int(masks.shape[1]), True)
        return _compete(
            semantic.best_stuff[0].clone(),
            numbering.stuff_owners(semantic.labels),
            (numbering.first_object + kept).int(),
            self.mask_scale * masks,
            boxes,
            weights,
            places,
            semantic.values,
            on_host(numbering.thing_channels(things.pred_classes[kept])),
            semantic.stride,
        )


@torch.jit.script_if_tracing
def _compete(
    best: Tensor,
    owners: Tensor,
    objects: Tensor,
    masks: Tensor,
    boxes: Tensor,
    weights: Tensor,
    places: Tensor,
    logits: Tensor,
    channels: Tensor,
    stride: int,
) -> Tensor:
    """Give each object the pixels of the (H, W) owners where its F_i beats the `best` so far."""
    last = (boxes - 1).round()
    for n in range(masks.size(0)):
        x0, y0, x1, y1 = corners(places[n])
        rows = torch.arange(y0, y1, device=best.device).float().unsqueeze(1)
        columns = torch.arange(x0, x1, device=best.device).float()
        # B_i is zero on the box's outermost pixels.
        inner = (rows > float(y0)) & (rows <= last[n, 3])
        inner = inner & ((columns > float(x0)) & (columns <= last[n, 2]))
        a = paste(masks[n], weights, places[n])
        b = upsampled_window(logits[int(channels[n])], stride, places[n]) * inner.float()
        fused, rival = (a.sigmoid() + b.sigmoid()) * (a + b), best[y0:y1, x0:x1]
        owners = put(
            owners, torch.where(fused > rival, objects[n], owners[y0:y1, x0:x1]), places[n]
        )
        best = put(best, torch.maximum(fused, rival), places[n])
    return owners
