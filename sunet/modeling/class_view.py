"""A model's evidence seen in another set of classes, such as those of one data set."""

from dataclasses import dataclass, replace

import torch
from detectron2.structures import Boxes
from torch import Tensor

from sunet.modeling.evidence import Evidence

# The logit of a class that must never win. Finite, because interpolation multiplies by zero.
IMPOSSIBLE = -1e4


@dataclass(frozen=True)
class ClassView:
    """Picks classes from both branches, before softmax and fusion.

    Attributes:
        stuff, things: for each class of the view, the model's stuff or thing class, or -1 if the
            model has none for it. Classes of the model that are not listed cannot be predicted.
        merged_things: the model has one semantic channel for all things.
    """

    stuff: list[int]
    things: list[int]
    merged_things: bool = False

    def __call__(self, evidence: Evidence) -> Evidence:
        semantic, things = evidence.semantic, self.things or [-1]
        channels = [k + semantic.num_stuff if k >= 0 else -1 for k in things]
        if self.merged_things:
            channels = [semantic.num_stuff]
        values = _pick(semantic.values, self.stuff + channels, dim=0)

        def mask_logits(boxes: Boxes, classes: Tensor) -> Tensor:
            return evidence.mask_logits(boxes, classes.new_tensor(things)[classes].clamp(min=0))

        background = evidence.class_logits.shape[1] - 1
        return Evidence(
            replace(semantic, values=values, num_stuff=len(self.stuff)),
            evidence.boxes[:, things],
            _pick(evidence.class_logits, [*things, background], dim=1),
            mask_logits,
        )


def _pick(logits: Tensor, classes: list[int], dim: int) -> Tensor:
    index = torch.tensor(classes, device=logits.device)
    picked = logits.index_select(dim, index.clamp(min=0))
    return picked.index_fill_(dim, (index < 0).nonzero()[:, 0], IMPOSSIBLE)
