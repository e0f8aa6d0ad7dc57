"""EfficientPS's adaptive fusion (Mohan and Valada, 2021).

For instance i, with A_i its scaled mask logit and B_i the semantic logit of its class,

    F_i = (σ(A_i) + σ(B_i)) ⊙ (A_i + B_i)

so the two branches amplify each other where they agree. F_i competes with the stuff logits.
"""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.structures import Instances
from torch.nn import functional as F

from sunet.modeling.fusion.base import FUSION_REGISTRY, Fusion, PanopticOutput, prune, stuff_owners
from sunet.modeling.label_maps import resize_labels
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import BoxMasks, Size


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

    def forward(self, semantic: SemanticLogits, things: Instances, size: Size) -> PanopticOutput:
        masks = BoxMasks(things.mask_logits, things.pred_boxes.tensor, semantic.size, fade=True)
        classes, boxes = things.pred_classes.tolist(), things.pred_boxes.tensor.tolist()
        best = semantic.best_stuff[0].clone()
        owners = stuff_owners(semantic.labels, semantic.num_stuff)
        for index in prune(masks, [0] * len(masks), self.overlap_threshold):
            rows, columns = window = masks.windows[index]
            a = masks[index].mul_(self.mask_scale)
            b = semantic.thing_in_window(classes[index], window)
            # B_i is zero on the box's outermost pixels.
            _, _, x1, y1 = boxes[index]
            b[:1] = b[round(y1 - 1) + 1 - rows.start :] = 0
            b[:, :1] = b[:, round(x1 - 1) + 1 - columns.start :] = 0
            fused = (F.sigmoid(a) + F.sigmoid(b)).mul_(a.add_(b))
            owners[window].masked_fill_(fused > best[window], 1 + semantic.num_stuff + index)
            best[window].clamp_(min=fused)
        return self.number_segments(resize_labels(owners, size), things, semantic)
