"""The interface of a fusion rule, and the steps that the rules share.

A rule gives each pixel an *owner*: void, a stuff class or an object (see `Numbering`). The same
code runs in torch and is traced into the ONNX graph. So loops over objects are functions of tensors
and numbers that `script_if_tracing` can compile. Nothing waits on the device once per object.
"""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.structures import Boxes, Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from sunet.modeling.detections import detect
from sunet.modeling.fusion.segments import Segments, number_segments
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import Size, corners, on_host, paste, plan_pasting, put
from sunet.structures.numbering import NO_CLASS, Numbering
from sunet.structures.segments import MAX_SEGMENTS

FUSION_REGISTRY = Registry("SUNET_FUSION")

MaskHead = Callable[[list[Boxes], Tensor], Tensor]


class Fusion(nn.Module):
    """Base of the rules that merge the two branches. It holds all of a model's thresholds.

    A rule defines `assign`. It may have parameters, which it trains through `losses`.

    Args:
        score_threshold, nms_threshold, max_detections: choose the detections that take part.
        overlap_threshold: a mask is dropped if better ones cover more than this share of it.
        stuff_area_limit: stuff classes with fewer pixels, at the output size, become void.
        min_expected_iou: so do small segments whose expected IoU is lower.
        ap_score_threshold: chooses the detections that mask AP ranks.
    """

    @configurable
    def __init__(
        self,
        *,
        score_threshold: float,
        overlap_threshold: float,
        stuff_area_limit: int,
        min_expected_iou: float = 0.0,
        nms_threshold: float = 0.5,
        max_detections: int = 100,
        ap_score_threshold: float = 0.05,
    ) -> None:
        super().__init__()
        self.score_threshold = score_threshold
        self.overlap_threshold = overlap_threshold
        self.stuff_area_limit = stuff_area_limit
        self.min_expected_iou = min_expected_iou
        self.nms_threshold = nms_threshold
        self.max_detections = max_detections
        self.ap_score_threshold = ap_score_threshold

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        combine = cfg.MODEL.PANOPTIC_FPN.COMBINE
        return {
            "score_threshold": combine.INSTANCES_CONFIDENCE_THRESH,
            "overlap_threshold": combine.OVERLAP_THRESH,
            "stuff_area_limit": combine.STUFF_AREA_LIMIT,
            "min_expected_iou": cfg.SUNET.FUSION.MIN_EXPECTED_IOU,
            "nms_threshold": cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST,
            "max_detections": cfg.TEST.DETECTIONS_PER_IMAGE,
            "ap_score_threshold": cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST,
        }

    def select(self, boxes: Tensor, scores: Tensor, size: Size) -> Instances:
        """(R, K, 4) boxes and (R, K + 1) scores -> the detections to fuse, best first."""
        return detect(boxes, scores, size, self.score_threshold, self.nms_threshold)

    def limit(self, numbering: Numbering, more: bool) -> int:
        """How many of the selected detections take part."""
        most = MAX_SEGMENTS - numbering.num_stuff
        return most if more or self.max_detections < 0 else min(self.max_detections, most)

    def rank(
        self,
        semantic: SemanticLogits,
        boxes: Tensor,
        scores: Tensor,
        limit: int,
        masks_of: Callable[[Instances], Tensor],
    ) -> Instances:
        """The detections that mask AP ranks, with `mask_logits`. They may overlap and be doubtful.

        These are Mask R-CNN's own. There are at most `limit`, and none is of a hidden class.
        """
        found = detect(boxes, scores, semantic.size, self.ap_score_threshold, self.nms_threshold)
        found = found[semantic.numbering.reported_things(found.pred_classes) != NO_CLASS][:limit]
        found.mask_logits = masks_of(found)
        return found

    def assign(self, semantic: SemanticLogits, things: Instances, size: Size) -> Tensor:
        """The int32 owner of each pixel, at any resolution; the output will have this `size`.

        Args:
            things: what `select` chose, with (N, M, M) `mask_logits` added.
        """
        raise NotImplementedError

    def forward(self, semantic: SemanticLogits, things: Instances, size: Size) -> Segments:
        """Fuse one image."""
        numbering = semantic.numbering
        if numbering.num_things:
            owners = self.assign(semantic, things, size)
        else:
            owners = numbering.stuff_owners(semantic.labels)
        return number_segments(
            owners, things, semantic, size, self.stuff_area_limit, self.min_expected_iou
        )

    def losses(
        self,
        logits: list[SemanticLogits],
        labels: list[Tensor],
        truth: list[Instances],
        mask_head: MaskHead,
    ) -> dict[str, Tensor]:
        """Training losses, for a rule that has any. `labels` are (H, W), negative where ignored."""
        return {}

    def prune(
        self,
        masks: Tensor,
        boxes: Tensor,
        size: Size,
        *,
        fade: bool,
        level: float = 0.0,
        groups: Tensor | None = None,
    ) -> Tensor:
        """The indices to keep, of (N, M, M) masks that are sorted by falling score.

        Each is pasted into its box and cut at `level`. It goes if it is empty, or if more than
        `overlap_threshold` of it lies under masks of its own group that were kept before it.
        """
        count = boxes.shape[0]
        index = torch.arange(count, device=boxes.device)
        groups = torch.zeros_like(index) if groups is None else groups
        order = on_host((groups * count + index).argsort())
        taken = torch.full(size, -1, dtype=torch.int32, device=boxes.device)
        weights, places = plan_pasting(boxes, size, int(masks.shape[1]), fade)
        threshold = float(self.overlap_threshold)
        keep = _prune(taken, masks, weights, places, groups.int(), order, level, threshold)
        return keep.nonzero()[:, 0]


@torch.jit.script_if_tracing
def _prune(
    taken: Tensor,
    masks: Tensor,
    weights: Tensor,
    places: Tensor,
    groups: Tensor,
    order: Tensor,
    level: float,
    threshold: float,
) -> Tensor:
    """`order` goes group by group, and `taken` marks each pixel with the last group to claim it."""
    keep = torch.zeros_like(groups)
    for step in range(masks.size(0)):
        n = int(order[step])
        x0, y0, x1, y1 = corners(places[n])
        mask, region = paste(masks[n], weights, places[n]) > level, taken[y0:y1, x0:x1]
        covered = (mask & (region == groups[n])).float().sum()
        kept = covered / mask.float().sum() <= threshold  # An empty mask's 0/0 fails too.
        taken = put(taken, torch.where(mask & kept, groups[n], region), places[n])
        keep[n] = kept.to(torch.int32)
    return keep
