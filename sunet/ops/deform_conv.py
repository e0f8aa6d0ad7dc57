"""Deformable convolution, version 1 (Dai et al., 2017), fast on a CPU."""

from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from sunet.ops.gather import weighted_gather
from sunet.ops.linear import linear

TAPS = 9
# Output pixels per tile, so that the gathered columns stay in cache until they are multiplied.
TILE = 2048


def deform_conv3x3(x: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`torchvision.ops.deform_conv2d` for a 3×3 kernel with stride 1 and padding 1.

    Args:
        x: (B, C, H, W). Its precision is that of the computation.
        offsets: (B, 18, H, W), a (dy, dx) pair per tap, in pixels.
        weight, bias: (D, C, 3, 3) and (D,).

    Returns:
        (B, D, H, W)
    """
    if torch.onnx.is_in_onnx_export():
        return _OnnxDeformConv.apply(x, offsets, weight, bias)
    if not x.is_cpu:
        inputs = (tensor.float() for tensor in (x, offsets, weight, bias))
        return torchvision.ops.deform_conv2d(*inputs, padding=1).to(x.dtype)

    batch, channels, height, width = x.shape
    # A border of zeros, one wide before and two after, stands for everything outside the map.
    table = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 2, 1, 2)).flatten(0, 2)
    rows, weights = bilinear_neighbours(offsets)
    kernel = weight.permute(0, 2, 3, 1).flatten(1).to(x.dtype)  # (D, 9·C)
    bias = bias.to(x.dtype)
    # Each tile's gradient would be as large as the table, so training takes all pixels at once.
    tile = len(rows) if torch.is_grad_enabled() else TILE * TAPS
    outputs = [
        linear(weighted_gather(table, *neighbours).view(-1, TAPS * channels), kernel, bias)
        for neighbours in zip(rows.split(tile), weights.split(tile))
    ]
    return torch.cat(outputs).view(batch, height, width, -1).permute(0, 3, 1, 2)


def bilinear_neighbours(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """(B, 18, H, W) offsets -> rows of the padded table and their weights, each (B·H·W·9, 4)."""
    batch, _, height, width = offsets.shape
    offsets = offsets.permute(0, 2, 3, 1).nan_to_num()
    tap = torch.arange(TAPS)
    # The convolution's padding and the table's border cancel, so tap 0 of pixel 0 lies at 0.
    y = (offsets[..., 0::2] + (torch.arange(height)[:, None, None] + tap // 3)).clamp(0, height + 1)
    x = (offsets[..., 1::2] + (torch.arange(width)[:, None] + tap % 3)).clamp(0, width + 1)
    top, left = y.detach().int(), x.detach().int()
    down, right = y - top, x - left

    pitch = width + 3
    first_row = torch.arange(batch, dtype=torch.int32).view(-1, 1, 1, 1) * (height + 3)
    corner = (top + first_row) * pitch + left
    rows = torch.stack([corner, corner + 1, corner + pitch, corner + (pitch + 1)], dim=-1)
    both = down * right
    weights = torch.stack([1 - down - right + both, right - both, down - both, both], dim=-1)
    return rows.view(-1, 4), weights.view(-1, 4)


class _OnnxDeformConv(torch.autograd.Function):
    """Exports as ONNX's own operator. The tracer needs only a result of the right shape."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.conv2d(x, weight, bias, padding=1)

    @staticmethod
    def symbolic(graph: Any, x: Any, offsets: Any, weight: Any, bias: Any) -> Any:
        return graph.op(
            "DeformConv", x, weight, offsets, bias, kernel_shape_i=[3, 3], pads_i=[1] * 4
        )
