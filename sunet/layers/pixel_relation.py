"""The Pixel-relation Block (SUNet, figure 2 and equation 6)."""

import torch
from torch import Tensor, nn

from sunet.layers.attention import weighted_mean


class PixelRelationBlock(nn.Module):
    """Adds one attention-pooled context vector to every pixel.

    z_i = x_i + g ⊙ Σ_j softmax_j(wᵀx_j + b)·x_j

    In the paper g is 1, so a new block doubles the mean of pretrained features. With `gain`, g is
    learned for each channel and starts at 0, which leaves them as they were.
    """

    def __init__(self, channels: int, *, gain: bool = False) -> None:
        super().__init__()
        self.score = nn.Linear(channels, 1)
        # Uniform attention at the start, which still receives gradient.
        nn.init.zeros_(self.score.weight)
        nn.init.zeros_(self.score.bias)
        self.gain = nn.Parameter(torch.zeros(channels)) if gain else None

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W), by two matrix-vector products on a channels-last view."""
        pixels = x.flatten(2).transpose(1, 2)  # (B, H·W, C)
        attention = self.score(pixels).transpose(1, 2).float().softmax(dim=2)  # (B, 1, H·W)
        context = weighted_mean(pixels, attention)
        if self.gain is not None:
            context = context * self.gain.to(context.dtype)
        return x + context[:, :, None, None]
