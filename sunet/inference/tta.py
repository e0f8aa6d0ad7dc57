"""Test-time augmentation: the evidence of flipped and rescaled views, merged and fused once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from detectron2.structures import Boxes
from torch import Tensor
from torch.nn import functional as F

from sunet.data.mapper import to_network_image
from sunet.modeling.evidence import Evidence
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import Size
from sunet.utils.errors import InputError

View = tuple[Evidence, bool]  # and whether its image was flipped


def observe_augmented(
    observe: Callable[[Tensor], Evidence], sample: dict[str, Any], cfg: CfgNode
) -> Evidence:
    """`observe` runs the network on one image. The result is in the frame of the largest view."""
    picture, plain = sample["picture"], sample["image"]
    views = []
    for size in view_sizes(picture.shape[:2], plain.shape[1:], cfg):
        resized = T.ResizeTransform(*picture.shape[:2], *size).apply_image
        image = (
            plain
            if size == plain.shape[1:]
            else to_network_image(resized(picture), cfg.INPUT.FORMAT)
        )
        views.append((observe(image), False))
        if cfg.TEST.AUG.FLIP:
            views.append((observe(image.flip(2)), True))
    return merge_views(views)


def view_sizes(original: Size, plain: Size, cfg: CfgNode) -> list[Size]:
    """Detectron2's short sides if any are set, and else scales of the plain size; largest first."""
    shape, longest = T.ResizeShortestEdge.get_output_shape, cfg.TEST.AUG.MAX_SIZE
    sizes = [
        shape(*original, side, longest) if side else original for side in cfg.TEST.AUG.MIN_SIZES
    ]
    sizes = sizes or [
        plain if scale == 1 else shape(*plain, scale * min(plain), longest)
        for scale in cfg.SUNET.INPUT.TTA_SCALES
    ]
    if not sizes:
        raise InputError("TEST.AUG.MIN_SIZES and SUNET.INPUT.TTA_SCALES are both empty; set one")
    return sorted({(max(height, 1), max(width, 1)) for height, width in sizes}, reverse=True)


def merge_views(views: list[View]) -> Evidence:
    """Average semantic and mask logits. All boxes become candidates, for NMS to merge."""
    frame = views[0][0].semantic

    def mask_logits(boxes: Boxes, classes: Tensor) -> Tensor:
        logits = []
        for view, flipped in views:
            own = _move_boxes(boxes.tensor, frame.size, view.semantic.size, flipped)
            masks = view.mask_logits(Boxes(own), classes)
            logits.append(masks.flip(2) if flipped else masks)
        return torch.stack(logits).mean(dim=0)

    semantic = frame.values.clone()
    for view, flipped in views[1:]:
        semantic += _resample(view.semantic, flipped, frame)
    boxes = [_move_boxes(v.boxes, v.semantic.size, frame.size, flipped) for v, flipped in views]
    logits = torch.cat([view.class_logits for view, _ in views])
    return Evidence(
        replace(frame, values=semantic / len(views)), torch.cat(boxes), logits, mask_logits
    )


def _move_boxes(boxes: Tensor, source: Size, target: Size, flip: bool) -> Tensor:
    """(..., 4) boxes from one view's pixels to another's."""
    x0, y0, x1, y1 = boxes.unbind(dim=-1)
    if flip:
        x0, x1 = source[1] - x1, source[1] - x0
    down, across = target[0] / source[0], target[1] / source[1]
    return torch.stack([x0 * across, y0 * down, x1 * across, y1 * down], dim=-1)


def _resample(view: SemanticLogits, flipped: bool, frame: SemanticLogits) -> Tensor:
    """A view's logits at the cells of the frame. The two are padded by different amounts."""

    def positions(axis: int) -> Tensor:
        cells = torch.arange(frame.values.shape[1 + axis], device=frame.values.device)
        across_image = (cells + 0.5) * frame.stride / frame.size[axis]
        across_image = 1 - across_image if flipped and axis == 1 else across_image
        padded = view.values.shape[1 + axis] * view.stride
        return 2 * across_image * view.size[axis] / padded - 1

    grid = torch.stack(torch.meshgrid(positions(1), positions(0), indexing="xy"), dim=2)
    return F.grid_sample(view.values[None], grid[None], padding_mode="border", align_corners=False)[
        0
    ]
