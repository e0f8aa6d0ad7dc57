"""EfficientPS's semantic head (Mohan and Valada, 2021)."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn
from torch.nn import functional as F

from sunet.layers.norm_act import SeparableConv, conv_norm_act
from sunet.layers.recompute import recomputed
from sunet.modeling.heads.semantic import LevelClassifier, SemanticHead


class DensePredictionCell(nn.Module):
    """DPC: long-range context from five separable convolutions, dilated by (rows, columns)."""

    def __init__(self, channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = SeparableConv(channels, channels, (1, 6))
        self.near = SeparableConv(channels, channels, (1, 1))
        self.wide = SeparableConv(channels, channels, (6, 21))
        self.tall = SeparableConv(channels, channels, (18, 15))
        self.after_tall = SeparableConv(channels, channels, (6, 3))
        self.project = conv_norm_act(5 * channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        first = self.first(x)
        tall = self.tall(first)
        branches = [first, self.near(first), self.wide(first), tall, self.after_tall(tall)]
        return self.project(torch.cat(branches, dim=1))


@SEM_SEG_HEADS_REGISTRY.register()
class EfficientPSSemanticHead(SemanticHead):
    """Context from the two coarse levels, detail from the two fine ones.

        D5, D4 = DPC(P5), DPC(P4)
        E3 = LSFE(P3) + MC(D4 + up(D5))
        E2 = LSFE(P2) + MC(E3)

    The large-scale feature extractor (LSFE) is two separable convolutions. So is the mismatch
    correction (MC), which then upsamples. The classifier sees E2, E3, D4 and D5.
    """

    @configurable
    def __init__(
        self,
        input_shape: dict[str, ShapeSpec],
        *,
        num_classes: int,
        width: int = 128,
        recompute: bool = False,
        **head_arguments: Any,
    ) -> None:
        super().__init__(input_shape, **head_arguments)
        if len(self.in_features) != 4:
            raise ValueError("EfficientPSSemanticHead takes four levels of the pyramid")
        channels = input_shape[self.in_features[0]].channels

        def pair(in_channels: int) -> nn.Module:
            return nn.Sequential(SeparableConv(in_channels, width), SeparableConv(width, width))

        self.dpc5, self.dpc4 = (DensePredictionCell(channels, width) for _ in range(2))
        self.lsfe3, self.lsfe2 = pair(channels), pair(channels)
        self.correction3, self.correction2 = pair(width), pair(width)
        self.predictor = LevelClassifier(width, 4, num_classes)
        nn.init.xavier_uniform_(self.predictor.weight)
        self.recompute = recompute

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        return {
            **super().from_config(cfg, input_shape),
            "width": cfg.MODEL.SEM_SEG_HEAD.CONVS_DIM,
            "recompute": cfg.SUNET.RECOMPUTE_ACTIVATIONS,
        }

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        def run(module: nn.Module, x: Tensor) -> Tensor:
            return recomputed(module, x) if self.recompute else module(x)

        p2, p3, p4, p5 = (features[name] for name in self.in_features)
        d5, d4 = run(self.dpc5, p5), run(self.dpc4, p4)
        e3 = run(self.lsfe3, p3) + _up(run(self.correction3, d4 + _up(d5)))
        e2 = run(self.lsfe2, p2) + _up(run(self.correction2, e3))
        return self.predictor([e2, e3, d4, d5])


def _up(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")
