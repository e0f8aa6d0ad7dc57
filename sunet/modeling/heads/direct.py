"""A semantic head with a direct path from the backbone's features, which starts from the data."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import add
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn import functional as F

from sunet.layers.discriminant import Moments, fit_discriminant
from sunet.modeling.meta_arch import PanopticRCNN
from sunet.utils.errors import InputError


@SEM_SEG_HEADS_REGISTRY.register()
class DirectSemanticHead(SemSegFPNHead):
    """A linear classifier of one of the backbone's features, corrected by Panoptic FPN's head.

    Pretrained features tell classes apart from a few examples, and the direct path keeps that.
    `fit_classifiers` sets it, and the correction starts at zero.

    Args:
        direct_feature, direct_shape: the name and shape of the feature, which the neck passes on.
        direct_weight: how many times the direct path counts in prediction. The correction learns
            to favour the classes that it sees most, and the direct path does not.
        head_arguments: those of `SemSegFPNHead`.
    """

    @configurable
    def __init__(
        self,
        *,
        direct_feature: str,
        direct_shape: ShapeSpec,
        direct_weight: float = 1.0,
        **head_arguments: Any,
    ) -> None:
        super().__init__(**head_arguments)
        self.direct_feature, self.direct_stride = direct_feature, direct_shape.stride
        self.direct_weight = direct_weight
        self.direct = nn.Conv2d(direct_shape.channels, self.predictor.out_channels, 1)
        for parameter in (*self.direct.parameters(), *self.predictor.parameters()):
            nn.init.zeros_(parameter)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        if not cfg.SUNET.NECK.PASS_ON:
            raise InputError("DirectSemanticHead needs a feature in SUNET.NECK.PASS_ON")
        feature = cfg.SUNET.NECK.PASS_ON[0]
        own = {
            "direct_feature": feature,
            "direct_shape": input_shape[feature],
            "direct_weight": cfg.SUNET.DIRECT_WEIGHT,
        }
        return super().from_config(cfg, input_shape) | own

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        """The pyramid and the direct feature -> (B, C, H / 4, W / 4) logits."""
        direct = self.direct(features[self.direct_feature])
        direct = direct if self.training else direct * self.direct_weight
        factor = self.direct_stride / self.common_stride
        return super().layers(features) + F.interpolate(direct, None, factor, mode="bilinear")


@torch.no_grad()
def fit_classifiers(
    model: PanopticRCNN,
    batches: Iterable[list[dict[str, Any]]],
    classes: Sequence[int] | None = None,
) -> None:
    """Fit a `DirectSemanticHead` in closed form. Every process calls it, with its own batches.

    Args:
        classes: those that are new, numbered as in "sem_seg", if the others are trained already
            and must stay as they are.
    """
    head = model.sem_seg_head
    was_training = model.training
    own = reduce(add, (_moments(model.eval(), batch) for batch in batches))
    model.train(was_training)
    moments = reduce(add, comm.all_gather(own))
    if not moments.counts.any():
        return
    weight, bias = (tensor.to(model.device) for tensor in fit_discriminant(moments))
    is_new = torch.full_like(bias, classes is None, dtype=torch.bool)
    is_new[_head_channels(model, bias.new_tensor(classes or []).long())] = True
    for parameter, fitted in ((head.direct.weight, weight), (head.direct.bias, bias)):
        fitted = fitted.view_as(parameter)
        # Only differences between logits matter, and the trained rows may all have drifted one way.
        # The new rows are shifted by the mean distance of the trained rows from their own fit.
        if not is_new.all():
            fitted = fitted + (parameter - fitted)[~is_new].mean(dim=0)
        parameter[is_new] = fitted[is_new]


def _moments(model: PanopticRCNN, batch: list[dict[str, Any]]) -> Moments:
    """Each cell of the direct feature is a sample, which the classes of its pixels share."""
    head = model.sem_seg_head
    images = model.preprocess_image(batch).tensor.contiguous(memory_format=torch.channels_last)
    with model.autocast():
        features = model.backbone.bottom_up(images)[head.direct_feature]
    count, _, rows, columns = features.shape
    shares = torch.zeros(count, rows * columns, head.direct.out_channels, device=model.device)
    for own, sample in zip(shares, batch):
        labels = sample["sem_seg"].to(model.device).long()
        y, x = (labels != head.ignore_value).nonzero(as_tuple=True)
        cells = y // head.direct_stride * columns + x // head.direct_stride
        slots = cells * own.shape[1] + _head_channels(model, labels[y, x])
        own += slots.bincount(minlength=own.numel()).view_as(own) / head.direct_stride**2
    return Moments.of(features.permute(0, 2, 3, 1).flatten(0, 2).float(), shares.flatten(0, 1))


def _head_channels(model: PanopticRCNN, classes: Tensor) -> Tensor:
    return model.numbering.to_head(model.numbering.channels(classes))
