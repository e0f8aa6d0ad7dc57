"""Squeeze-and-excitation (Hu et al., 2018) and CBAM (Woo et al., 2018)."""

import torch
from torch import Tensor, nn


def weighted_mean(pixels: Tensor, weights: Tensor) -> Tensor:
    """(B, N, C) pixels and (B, 1, N) weights -> (B, C)."""
    weights = weights.to(pixels.dtype)
    if torch.compiler.is_compiling():  # the compiler turns a batched product into a slow loop
        return torch.cat([weights[n] @ pixels[n] for n in range(len(pixels))])
    return (weights @ pixels)[:, 0]


def spatial_mean(x: Tensor) -> Tensor:
    """(B, C, H, W) -> (B, C). `mean` would first copy a bf16 map into fp32."""
    if torch.compiler.is_compiling():
        pixels = x.flatten(2).transpose(1, 2)
        return weighted_mean(pixels, x.new_ones(len(x), 1, pixels.shape[1])) / pixels.shape[1]
    return x.sum(dim=(2, 3)) / (x.shape[2] * x.shape[3]) if x.is_cpu else x.mean(dim=(2, 3))


class ChannelGate(nn.Sequential):
    """W₂·ReLU(W₁·v) without biases: (B, C) channel statistics -> (B, C) gate logits."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        hidden = max(channels // reduction, 1)
        super().__init__(
            nn.Linear(channels, hidden, bias=False),
            nn.ReLU(),
            nn.Linear(hidden, channels, bias=False),
        )


class SqueezeExcitation(nn.Module):
    """Scales each channel by a gate on the spatial mean; with `shortcut`, adds the input back."""

    def __init__(self, channels: int, *, shortcut: bool = False) -> None:
        super().__init__()
        self.gate = ChannelGate(channels)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        gate = self.gate(spatial_mean(x)).sigmoid()[:, :, None, None]
        return x * (1 + gate if self.shortcut else gate)


class CBAM(nn.Module):
    """Channel attention, then spatial attention, each on mean and maximum."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate = ChannelGate(channels)
        self.spatial = nn.Conv2d(2, 1, kernel_size=7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W)"""
        logits = self.gate(spatial_mean(x)) + self.gate(x.amax(dim=(2, 3)))
        x = x * logits.sigmoid()[:, :, None, None]
        summary = torch.stack([x.mean(dim=1), x.amax(dim=1)], dim=1)
        return x * self.spatial(summary).sigmoid()
