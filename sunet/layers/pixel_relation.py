"""The Pixel-relation Block (SUNet, figure 2 and equation 6)."""

from torch import Tensor, nn

from sunet.layers.attention import weighted_mean


class PixelRelationBlock(nn.Module):
    """Adds one attention-pooled context vector to every pixel.

    z_i = x_i + Σ_j softmax_j(wᵀx_j + b)·x_j
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.score = nn.Linear(channels, 1)
        # Uniform attention at the start, which still receives gradient.
        nn.init.zeros_(self.score.weight)
        nn.init.zeros_(self.score.bias)

    def forward(self, x: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, C, H, W), by two matrix-vector products on a channels-last view."""
        pixels = x.flatten(2).transpose(1, 2)  # (B, H·W, C)
        attention = self.score(pixels).transpose(1, 2).float().softmax(dim=2)  # (B, 1, H·W)
        return x + weighted_mean(pixels, attention)[:, :, None, None]
