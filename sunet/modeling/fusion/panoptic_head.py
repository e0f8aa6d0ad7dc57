"""UPSNet's panoptic head (Xiong et al., 2019), the Panoptic Fusion Module of SUNet's figure 4.

For instance i, A_i is its class's semantic logit and Y_i its mask logit; both are 0 outside its
box. The panoptic logits of a pixel are

    X[s]                           for each stuff class
    A_i + Y_i                      for each instance
    max_k X[S + k] − max_i A_i     for "unknown": a thing that no instance explains
"""

import math
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import nms
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from sunet.modeling.detections import detect
from sunet.modeling.fusion.base import FUSION_REGISTRY, Fusion, MaskHead, PanopticOutput, prune
from sunet.modeling.label_maps import relabel, resize_labels
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import BoxMasks, Size, Window, pixel_windows

IGNORE = -1


@FUSION_REGISTRY.register()
class PanopticHead(Fusion):
    """Trained densely at the semantic stride; applied inside each box at full resolution.

    Args:
        keep_fraction: share of the true instances that a training step is given. The others
            teach the unknown channel, which does not exist at 1.0.
        loss_weight: λp.
    """

    @configurable
    def __init__(
        self, *, keep_fraction: float = 0.7, loss_weight: float = 0.5, **thresholds: Any
    ) -> None:
        super().__init__(**thresholds)
        self.keep_fraction = keep_fraction
        self.has_unknown = keep_fraction < 1
        self.loss_weight = loss_weight

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            **super().from_config(cfg),
            "keep_fraction": cfg.SUNET.FUSION.KEEP_FRACTION,
            "loss_weight": cfg.SUNET.LOSS.PANOPTIC_WEIGHT,
        }

    def select(self, boxes: Tensor, scores: Tensor, size: Size) -> Instances:
        """One NMS across all classes, since a pixel has only one."""
        candidates = detect(boxes, scores, size, self.score_threshold, nms_threshold=1.0, most=-1)
        kept = nms(candidates.pred_boxes.tensor, candidates.scores, self.nms_threshold)
        return candidates[kept[: self.max_detections]]

    def forward(self, semantic: SemanticLogits, things: Instances, size: Size) -> PanopticOutput:
        windows = pixel_windows(things.pred_boxes.tensor)
        masks = BoxMasks(things.mask_logits, windows, semantic.size, fade=False)
        classes = things.pred_classes.tolist()
        survivors = prune(masks, classes, self.overlap_threshold)
        owners = resize_labels(self._compete(semantic, masks, classes, survivors), size)
        owners, areas = _class_vote(
            owners, resize_labels(semantic.labels, size), semantic, len(things)
        )
        return self.number_segments(owners, things, semantic, areas)

    def _compete(
        self, semantic: SemanticLogits, masks: BoxMasks, classes: list[int], survivors: list[int]
    ) -> Tensor:
        """(H, W) owners by the argmax of the panoptic logits, as a running maximum."""
        stuff_logit, stuff_class = semantic.best_stuff
        best, owners = stuff_logit.clone(), stuff_class.int() + 1
        # The zeros outside a box take part in max_i A_i wherever any box is missing.
        absent = torch.zeros_like(best)
        if survivors:
            absent[_intersection([masks.windows[index] for index in survivors])] = -math.inf
        explained = absent.clone()
        for index in survivors:
            window = masks.windows[index]
            class_logit = semantic.thing_in_window(classes[index], window)
            explained[window].clamp_(min=class_logit)
            logit = masks[index].add_(class_logit)
            owners[window].masked_fill_(logit > best[window], 1 + semantic.num_stuff + index)
            best[window].clamp_(min=logit)

        # An instance must not win pixels outside its box by its zeros: those become void.
        void = absent > best if survivors else torch.zeros_like(best, dtype=torch.bool)
        if self.has_unknown:
            void |= semantic.best_thing[0] - explained > best
        return owners.masked_fill_(void, 0)

    def losses(
        self,
        logits: list[SemanticLogits],
        labels: list[Tensor],
        truth: list[Instances],
        mask_head: MaskHead,
    ) -> dict[str, Tensor]:
        if not self.loss_weight:
            return {}
        kept = [self._draw(instances) for instances in truth]
        classes = torch.cat([instances.gt_classes for instances in kept])
        masks = mask_head([instances.gt_boxes for instances in kept], classes)
        with torch.autocast(masks.device.type, enabled=False):
            per_image = map(self.image_loss, logits, labels, kept, masks.split([*map(len, kept)]))
            return {"loss_panoptic": self.loss_weight * torch.stack([*per_image]).mean()}

    def _draw(self, instances: Instances) -> Instances:
        count = max(int(self.keep_fraction * len(instances) + 1e-9), 1)
        order = torch.randperm(len(instances), device=instances.gt_classes.device)
        return instances[order[:count]]

    def image_loss(
        self, semantic: SemanticLogits, labels: Tensor, kept: Instances, mask_logits: Tensor
    ) -> Tensor:
        """Cross-entropy of the (S + N + 1, h, w) panoptic logits, averaged over all h·w pixels."""
        stride, num_stuff = semantic.stride, semantic.num_stuff
        stuff, thing = semantic.values[:num_stuff], semantic.values[num_stuff:]
        height, width = stuff.shape[1:]

        windows = pixel_windows(kept.gt_boxes.tensor, stride)
        pasted = thing.new_zeros(len(kept), height, width)
        inside = torch.zeros_like(pasted)
        masks = BoxMasks(mask_logits, windows, (height, width), fade=False)
        for index, (window, values) in enumerate(masks):
            pasted[index][window] = values
            inside[index][window] = 1
        class_logits = thing.index_select(0, kept.gt_classes.clamp(max=len(thing) - 1)) * inside
        channels = [stuff, class_logits + pasted]
        if self.has_unknown:
            explained = class_logits.max(dim=0).values if len(kept) else 0
            channels.append((thing.max(dim=0).values - explained)[None])

        target = labels[::stride, ::stride]
        unknown = num_stuff + len(kept) if self.has_unknown else IGNORE
        target = torch.where(target >= num_stuff, unknown, target.clamp(min=IGNORE))
        for index, mask in enumerate(kept.gt_masks.subsampled(stride)):
            target.masked_fill_(mask, num_stuff + index)
        target = F.pad(target, (0, width - target.shape[1], 0, height - len(target)), value=IGNORE)
        loss = F.cross_entropy(
            torch.cat(channels)[None], target[None], ignore_index=IGNORE, reduction="sum"
        )
        return loss / (height * width)


def _intersection(windows: list[Window]) -> Window:
    rows, columns = (
        slice(max(span.start for span in spans), min(span.stop for span in spans))
        for spans in zip(*windows)
    )
    return rows, columns


def _class_vote(
    owners: Tensor, labels: Tensor, semantic: SemanticLogits, num_instances: int
) -> tuple[Tensor, Tensor]:
    """Give an instance to a stuff class that the semantic labels see in half of it or more.

    Returns the new (H, W) owners, and the area of each owner.
    """
    count, num_classes = 1 + semantic.num_stuff + num_instances, len(semantic.values)
    pairs = torch.add(labels, owners, alpha=num_classes).flatten()
    votes = pairs.bincount(minlength=count * num_classes).view(count, num_classes)
    areas = votes.sum(dim=1)
    share, favourite = votes.max(dim=1)
    owner = torch.arange(count, device=owners.device)
    outvoted = (
        (owner > semantic.num_stuff) & (favourite < semantic.num_stuff) & (2 * share >= areas)
    )
    heir = torch.where(outvoted, favourite + 1, owner)
    return relabel(owners, heir.int()), torch.zeros_like(areas).index_add_(0, heir, areas)
