"""Depthwise convolution with its own weight gradient, for CPUs.

oneDNN's is ten times slower for 5×5 kernels and, in bf16, wrong for some dilations.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def needs_own_gradient(conv: nn.Conv2d, x: Tensor) -> bool:
    is_depthwise = conv.groups == conv.in_channels == conv.out_channels
    is_usual = conv.kernel_size == (3, 3) and conv.dilation == (1, 1)
    return is_depthwise and not is_usual and x.is_cpu and torch.is_grad_enabled()


def depthwise_conv(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv`'s geometry with these parameters, in the precision of `x`."""
    geometry = conv.stride, conv.padding, conv.dilation
    bias = None if bias is None else bias.to(x.dtype)
    return _Depthwise.apply(x, weight.to(x.dtype), bias, geometry)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, dilation = geometry
        return F.conv2d(x, weight, bias, stride, padding, dilation, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        (stride, padding, dilation), (channels, _, rows, columns) = ctx.geometry, weight.shape
        x_gradient = torch.ops.aten.convolution_backward(
            gradient,
            x,
            weight,
            None,
            stride,
            padding,
            dilation,
            False,
            [0, 0],
            channels,
            [True, False, False],
        )[0]
        # Sliding the output's gradient over the input is itself a depthwise convolution.
        per_image = [
            F.conv2d(image[None], kernel[:, None], None, dilation, padding, stride, channels)
            for image, kernel in zip(x, gradient)
        ]
        weight_gradient = torch.cat(per_image)[:, :, None, :rows, :columns].sum(dim=0)
        bias_gradient = gradient.sum(dim=(0, 2, 3)) if ctx.needs_input_grad[2] else None
        return x_gradient, weight_gradient, bias_gradient, None
