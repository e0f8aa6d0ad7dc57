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
from detectron2.structures import Instances
from torch import Tensor
from torch.nn import functional as F

from sunet.modeling.detections import detect
from sunet.modeling.fusion.base import FUSION_REGISTRY, Fusion, MaskHead
from sunet.modeling.label_maps import relabel, resized_tally
from sunet.modeling.semantic_logits import SemanticLogits, upsampled_window
from sunet.structures.box_masks import (
    BoxMasks,
    Size,
    corners,
    on_host,
    paste,
    pixel_bounds,
    pixel_windows,
    plan_pasting,
    put,
)
from sunet.structures.masks import object_map

IGNORE = -1
# The loss needs a map for each object. In a larger crowd it samples this many and ignores the rest.
MOST_TRAINED = 256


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
        return detect(
            boxes, scores, size, self.score_threshold, self.nms_threshold, across_classes=True
        )

    def assign(self, semantic: SemanticLogits, things: Instances, size: Size) -> Tensor:
        numbering, masks, classes = semantic.numbering, things.mask_logits, things.pred_classes
        windows = pixel_windows(things.pred_boxes.tensor)
        kept = self.prune(masks, windows, semantic.size, fade=False, groups=classes)
        bounds = pixel_bounds(windows[kept], semantic.size)
        weights, places = plan_pasting(windows[kept], semantic.size, int(masks.shape[1]), False)
        stuff_logit, stuff_channel = semantic.best_stuff
        # The zeros outside a box take part in max_i A_i, wherever some box is missing.
        in_all = _in_all_boxes(bounds, semantic.size)
        best, owners, explained = _compete(
            stuff_logit.clone(),
            numbering.stuff_owners(stuff_channel),
            torch.zeros_like(stuff_logit).masked_fill(in_all & (kept >= 0).any(), -math.inf),
            (numbering.first_object + kept).int(),
            masks[kept],
            weights,
            places,
            semantic.values,
            on_host(numbering.thing_channels(classes[kept])),
            semantic.stride,
        )
        # An object must not win pixels outside its box by its zeros, so those become void.
        void = (best < 0) & ~in_all
        if self.has_unknown:
            void = void | (semantic.best_thing[0] - explained > best)
        return _class_vote(owners.masked_fill(void, 0), semantic, classes, size)

    def losses(
        self,
        logits: list[SemanticLogits],
        labels: list[Tensor],
        truth: list[Instances],
        mask_head: MaskHead,
    ) -> dict[str, Tensor]:
        if not self.loss_weight:
            return {}
        kept, surplus = zip(*map(self._draw, truth))
        classes = torch.cat([objects.gt_classes for objects in kept])
        masks = mask_head([objects.gt_boxes for objects in kept], classes)
        with torch.autocast(masks.device.type, enabled=False):
            each = masks.split([*map(len, kept)])
            per_image = map(self.image_loss, logits, labels, kept, each, surplus)
            return {"loss_panoptic": self.loss_weight * torch.stack([*per_image]).mean()}

    def _draw(self, objects: Instances) -> tuple[Instances, Instances]:
        """The true objects that a step is given, and those beyond `MOST_TRAINED`."""
        count = max(int(self.keep_fraction * min(len(objects), MOST_TRAINED) + 1e-9), 1)
        order = torch.randperm(len(objects), device=objects.gt_classes.device)
        return objects[order[:count]], objects[order[MOST_TRAINED:]]

    def image_loss(
        self,
        semantic: SemanticLogits,
        labels: Tensor,
        kept: Instances,
        mask_logits: Tensor,
        ignored: Instances | None = None,
    ) -> Tensor:
        """Cross-entropy of the (S + N + 1, h, w) panoptic logits, averaged over all h·w pixels."""
        stride, num_stuff = semantic.stride, semantic.numbering.num_stuff
        stuff, thing = semantic.values[:num_stuff], semantic.values[num_stuff:]
        height, width = stuff.shape[1:]

        windows = pixel_windows(kept.gt_boxes.tensor, stride)
        pasted, inside = (
            [thing.new_zeros(0, height, width)],
            thing.new_zeros(len(kept), height, width),
        )
        masks = BoxMasks(mask_logits, windows, (height, width), fade=False)
        for index, ((rows, columns), values) in enumerate(masks):
            margins = columns.start, width - columns.stop, rows.start, height - rows.stop
            pasted.append(F.pad(values, margins)[None])
            inside[index, rows, columns] = 1
        own = semantic.numbering.thing_channels(kept.gt_classes) - num_stuff
        class_logits = thing.index_select(0, own) * inside
        channels = [stuff, class_logits + torch.cat(pasted)]
        if self.has_unknown:
            explained = class_logits.max(dim=0).values if len(kept) else 0
            channels.append((thing.max(dim=0).values - explained)[None])

        target = labels[::stride, ::stride]
        unknown = num_stuff + len(kept) if self.has_unknown else IGNORE
        target = torch.where(target >= num_stuff, unknown, target.clamp(min=IGNORE))
        if ignored:
            target = target.masked_fill(object_map(ignored, stride) >= 0, IGNORE)
        if len(kept):
            objects = object_map(kept, stride)
            target = torch.where(objects >= 0, num_stuff + objects, target)
        target = F.pad(target, (0, width - target.shape[1], 0, height - len(target)), value=IGNORE)
        loss = F.cross_entropy(
            torch.cat(channels)[None], target[None], ignore_index=IGNORE, reduction="sum"
        )
        return loss / (height * width)


