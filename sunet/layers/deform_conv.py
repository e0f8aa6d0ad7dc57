"""Deformable convolution, version 1 (Dai et al., 2017)."""

from torch import Tensor, nn

from sunet.ops.deform_conv import TAPS, deform_conv3x3


class DeformableConv(nn.Conv2d):
    """A 3×3 convolution whose taps move by offsets that a plain 3×3 convolution predicts."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, kernel_size=3, padding=1)
        self.offset = nn.Conv2d(in_channels, 2 * TAPS, kernel_size=3, padding=1)
        for parameter in self.offset.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        offsets = self.offset(x)
        return deform_conv3x3(x.to(offsets.dtype), offsets.float(), self.weight, self.bias)
