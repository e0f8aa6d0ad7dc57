"""EfficientPS's units: a convolution, synchronised batch norm and leaky ReLU."""

import torch
from detectron2.layers import Conv2d, NaiveSyncBatchNorm
from detectron2.utils import comm
from torch import Tensor, nn

from sunet.ops.conv import FoldingConv2d


class SyncBatchNorm(NaiveSyncBatchNorm):
    """Batch norm over all processes, on CPUs too. It takes empty batches, and a single process."""

    def __init__(self, channels: int, eps: float = 1e-5) -> None:
        super().__init__(channels, eps=eps, stats_mode="N")

    def forward(self, x: Tensor) -> Tensor:
        if self.training and comm.get_world_size() > 1:
            with torch.autocast(x.device.type, enabled=False):  # E[x²] − E[x]² needs fp32
                return super().forward(x.float()).to(x.dtype)
        return super().forward(x)


def conv_norm_act(in_channels: int, out_channels: int, size: int) -> Conv2d:
    conv = Conv2d(
        in_channels,
        out_channels,
        size,
        padding=size // 2,
        bias=False,
        norm=SyncBatchNorm(out_channels),
        activation=nn.LeakyReLU(0.01, inplace=True),
    )
    nn.init.xavier_uniform_(conv.weight)
    return conv


class SeparableConv(nn.Module):
    """A depthwise 3×3 convolution, then a 1×1 with norm and activation."""

    def __init__(self, in_channels: int, out_channels: int, dilation: tuple[int, int] = (1, 1)):
        super().__init__()
        self.depthwise = FoldingConv2d(
            in_channels,
            in_channels,
            3,
            padding=dilation,
            dilation=dilation,
            groups=in_channels,
            bias=False,
        )
        nn.init.kaiming_uniform_(self.depthwise.weight, nonlinearity="linear")
        self.pointwise = conv_norm_act(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))