@torch.jit.script_if_tracing
def _compete(
    best: Tensor,
    owners: Tensor,
    explained: Tensor,
    objects: Tensor,
    masks: Tensor,
    weights: Tensor,
    places: Tensor,
    logits: Tensor,
    channels: Tensor,
    stride: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Running maxima over the objects, each (H, W): the best logit, its owner, and max_i A_i."""
    for n in range(masks.size(0)):
        x0, y0, x1, y1 = corners(places[n])
        class_logit = upsampled_window(logits[int(channels[n])], stride, places[n])
        logit = paste(masks[n], weights, places[n]) + class_logit
        rival = best[y0:y1, x0:x1]
        owners = put(
            owners, torch.where(logit > rival, objects[n], owners[y0:y1, x0:x1]), places[n]
        )
        best = put(best, torch.maximum(logit, rival), places[n])
        explained = put(explained, torch.maximum(class_logit, explained[y0:y1, x0:x1]), places[n])
    return best, owners, explained


def _in_all_boxes(bounds: Tensor, size: Size) -> Tensor:
    """(H, W) whether no one of the (N, 4) bounds leaves a pixel out."""
    along = []
    for axis, side in zip((1, 0), size):
        pixels = torch.arange(side, device=bounds.device)[:, None]
        outside = (pixels < bounds[:, axis]) | (pixels >= bounds[:, axis + 2])
        along.append(F.pad(outside.int(), (0, 1)).sum(dim=1) == 0)
    return along[0][:, None] & along[1]


def _class_vote(owners: Tensor, semantic: SemanticLogits, things: Tensor, size: Size) -> Tensor:
    """Give an object to a stuff class that the semantic labels see in half of it, at `size`."""
    numbering = semantic.numbering
    count, channels = numbering.first_object + things.shape[0], numbering.num_channels
    votes = resized_tally(owners * channels + semantic.labels, count * channels, size).view(
        -1, channels
    )
    share, favourite = votes.max(dim=1)
    owner, heir = torch.arange(count, device=owners.device), numbering.stuff_owners(favourite)
    outvoted = (owner >= numbering.first_object) & (heir > 0) & (2 * share >= votes.sum(dim=1))
    return relabel(owners, torch.where(outvoted, heir, owner).int())
