"""Detectron2's feature pyramid, which can also hand features of its backbone to the heads."""

from collections.abc import Sequence
from typing import Any

from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN
from torch import Tensor, nn
from torch.nn import functional as F


class FeaturePyramid(FPN):
    """Takes the arguments of `FPN`, and computes the same levels.

    Args:
        pass_on: features of the bottom-up network, such as "res4", that are output as they are.
    """

    def __init__(self, *arguments: Any, pass_on: Sequence[str] = (), **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.pass_on = list(pass_on)
        shapes = self.bottom_up.output_shape()
        self.levels = [shapes[name].stride.bit_length() - 1 for name in self.in_features]

    def output_shape(self) -> dict[str, ShapeSpec]:
        shapes = self.bottom_up.output_shape()
        return super().output_shape() | {name: shapes[name] for name in self.pass_on}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(B, 3, H, W) -> {"p2": (B, out_channels, H/4, W/4), ...}"""
        bottom_up = self.bottom_up(images)
        pyramid = self.pyramid([bottom_up[name] for name in self.in_features])
        if self.top_block is not None:
            sources = {**dict(zip(self._out_features, pyramid)), **bottom_up}
            pyramid += self.top_block(sources[self.top_block.in_feature])
        passed = {name: bottom_up[name] for name in self.pass_on}
        return dict(zip(self._out_features, pyramid)) | passed

    def pyramid(self, features: list[Tensor]) -> list[Tensor]:
        """The bottom-up features -> the levels, both finest first."""
        return self._apply_per_level(
            "fpn_output", self._falling(self._apply_per_level("fpn_lateral", features))
        )

    def _falling(self, laterals: list[Tensor]) -> list[Tensor]:
        """Add to each level the one above it, from the top down."""
        flow = list(laterals)
        for level in reversed(range(len(flow) - 1)):
            flow[level] = self._join(flow[level], F.interpolate(flow[level + 1], scale_factor=2.0))
        return flow

    def _join(self, lateral: Tensor, neighbour: Tensor) -> Tensor:
        total = lateral + neighbour
        return total / 2 if self._fuse_type == "avg" else total

    def _per_level(self, prefix: str) -> list[nn.Module]:
        return [getattr(self, f"{prefix}{level}") for level in self.levels]

    def _apply_per_level(self, prefix: str, maps: list[Tensor]) -> list[Tensor]:
        return [layer(x) for layer, x in zip(self._per_level(prefix), maps)]
