"""The last step of every fusion rule: from each pixel's owner to numbered segments."""

from typing import Any, NamedTuple

import torch
from detectron2.structures import Instances
from torch import Tensor

from sunet.modeling.label_maps import nearest, relabel, resize_labels, resized_tally, tally
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.box_masks import Size
from sunet.structures.numbering import NO_CLASS, Numbering

# A doubtful segment above this share of the image is kept, as it serves users better than a hole.
LARGEST_DROPPED = 0.05


class Segments(NamedTuple):
    """One image's n segments, things first. Entry i describes id i + 1.

    Attributes:
        ids: (H, W) int32, 0 for void.
        classes: (n,) reported classes.
        scores: (n,) the detector's score of a thing, and the mean semantic probability of stuff.
        areas: (n,) in pixels.
    """

    ids: Tensor
    classes: Tensor
    scores: Tensor
    areas: Tensor

    def panoptic_seg(self, numbering: Numbering) -> tuple[Tensor, list[dict[str, Any]]]:
        """Detectron2's format, in which only things have a "score". All have a "confidence"."""
        columns = (*numbering.split(self.classes), self.scores, self.areas)
        return self.ids, [
            {"id": id, "isthing": isthing, "category_id": index, "area": area, "confidence": score}
            | ({"score": score} if isthing else {})
            for id, (isthing, index, score, area) in enumerate(zip(*map(Tensor.tolist, columns)), 1)
        ]

    def confidence(self, semantic: SemanticLogits) -> float:
        """The pixels' mean top probability, averaged with the things' mean score, if any."""
        pixels = semantic.probabilities.amax(dim=0).mean()
        things = self.scores[semantic.numbering.split(self.classes)[0]]
        return float((pixels + things.mean()) / 2 if len(things) else pixels)


def number_segments(
    owners: Tensor,
    things: Instances,
    semantic: SemanticLogits,
    size: Size,
    stuff_area_limit: int,
    min_expected_iou: float,
) -> Segments:
    """Owners -> segments at `size`. Small stuff, doubtful ones and hidden classes become void."""
    numbering, first = semantic.numbering, semantic.numbering.first_object
    classes = numbering.owner_classes(things.pred_classes)
    reported, areas = numbering.reported(classes), resized_tally(owners, classes.shape[0], size)
    probabilities, ious = semantic_support(owners, classes, semantic, size)

    is_object = classes >= numbering.num_stuff
    keep = (reported != NO_CLASS) & (areas > 0) & (is_object | (areas >= stuff_area_limit))
    if min_expected_iou:
        keep = keep & ((ious >= min_expected_iou) | (areas > LARGEST_DROPPED * areas.sum()))
    kept = torch.cat([(keep & is_object).nonzero(), (keep & ~is_object).nonzero()])[:, 0]
    ids = torch.zeros_like(areas).scatter(0, kept, torch.ones_like(kept).cumsum(0))
    scores = torch.cat([probabilities[:first], things.scores])
    ids = resize_labels(relabel(owners, ids.int()), size)
    return Segments(ids, reported[kept], scores[kept], areas[kept])


def semantic_support(
    owners: Tensor, classes: Tensor, semantic: SemanticLogits, size: Size
) -> tuple[Tensor, Tensor]:
    """Each owner's mean probability, and its IoU with the truth if the probabilities are right.

    A stuff class is one segment, so its probability elsewhere in the image counts against its IoU.
    An object is judged on its own pixels. The owners at `size` are sampled on the logits' grid.
    """
    numbering, probabilities, count = semantic.numbering, semantic.probabilities, classes.shape[0]
    rows, columns = (
        nearest(own, side, owners.device)[nearest(side, grid, owners.device)]
        for own, side, grid in zip(owners.shape, size, probabilities.shape[1:])
    )
    cells = owners[rows][:, columns]
    channels = numbering.channels(classes).clamp(min=0)
    shared = tally(cells, count, probabilities.gather(0, relabel(cells, channels)[None]))
    own = tally(cells, count).float()
    elsewhere = (probabilities.sum(dim=(1, 2))[channels] - shared) * (classes < numbering.num_stuff)
    return shared / own.clamp(min=1), shared / (own + elsewhere).clamp(min=1)
