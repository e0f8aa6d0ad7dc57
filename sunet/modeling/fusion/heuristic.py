"""Panoptic FPN's merge (Kirillov et al., 2019): masks by falling score, over the stuff."""

from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Instances

from sunet.modeling.fusion.base import FUSION_REGISTRY, Fusion, PanopticOutput, prune, stuff_owners
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import BoxMasks, Size


@FUSION_REGISTRY.register()
class HeuristicMerge(Fusion):
    """Gives the segments of Detectron2's `PanopticFPN`, so it works at the output's size."""

    def forward(self, semantic: SemanticLogits, things: Instances, size: Size) -> PanopticOutput:
        things = detector_postprocess(things, *size)
        masks = BoxMasks(things.mask_logits.sigmoid(), things.pred_boxes.tensor, size, fade=True)
        owners = stuff_owners(semantic.labels_at(size), semantic.num_stuff)
        for index in reversed(prune(masks, [0] * len(masks), self.overlap_threshold, level=0.5)):
            owner = 1 + semantic.num_stuff + index
            owners[masks.windows[index]].masked_fill_(masks[index] > 0.5, owner)
        return self.number_segments(owners, things, semantic)
