"""The Convectional Network (SUNet, figure 3): a pyramid that flows both ways."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.layers import Conv2d, get_norm
from detectron2.modeling import FPN, Backbone
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn
from torch.nn import functional as F

from sunet.layers.attention import SqueezeExcitation
from sunet.utils.errors import InputError


class ConvectionalNetwork(FPN):
    """A drop-in replacement for Detectron2's `FPN`, whose parameters keep their names.

    For the features C_l of the bottom-up network:

        T_l = L_l(C_l) + up(T_{l+1})        strong semantic pathway, the FPN's own
        U_l = L'_l(C_l) + down(U_{l−1})     high-resolution pathway
        F_l = conv3×3(merge(T_l, U_l))      feature fusion module ...
        P_l = F_l + F_l ⊙ attention(F_l)    ... with one attention module for all levels

    Args:
        bottom_up, in_features, out_channels, norm, top_block, fuse_type: as for `FPN`.
        merge: "add" or "concat".
        attention: without it, this is the 2-way FPN.
        global_context: add UPSNet's linear map of the mean of the coarsest C_l to its T_l.
        conv: makes every convolution from its input width, output width and kernel size, in place
            of the FPN's plain ones.
    """

    def __init__(
        self,
        bottom_up: Backbone,
        in_features: Sequence[str],
        out_channels: int,
        norm: str | Callable[[int], nn.Module] = "",
        top_block: nn.Module | None = None,
        fuse_type: str = "sum",
        *,
        merge: str = "add",
        attention: bool = True,
        global_context: bool = False,
        conv: Callable[[int, int, int], nn.Module] | None = None,
        **fpn_arguments: Any,
    ) -> None:
        super().__init__(
            bottom_up, in_features, out_channels, norm, top_block, fuse_type, **fpn_arguments
        )
        if merge not in ("add", "concat"):
            raise InputError(f"SUNET.NECK.MERGE is {merge!r}; use add or concat")
        self.merge = merge

        def plain(in_channels: int, out_channels: int, size: int) -> Conv2d:
            layer = Conv2d(
                in_channels,
                out_channels,
                size,
                padding=size // 2,
                bias=not norm,
                norm=get_norm(norm, out_channels),
            )
            c2_xavier_fill(layer)
            return layer

        shapes = [bottom_up.output_shape()[name] for name in in_features]
        self.levels = [shape.stride.bit_length() - 1 for shape in shapes]
        merged_channels = out_channels * (2 if merge == "concat" else 1)
        for level, shape in zip(self.levels, shapes):
            layers = {"rising_lateral": (shape.channels, 1), "fpn_output": (merged_channels, 3)}
            layers["fpn_lateral"] = layers["rising_lateral"]
            for name, (channels, size) in layers.items():
                self.add_module(f"{name}{level}", (conv or plain)(channels, out_channels, size))
        self.lateral_convs = self._per_level("fpn_lateral")[::-1]
        self.output_convs = self._per_level("fpn_output")[::-1]
        self.attention = (
            SqueezeExcitation(out_channels, shortcut=True) if attention else nn.Identity()
        )
        self.global_context = (
            nn.Linear(shapes[-1].channels, out_channels) if global_context else None
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(B, 3, H, W) -> {"p2": (B, out_channels, H/4, W/4), ...}"""
        bottom_up = self.bottom_up(images)
        features = [bottom_up[name] for name in self.in_features]
        pyramid = [
            self.attention(output(t + u if self.merge == "add" else torch.cat([t, u], dim=1)))
            for output, t, u in zip(
                self._per_level("fpn_output"), self._falling(features), self._rising(features)
            )
        ]
        if self.top_block is not None:
            sources = {**dict(zip(self._out_features, pyramid)), **bottom_up}
            pyramid += self.top_block(sources[self.top_block.in_feature])
        return dict(zip(self._out_features, pyramid))

    def _falling(self, features: list[Tensor]) -> list[Tensor]:
        """T_l, finest level first."""
        flow = [lateral(c) for lateral, c in zip(self._per_level("fpn_lateral"), features)]
        if self.global_context is not None:
            flow[-1] = flow[-1] + self.global_context(features[-1].mean((2, 3)))[..., None, None]
        for level in reversed(range(len(flow) - 1)):
            flow[level] = self._join(flow[level], F.interpolate(flow[level + 1], scale_factor=2.0))
        return flow

    def _rising(self, features: list[Tensor]) -> list[Tensor]:
        """U_l, finest level first."""
        flow = [lateral(c) for lateral, c in zip(self._per_level("rising_lateral"), features)]
        for level in range(1, len(flow)):
            flow[level] = self._join(flow[level], flow[level - 1][..., ::2, ::2])
        return flow

    def _join(self, lateral: Tensor, neighbour: Tensor) -> Tensor:
        total = lateral + neighbour
        return total / 2 if self._fuse_type == "avg" else total

    def _per_level(self, prefix: str) -> list[nn.Module]:
        return [getattr(self, f"{prefix}{level}") for level in self.levels]
