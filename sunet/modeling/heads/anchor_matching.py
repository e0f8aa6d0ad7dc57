"""Detectron2's matching of anchors to true boxes, without a matrix of all pairs."""

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Boxes, pairwise_iou
from torch import Tensor

# How many overlaps are held at a time.
PAIRS = 2**22


def match_anchors(matcher: Matcher, truth: Boxes, anchors: Boxes) -> tuple[Tensor, Tensor]:
    """For A anchors, the (A, 4) true box that each overlaps most, and the matcher's (A,) labels.

    Anchors come row by row, so a run of them is a band of the image that meets few of the boxes.
    """
    if not len(truth):
        labels = matcher(anchors.tensor.new_zeros(0, len(anchors)))[1]
        return torch.zeros_like(anchors.tensor), labels
    qualities, matches, contenders = [], [], []
    highest = truth.tensor.new_zeros(len(truth))
    length = max(PAIRS // len(truth), 1)
    for first in range(0, len(anchors), length):
        band = anchors.tensor[first : first + length]
        near = (truth.tensor[:, 3] > band[:, 1].min()) & (truth.tensor[:, 1] < band[:, 3].max())
        near[0] = True  # An anchor that overlaps nothing is matched to the first box.
        (near,) = near.nonzero(as_tuple=True)
        overlaps = pairwise_iou(truth[near], Boxes(band))
        quality, match = overlaps.max(dim=0)
        qualities.append(quality)
        matches.append(near[match])
        best = overlaps.amax(dim=1)
        highest[near] = highest[near].maximum(best)
        row, column = ((overlaps == best[:, None]) & (overlaps > 0)).nonzero(as_tuple=True)
        contenders.append((near[row], first + column, best[row]))

    labels = matcher(torch.cat(qualities)[None])[1]
    if matcher.allow_low_quality_matches:  # Each box's best anchors are positive, however poor.
        box, anchor, overlap = map(torch.cat, zip(*contenders))
        labels[anchor[overlap == highest[box]]] = 1
    return truth.tensor[torch.cat(matches)], labels
