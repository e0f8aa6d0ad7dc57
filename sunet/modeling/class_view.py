"""A model's outputs seen in another set of classes, such as those of one data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sunet.modeling.semantic_logits import IMPOSSIBLE, SemanticLogits


@dataclass(frozen=True)
class ClassView:
    """Picks classes from both branches before softmax and fusion. The default changes nothing.

    Attributes:
        stuff, things: for each class of the view, the model's stuff or thing class, or -1 if the
            model has none for it. Classes of the model that are not listed cannot be predicted.
    """

    stuff: Sequence[int] | None = None
    things: Sequence[int] | None = None

    def semantic(self, logits: SemanticLogits) -> SemanticLogits:
        if self.stuff is None or self.things is None:
            return logits
        things = [k + logits.num_stuff if k >= 0 else -1 for k in self.things]
        if len(logits.values) == logits.num_stuff + 1:  # one channel stands for all things
            things = [logits.num_stuff]
        channels = [*self.stuff, *(things or [-1])]
        return replace(logits, values=_pick(logits.values, channels, 0), num_stuff=len(self.stuff))

    def detections(self, boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """(R, K, 4) boxes and (R, K + 1) class logits, background last, in the view's classes."""
        if self.things is None:
            return boxes, logits
        background = logits.shape[1] - 1
        return boxes[:, list(self.things)], _pick(logits, [*self.things, background], 1)

    def model_classes(self, classes: Tensor) -> Tensor:
        """(N,) thing classes of the view -> the model's own."""
        return classes if self.things is None else classes.new_tensor(self.things)[classes]


def _pick(logits: Tensor, classes: list[int], dim: int) -> Tensor:
    index = torch.tensor(classes, device=logits.device)
    picked = logits.index_select(dim, index.clamp(min=0))
    return picked.index_fill_(dim, (index < 0).nonzero()[:, 0], IMPOSSIBLE)
