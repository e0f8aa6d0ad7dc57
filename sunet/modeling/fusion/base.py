"""The interface of a fusion rule, and the steps that the rules share.

A rule decides an *owner* for each pixel: 0 for void, 1 + s for stuff class s, and 1 + S + i for
instance i. Nothing here waits on the device once per instance.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.structures import Boxes, Instances
from detectron2.utils.registry import Registry
from torch import Tensor, nn

from sunet.modeling.detections import detect
from sunet.modeling.label_maps import relabel, resize_labels
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import BoxMasks, Size

FUSION_REGISTRY = Registry("SUNET_FUSION")

# As a share of the image. Above it, a doubtful label serves users better than a hole.
LARGEST_DROPPED = 0.05

PanopticOutput = tuple[Tensor, list[dict[str, Any]]]
MaskHead = Callable[[list[Boxes], Tensor], Tensor]


class Fusion(nn.Module):
    """Base of the parameter-free rules that merge the two branches.

    Args:
        score_threshold, nms_threshold, max_detections: choose the detections that take part.
        overlap_threshold: a mask is dropped if better ones cover more than this share of it.
        stuff_area_limit: stuff classes with fewer pixels, at the output size, become void.
        min_expected_iou: so do small segments whose `expected_ious` are lower.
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
    ) -> None:
        super().__init__()
        self.score_threshold = score_threshold
        self.overlap_threshold = overlap_threshold
        self.stuff_area_limit = stuff_area_limit
        self.min_expected_iou = min_expected_iou
        self.nms_threshold = nms_threshold
        self.max_detections = max_detections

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
        }

    def select(self, boxes: Tensor, scores: Tensor, size: Size) -> Instances:
        """(R, K, 4) boxes and (R, K + 1) scores -> the detections to fuse, best first."""
        return detect(
            boxes, scores, size, self.score_threshold, self.nms_threshold, self.max_detections
        )

    def forward(self, semantic: SemanticLogits, things: Instances, size: Size) -> PanopticOutput:
        """Fuse one image.

        Args:
            things: what `select` chose, with (N, M, M) `mask_logits` added.
            size: of the output.

        Returns:
            Detectron2's `panoptic_seg`: (H, W) int32 ids, and a dict for each id but 0.
        """
        raise NotImplementedError

    def losses(
        self,
        logits: list[SemanticLogits],
        labels: list[Tensor],
        truth: list[Instances],
        mask_head: MaskHead,
    ) -> dict[str, Tensor]:
        """Training losses, for a rule that has any. `labels` are (H, W), negative where ignored."""
        return {}

    def number_segments(
        self,
        owners: Tensor,
        things: Instances,
        semantic: SemanticLogits,
        areas: Tensor | None = None,
    ) -> PanopticOutput:
        """(H, W) owners -> ids from 1, things first. Small stuff and doubtful segments get none."""
        num_stuff = semantic.num_stuff
        count = 1 + num_stuff + len(things)
        areas = owners.flatten().bincount(minlength=count) if areas is None else areas
        if self.min_expected_iou:
            likely = expected_ious(owners, things.pred_classes, semantic) >= self.min_expected_iou
            areas = areas * (likely | (areas > LARGEST_DROPPED * owners.numel()))
        area = areas.tolist()
        found = [
            (1 + num_stuff + index, {"isthing": True, "category_id": thing_class, "score": score})
            for index, (thing_class, score) in enumerate(
                zip(things.pred_classes.tolist(), things.scores.tolist())
            )
        ]
        found += [
            (1 + stuff, {"isthing": False, "category_id": stuff})
            for stuff in range(num_stuff)
            if area[1 + stuff] >= self.stuff_area_limit
        ]
        ids = [0] * count
        segments: list[dict[str, Any]] = []
        for owner, info in found:
            if area[owner]:
                ids[owner] = len(segments) + 1
                segments.append({"id": ids[owner], **info, "area": area[owner]})
        return relabel(owners, torch.tensor(ids, dtype=torch.int32, device=owners.device)), segments


def prune(
    masks: BoxMasks, groups: Sequence[int], overlap_threshold: float, level: float = 0.0
) -> list[int]:
    """Indices of the masks to keep, of masks sorted by falling score and cut at `level`.

    A mask goes if it is empty, or if more than `overlap_threshold` of it lies under the masks of
    its group that were kept before it.
    """
    device = masks.masks.device
    taken = torch.zeros(masks.size, dtype=torch.bool, device=device)
    keep = torch.zeros(len(masks), dtype=torch.bool, device=device)
    for group in set(groups):
        members = [index for index, own in enumerate(groups) if own == group]
        for index in members:
            mask, region = masks[index] > level, taken[masks.windows[index]]
            area = mask.count_nonzero()
            kept = (mask & region).count_nonzero() / area <= overlap_threshold  # 0/0 fails too
            region |= mask & kept
            keep[index] = kept
        for index in members:
            taken[masks.windows[index]] = False
    return keep.nonzero()[:, 0].tolist()


def expected_ious(owners: Tensor, thing_classes: Tensor, semantic: SemanticLogits) -> Tensor:
    """(1 + S + N,) each owner's IoU with the truth, if the semantic probabilities are right.

    A stuff class is one segment, so its probability elsewhere in the image counts against it.
    An instance is judged on its own pixels. The (H, W) owners are sampled on the logits' grid.
    """
    rows, columns = (-(-side // semantic.stride) for side in semantic.size)
    probabilities = semantic.values[:, :rows, :columns].softmax(dim=0).flatten(1)  # (C, cells)
    cells = resize_labels(owners, (rows, columns)).flatten().long()
    stuff = torch.arange(semantic.num_stuff, device=cells.device)
    things = (thing_classes + semantic.num_stuff).clamp(max=len(probabilities) - 1)
    channels = torch.cat([cells.new_zeros(1), stuff, things])

    own = probabilities.gather(0, channels[cells][None])[0]
    shared = own.new_zeros(len(channels)).index_add_(0, cells, own)
    union = cells.bincount(minlength=len(channels)).float()
    union[1 + stuff] += probabilities[: len(stuff)].sum(dim=1) - shared[1 + stuff]
    return shared / union.clamp(min=1)


def stuff_owners(labels: Tensor, num_stuff: int) -> Tensor:
    """(H, W) semantic labels -> owners, with void where the label is a thing."""
    return (labels + 1).masked_fill_(labels >= num_stuff, 0).int()
