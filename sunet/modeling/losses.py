"""Losses of the semantic branch, for one image at a time."""

import math

import torch
from detectron2.structures import Boxes
from torch import Tensor
from torch.nn import functional as F

from sunet.modeling.semantic_logits import SemanticLogits
from sunet.ops.roi_align import GatherROIAlign

ROI_SIZE = 28
# With more classes than this, the logits of all pixels would take gigabytes.
MOST_DENSE_CLASSES = 256
# Where nothing else decides, "(unlabelled)" learns as if it led another set's stuff by this logit.
UNLABELLED_LEAD = 3.0
OUT_OF_THE_RUNNING = 20.0  # A logit this far behind has no probability to speak of.


def pool_background(logits: Tensor, channels: Tensor) -> Tensor:
    """(C, h, w) logits in which the first of `channels`, "(unlabelled)", stands for all of them.

    A set's background may be stuff that only another set labels. A loss of the pooled logits
    accepts each of those classes there, and so does not undo what the other set teaches.
    """
    own, others = channels[:1], channels[1:]
    pooled = logits[channels].detach().logsumexp(0, keepdim=True)
    # The lead only steers the gradient, as things must beat the whole background in prediction.
    led = torch.cat([logits[own] + UNLABELLED_LEAD, logits[others]]).logsumexp(0, keepdim=True)
    behind = (pooled - OUT_OF_THE_RUNNING).expand(len(others), -1, -1)
    return logits.index_copy(0, channels, torch.cat([pooled + (led - led.detach()), behind]))


def semantic_loss(logits: SemanticLogits, labels: Tensor, hardest_fraction: float = 1.0) -> Tensor:
    """Cross-entropy at full resolution against (H, W) labels, which are -1 where ignored.

    It is the mean over the labelled pixels or, with a `hardest_fraction` below 1, over that share
    of all pixels with the largest loss (EfficientPS). An image with no labels gives 0.
    With very many classes it is estimated from one pixel of each cell, at a random offset.
    """
    # With one row per pixel, the softmax runs along contiguous memory.
    maps = logits.values.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)
    if len(logits.values) > MOST_DENSE_CLASSES:
        top, left = (int(torch.randint(min(logits.stride, side), ())) for side in labels.shape)
        labels = labels[top :: logits.stride, left :: logits.stride]
        maps = _shifted(_shifted(maps, 2, top, logits.stride), 3, left, logits.stride)
    else:
        maps = F.interpolate(maps, scale_factor=logits.stride, mode="bilinear")
    pixels = maps.permute(0, 2, 3, 1)
    padding = (0, pixels.shape[2] - labels.shape[1], 0, pixels.shape[1] - len(labels))
    targets = F.pad(labels, padding, value=-1).flatten()
    losses = F.cross_entropy(pixels.flatten(0, 2), targets, ignore_index=-1, reduction="none")
    if hardest_fraction < 1:
        return losses.topk(math.ceil(hardest_fraction * labels.numel()), sorted=False).values.mean()
    return losses.sum() / (labels >= 0).count_nonzero().clamp(min=1)


def _shifted(maps: Tensor, dim: int, offset: int, stride: int) -> Tensor:
    """Along one axis, the bilinear upsampling's values at pixel `offset` of each cell."""
    shift, length = (offset + 0.5) / stride - 0.5, maps.shape[dim]
    neighbours = torch.arange(length, device=maps.device) + (1 if shift > 0 else -1)
    return maps.lerp(maps.index_select(dim, neighbours.clamp(0, length - 1)), abs(shift))


def dice_loss(logits: SemanticLogits, labels: Tensor) -> Tensor:
    """1 − the soft Dice overlap, averaged over the classes in the (H, W) labels.

    A pole counts as much as the road, as it does in PQ. It is taken on the logits' own grid,
    against each class's share of a cell's labelled pixels.
    """
    classes, height, width = logits.values.shape
    rows, columns = (
        torch.arange(side, device=labels.device) // logits.stride for side in labels.shape
    )
    slots = (rows[:, None] * width + columns) * (classes + 1) + labels + 1
    counts = slots.flatten().bincount(minlength=height * width * (classes + 1))
    truth = counts.view(-1, classes + 1)[:, 1:].float()  # (h·w, C) pixels
    probabilities = logits.values.flatten(1).T.softmax(dim=1)
    shared, true = (probabilities * truth).sum(dim=0), truth.sum(dim=0)
    predicted = truth.sum(dim=1) @ probabilities
    present = true > 0
    missed = 1 - 2 * shared / (true + predicted).clamp(min=1)
    return (missed * present).sum() / present.count_nonzero().clamp(min=1)


def roi_loss(logits: SemanticLogits, labels: Tensor, boxes: Boxes) -> Tensor:
    """UPSNet's RoI loss: cross-entropy on a 28×28 grid in each true box, whatever its size."""
    corners = boxes.tensor
    pool = GatherROIAlign((ROI_SIZE, ROI_SIZE), 1 / logits.stride, sampling_ratio=2)
    pooled = pool(logits.values[None], F.pad(corners, (1, 0)))  # (N, C, 28, 28)

    first = corners[:, :2].round()
    extent = (corners[:, 2:].round() - first).clamp(min=1)
    steps = (torch.arange(ROI_SIZE, device=corners.device) + 0.5) / ROI_SIZE
    columns, rows = (first[..., None] + extent[..., None] * steps).long().unbind(dim=1)
    rows, columns = rows.clamp(max=len(labels) - 1), columns.clamp(max=labels.shape[1] - 1)
    targets = labels[rows[:, :, None], columns[:, None, :]]
    loss = F.cross_entropy(pooled, targets, ignore_index=-1, reduction="sum")
    return loss / max(targets.numel(), 1)
