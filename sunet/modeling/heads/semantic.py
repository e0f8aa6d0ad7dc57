"""What our semantic heads share: Detectron2's interface, and a classifier over pyramid levels."""

import inspect
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from torch import Tensor, nn
from torch.nn import functional as F

from sunet.utils.errors import InputError


class SemanticHead(nn.Module):
    """A head defines `layers`, as `SemSegFPNHead` does. Our skeleton supplies the loss.

    `forward` and `losses` are Detectron2's, for stock hosts such as `PanopticFPN`. A head that
    overrides `losses(logits, targets)` trains with that in place of our cross-entropy.
    """

    forward = SemSegFPNHead.forward
    losses = SemSegFPNHead.losses

    def __init__(
        self, input_shape: dict[str, ShapeSpec], *, loss_weight: float = 1.0, ignore_value: int = -1
    ) -> None:
        super().__init__()
        self.in_features = sorted(input_shape, key=lambda name: input_shape[name].stride)
        self.common_stride = input_shape[self.in_features[0]].stride
        self.loss_weight = loss_weight
        self.ignore_value = ignore_value

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head = cfg.MODEL.SEM_SEG_HEAD
        return {
            "input_shape": {name: input_shape[name] for name in head.IN_FEATURES},
            "num_classes": head.NUM_CLASSES,
            "loss_weight": head.LOSS_WEIGHT,
            "ignore_value": head.IGNORE_VALUE,
        }

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        """The pyramid -> (B, C, H / common_stride, W / common_stride) logits."""
        raise NotImplementedError


def has_own_loss(head: nn.Module) -> bool:
    """Whether a semantic head brings its own loss. One that the skeleton cannot run is refused."""
    kind = type(head)
    needed = ("layers", "common_stride", "loss_weight", "ignore_value")
    own_loss = getattr(kind, "losses", SemSegFPNHead.losses) is not SemSegFPNHead.losses
    loss_in_forward = (
        kind.forward is not SemSegFPNHead.forward
        and "targets" in inspect.signature(kind.forward).parameters
    )
    if not all(hasattr(head, name) for name in needed) or (loss_in_forward and not own_loss):
        raise InputError(
            f"{kind.__name__} cannot be the semantic head. A head has `layers(features)`, which "
            "returns (B, C, h, w) logits, and `common_stride`, `loss_weight` and `ignore_value`. "
            "Its `forward` is never called: put a loss of its own in `losses(logits, targets)`, "
            "which returns a dict"
        )
    return own_loss


class LevelClassifier(nn.Module):
    """A 1×1 convolution of all levels, upsampled to the finest and concatenated.

    Both steps are linear, so each level is classified first and the wide map is never built.
    """

    def __init__(self, channels: int, levels: int, num_classes: int) -> None:
        super().__init__()
        conv = nn.Conv2d(channels * levels, num_classes, kernel_size=1)
        self.weight = conv.weight
        self.bias = nn.Parameter(conv.weight.new_zeros(num_classes))

    def forward(self, levels: list[Tensor]) -> Tensor:
        """Maps (B, channels, h, w), finest first -> (B, num_classes, h, w) of the finest, fp32."""
        weights = self.weight.chunk(len(levels), dim=1)
        logits = F.conv2d(levels[0], weights[0], self.bias).float()
        for level, weight in zip(levels[1:], weights[1:]):
            coarse = F.conv2d(level, weight).float()
            logits = logits + F.interpolate(coarse, logits.shape[2:], mode="bilinear")
        return logits
