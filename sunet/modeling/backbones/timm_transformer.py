"""A plain vision transformer of timm, such as DINOv2, as a Detectron2 backbone.

         ┌─ first two stages of a ResNet-18 ──────────── res2, res3   (edges)
picture ─┤
         └─ resize ─ windows ─ transformer ─ reassemble ─ res4, res5   (meaning)
"""

from functools import partial
from typing import Any

import torch
from detectron2.modeling import Backbone, ResNet
from detectron2.modeling.backbone import BasicStem
from torch import Tensor
from torch.nn import functional as F

from sunet.modeling.backbones.timm_pyramid import STRIDES

# This brings the tokens to the size of the convolutional features, which the neck adds to them.
TOKEN_SCALE = 0.2


class TimmTransformer(Backbone):
    """Outputs "res2" to "res5" at strides 4 to 32.

    "res4" joins the tokens at two thirds of the depth with those of the last block.

    Args:
        network: a timm model with `dynamic_img_size`. Its parameters keep their names under
            `network`, and those of the convolutional path are under `detail`.
        token_size: how many pixels of the input one token covers, whatever the network's patch.
        window: the most tokens along a side that attend to each other. A larger picture is cut
            into equal windows, so its cost is linear and it looks like the crops of training.
        frozen_share: the share of the blocks, from the first, that does not learn.
    """

    def __init__(
        self, network: Any, *, token_size: int = 16, window: int = 24, frozen_share: float = 0.0
    ) -> None:
        from timm.models import VisionTransformer

        super().__init__()
        self.token_size, self.window = token_size, window
        depth = len(network.blocks)
        self.taps = [2 * depth // 3 - 1, depth - 1]
        network.prune_intermediate_layers(self.taps)
        self.network = network.requires_grad_(False)
        network.blocks[round(frozen_share * depth) :].requires_grad_(True)
        if type(network) is VisionTransformer and network.pos_embed is not None:
            network._pos_embed = partial(_add_positions, network)  # type: ignore[method-assign]
        stages = ResNet.make_default_stages(18, norm="FrozenBN")[:2]
        self.detail = ResNet(
            BasicStem(norm="FrozenBN"), stages, out_features=["res2", "res3"], freeze_at=2
        )

        width = network.embed_dim
        self._out_features = list(STRIDES)
        self._out_feature_strides = STRIDES
        self._out_feature_channels = dict(zip(STRIDES, (64, 128, 2 * width, width)))

    @property
    def size_divisibility(self) -> int:
        return 32

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(B, 3, H, W), H and W multiples of 32 -> the four feature maps."""
        size = [side // STRIDES["res4"] for side in images.shape[2:]]
        tokens = F.interpolate(self._tokens(images), size, mode="bilinear") * TOKEN_SCALE
        last_block = tokens[:, self.network.embed_dim :]
        return {**self.detail(images), "res4": tokens, "res5": F.avg_pool2d(last_block, 2)}

    def _tokens(self, images: Tensor) -> Tensor:
        """(B, 3, H, W) -> (B, 2·width, h, w), where h and w are about H and W / `token_size`."""
        for block in self.network.blocks:
            block.attn.fused_attn = _fusing_pays(images)
        (down, rows), (across, columns) = map(self._windows_along, images.shape[2:])
        patch = self.network.patch_embed.patch_size[0]
        height, width = rows * patch, columns * patch
        pixels = F.interpolate(images, (down * height, across * width), mode="bilinear")
        pixels = pixels.permute(0, 2, 3, 1).reshape(-1, down, height, across, width, 3)
        windows = pixels.transpose(2, 3).reshape(-1, height, width, 3).permute(0, 3, 1, 2)

        taps = self.network.forward_intermediates(
            windows, self.taps, norm=True, output_fmt="NLC", intermediates_only=True
        )
        channels = self._out_feature_channels["res4"]
        tokens = torch.cat(taps, dim=2).reshape(-1, down, across, rows, columns, channels)
        tokens = tokens.transpose(2, 3).reshape(-1, down * rows, across * columns, channels)
        return tokens.permute(0, 3, 1, 2)

    def _windows_along(self, side: int) -> tuple[int, int]:
        """How many windows cover so many pixels, and the tokens in each.

        The arithmetic has no branch and no negative number, so that it traces for ONNX.
        """
        longest = self.window * self.token_size
        count = (side + longest - 1) // longest
        step = count * self.token_size
        return count, (side + step - 1) // step


def _fusing_pays(images: Tensor) -> bool:
    """On a CPU, torch's fused attention beats two matrix products only when predicting in fp32."""
    if not images.is_cpu:
        return True
    return not (
        torch.is_autocast_enabled("cpu") or torch.is_grad_enabled() or torch.jit.is_tracing()
    )


def _add_positions(network: Any, patches: Tensor) -> Tensor:
    """(B, h, w, C) patches -> (B, prefix + h·w, C) tokens with their positions.

    timm's own method resizes the positions with antialiasing, which does not export to ONNX.
    """
    prefix = 0 if network.no_embed_class else network.num_prefix_tokens
    rows, columns = network.patch_embed.grid_size
    grid = network.pos_embed[0, prefix:].reshape(rows, -1)
    with torch.autocast(grid.device.type, enabled=False):
        grid = _resizer(rows, patches.shape[1], grid.device) @ grid
        grid = grid.view(-1, columns, network.embed_dim)
        grid = _resizer(columns, patches.shape[2], grid.device) @ grid
    tokens = (patches + grid).flatten(1, 2)
    if not network.num_prefix_tokens:
        return tokens
    special = torch.cat([t for t in (network.cls_token, network.reg_token) if t is not None], dim=1)
    special = special + network.pos_embed[:, :prefix] if prefix else special
    return torch.cat([special.expand(tokens.shape[0], -1, -1), tokens], dim=1)


def _resizer(old: int, new: int, device: torch.device) -> Tensor:
    """(new, old) weights of a bicubic resize. Two products are faster than resizing a wide map."""
    identity = torch.eye(old, device=device)[None, None]
    return F.interpolate(identity, (new, old), mode="bicubic")[0, 0]
