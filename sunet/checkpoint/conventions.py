"""Pixel statistics, channel order and stride placement, which must be those of the weights."""

from dataclasses import dataclass
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

KEYS = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1")
# The stem's output variance over its squared weights is about 4 for
# torchvision's and timm's ResNets, and 13,000 for unscaled pixels.
UNSCALED_VARIANCE = 200


@dataclass(frozen=True)
class Convention:
    channel_order: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    stride_in_1x1: bool

    @classmethod
    def of(cls, cfg: CfgNode) -> "Convention":
        model = cfg.MODEL
        mean, std = tuple(model.PIXEL_MEAN), tuple(model.PIXEL_STD)
        return cls(cfg.INPUT.FORMAT, mean, std, model.RESNETS.STRIDE_IN_1X1)

    @classmethod
    def guess(cls, tensors: dict[str, Tensor]) -> "Convention | None":
        """For a Detectron2 ResNet, from the statistics that its first norm has gathered.

        The stem's output varies thousands of times more, for the size of its weights, if the pixels
        were not divided by their deviation. Caffe's own files have the statistics merged away.
        """
        stem = "backbone.bottom_up.stem.conv1."
        names = [f"{stem}{name}" for name in ("weight", "norm.running_mean", "norm.running_var")]
        if not all(name in tensors for name in names):
            return None
        weight, mean, variance = (tensors[name].float() for name in names)
        unscaled = variance.sum() > UNSCALED_VARIANCE * weight.square().sum()
        return CAFFE if unscaled or not mean.any() else TORCHVISION

    def overrides(self) -> dict[str, Any]:
        values = self.channel_order, list(self.mean), list(self.std), self.stride_in_1x1
        return dict(zip(KEYS, values))

    def differences(self, other: "Convention") -> dict[str, Any]:
        """Our values of the keys where `other` differs. Published means vary by a level or so."""

        def close(ours: tuple[float, ...], theirs: tuple[float, ...], within: float) -> bool:
            return all(abs(a - b) <= within for a, b in zip(ours, theirs))

        agree = (
            self.channel_order == other.channel_order,
            close(self.mean, other.mean, 1.5),
            close(self.std, other.std, 0.02 * min(self.std)),
            self.stride_in_1x1 == other.stride_in_1x1,
        )
        return {key: v for (key, v), same in zip(self.overrides().items(), agree) if not same}


TORCHVISION = Convention("RGB", (123.675, 116.28, 103.53), (58.395, 57.12, 57.375), False)
CAFFE = Convention("BGR", (103.53, 116.28, 123.675), (1.0, 1.0, 1.0), True)
