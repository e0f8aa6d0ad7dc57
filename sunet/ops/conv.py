"""Detectron2's convolution with its norm folded in, where that norm's statistics are fixed."""

from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn

from sunet.ops.depthwise import depthwise_conv, needs_own_gradient


def folded_parameters(conv: nn.Conv2d, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """Weight and bias of the one convolution that equals `norm(conv(x))` on running statistics."""
    gain, shift, mean, variance = (
        getattr(norm, name) for name in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain * torch.rsqrt(variance + norm.eps)
    centre = mean if conv.bias is None else mean - conv.bias
    return conv.weight * scale.view(-1, 1, 1, 1), shift - centre * scale


class FoldingConv2d(Conv2d):
    """Applies a frozen norm to the weights, not to the far larger output. Still trainable."""

    def forward(self, x: Tensor) -> Tensor:
        folds = isinstance(self.norm, FrozenBatchNorm2d)
        parameters = folded_parameters(self, self.norm) if folds else (self.weight, self.bias)
        if needs_own_gradient(self, x):
            x = depthwise_conv(self, x, *parameters)
        else:
            x = self._conv_forward(x, *parameters)
        x = x if folds or self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)


@torch.no_grad()
def bake_norms(model: nn.Module) -> None:
    """Fold once and for all, batch norms too. The model can then only predict."""
    fixed = (FrozenBatchNorm2d, nn.BatchNorm2d, nn.SyncBatchNorm)
    modules: list[Any] = list(model.modules())
    for module in modules:
        if type(module) in (Conv2d, FoldingConv2d) and isinstance(module.norm, fixed):
            module.weight, module.bias = map(nn.Parameter, folded_parameters(module, module.norm))
            module.norm = None
