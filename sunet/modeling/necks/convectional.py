"""The Convectional Network (SUNet, figure 3): a pyramid that flows both ways."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.layers import Conv2d, get_norm
from detectron2.modeling import Backbone
from fvcore.nn.weight_init import c2_xavier_fill
from torch import Tensor, nn

from sunet.layers.attention import SqueezeExcitation
from sunet.modeling.necks.fpn import FeaturePyramid
from sunet.utils.errors import InputError


class ConvectionalNetwork(FeaturePyramid):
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

    @torch.no_grad()
    def start_as_fpn(self) -> None:
        """Set the weights so that the network computes what the FPN within it does.

        The rising pathway starts at zero. The attention starts at a gain of 1.5 for every channel,
        which the convolutions before it take back. They must be plain ones.
        """
        for lateral in self._per_level("rising_lateral"):
            for parameter in (lateral.norm or lateral).parameters():  # type: ignore[union-attr]
                parameter.zero_()
        if isinstance(self.attention, SqueezeExcitation):
            self.attention.gate[-1].get_parameter("weight").zero_()
            for output in self._per_level("fpn_output"):
                for parameter in (output.norm or output).parameters():  # type: ignore[union-attr]
                    parameter /= 1.5

    def pyramid(self, features: list[Tensor]) -> list[Tensor]:
        """C_l -> P_l, both finest first."""
        laterals = self._apply_per_level("fpn_lateral", features)
        if self.global_context is not None:
            context = self.global_context(features[-1].mean((2, 3)))
            laterals[-1] = laterals[-1] + context[..., None, None]
        falling = self._falling(laterals)
        rising = self._rising(self._apply_per_level("rising_lateral", features))
        return [
            self.attention(output(t + u if self.merge == "add" else torch.cat([t, u], dim=1)))
            for output, t, u in zip(self._per_level("fpn_output"), falling, rising)
        ]

    def _rising(self, laterals: list[Tensor]) -> list[Tensor]:
        """Add to each level every second pixel of the one below it, from the bottom up."""
        flow = list(laterals)
        for level in range(1, len(flow)):
            flow[level] = self._join(flow[level], flow[level - 1][..., ::2, ::2])
        return flow
