"""Layers in the forms that ONNX Runtime runs fastest in an 8-bit model. Their results are the same.

Its own RoIAlign and deformable convolution take only floats, and would take half of the time. With
one row per pixel, both are a gather of rows and a small matrix product, as in `ops.gather`.
"""

from typing import Any

import torch
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn
from torch.nn import functional as F

from sunet.layers.deform_conv import DeformableConv
from sunet.ops.deform_conv import TAPS, bilinear_neighbours
from sunet.ops.roi_align import ChannelsLastPooler

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators
# The quantiser knows the weighted sums by this part of their nodes' names.
SCOPE = "weighted_rows"


def _spans(length: int, count: int) -> list[slice]:
    """Pieces of an axis, so that the large tensors made from each stay in the cache."""
    step = (length + count - 1) // count
    return [slice(n * step, (n + 1) * step) for n in range(count)]


class WeightedRows(nn.Module):
    def forward(self, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        """(T, C) table, and (P, J) rows with weights from 0 to 1 -> (P, 1, C) weighted sums."""
        weights, spans = weights.unsqueeze(1), _spans(rows.shape[0], 16)
        return torch.cat([weights[span] @ F.embedding(rows[span], table) for span in spans])


class TablePooler(ChannelsLastPooler):
    """Pools one image's boxes from all levels at once."""

    weighted_rows: WeightedRows

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        channels = int(x[0].shape[1])
        table = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, channels) for level in x])
        shapes = torch.stack([torch._shape_as_tensor(level)[2:] for level in x])
        lengths = shapes[:, 0] * shapes[:, 1]
        scales = torch.tensor([pooler.spatial_scale for pooler in self.level_poolers])
        own = assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        boxes, starts = box_lists[0].tensor * scales[own][:, None], lengths.cumsum(0) - lengths
        samples = self.level_poolers[0].samples(boxes, shapes[own].int(), starts[own].int())
        pooled = self.weighted_rows(table, *samples)
        return pooled.view(-1, *self.output_size, channels).permute(0, 3, 1, 2)


class TableDeformableConv(DeformableConv):
    """Applies each tap's weights to every pixel first, and then samples the results."""

    weighted_rows: WeightedRows
    per_tap: nn.Conv2d

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        table = self.per_tap(F.pad(x, (1, 2, 1, 2))).permute(0, 2, 3, 1)
        pixels, weights = bilinear_neighbours(self.offset(x)[:, : 2 * TAPS])
        taps = torch.arange(TAPS, dtype=torch.int32).repeat_interleave(4)
        rows = pixels.view(-1, 4 * TAPS) * TAPS + taps
        table = table.reshape(-1, self.out_channels)
        sums = self.weighted_rows(table, rows, weights.view(-1, 4 * TAPS)) + self.bias
        return sums.view(1, x.shape[2], x.shape[3], -1).permute(0, 3, 1, 2)


class FusedAttention(nn.Module):
    """timm's plain self-attention as one operator, which never stores all pairs of tokens."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj, self.heads = attention.qkv, attention.proj, attention.num_heads

    @staticmethod
    def suits(module: Any) -> bool:
        kind = type(module)
        if not (kind.__name__ == "Attention" and kind.__module__ == "timm.layers.attention"):
            return False
        extras = (getattr(module, name, None) for name in ("q_norm", "k_norm", "norm", "gate"))
        return all(extra is None or isinstance(extra, nn.Identity) for extra in extras)

    def forward(self, x: Tensor, **_no_mask: Any) -> Tensor:
        return self.proj(
            _MultiHead.apply(*self.qkv(x).split(self.proj.in_features, dim=2), self.heads)
        )


class MlpInPieces(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        """(B, N, C) tokens -> the same."""
        return torch.cat([self.mlp(x[:, span]) for span in _spans(x.shape[1], 8)], dim=1)


class _MultiHead(torch.autograd.Function):
    """Exports as ONNX Runtime's operator. The tracer needs only a result of the right shape."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
        return value.clone()

    @staticmethod
    def symbolic(graph: Any, query: Any, key: Any, value: Any, heads: int) -> Any:
        result = graph.op(f"{MICROSOFT}::MultiHeadAttention", query, key, value, num_heads_i=heads)
        return result.setType(value.type().with_sizes([None] * 3))


def adapt_modules(model: nn.Module) -> None:
    """Change a frozen model in place, for tracing on one image."""
    modules: list[Any] = list(model.modules())
    for module in modules:
        if FusedAttention.suits(getattr(module, "attn", None)):
            module.attn = FusedAttention(module.attn)
            if type(getattr(module, "mlp", None)).__name__ == "Mlp":
                module.mlp = MlpInPieces(module.mlp)
        if type(module) is ChannelsLastPooler and module.level_poolers[0].sampling_ratio > 0:
            module.__class__ = TablePooler
        elif type(module) is DeformableConv:
            module.__class__ = TableDeformableConv
            kernel = module.weight.permute(2, 3, 0, 1).flatten(0, 2)[..., None, None]
            module.per_tap = nn.Conv2d(module.in_channels, len(kernel), 1, bias=False)
            module.per_tap.weight = nn.Parameter(kernel.contiguous(), requires_grad=False)
            # The fast kernel needs whole blocks of 16 output channels.
            for parameter in module.offset.parameters():
                parameter.data = torch.cat([parameter, parameter[: -len(parameter) % 16]])
        else:
            continue
        module.add_module(SCOPE, WeightedRows())
