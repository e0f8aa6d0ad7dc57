"""Linear layers that choose their kernel or their precision."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`F.linear` on (N, C). In fp32 on a CPU it runs as a 1×1 convolution: oneDNN's kernels are
    twice as fast as MKL's on AMD processors."""
    if not (x.is_cpu and x.dtype == torch.float32 and x.numel()) or torch.jit.is_tracing():
        return F.linear(x, weight, bias)
    pixels, kernel = x[None, :, None].permute(0, 3, 1, 2), weight[:, None, None].permute(0, 3, 1, 2)
    return F.conv2d(pixels, kernel, bias).permute(0, 2, 3, 1).flatten(0, 2)


class WideLinear(nn.Linear):
    """For the box head, whose first layer is a large share of a small image's work."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Float32Linear(nn.Linear):
    """Stays in fp32 under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.float())
