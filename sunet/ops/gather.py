"""A weighted gather of rows: the core of deformable convolution and RoIAlign on a CPU.

With channels last, a feature map is a table with one row per pixel, and bilinear sampling is a
weighted sum of a few rows. `embedding_bag` does that with vector instructions.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def weighted_gather(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """out[p] = Σ_j weights[p, j]·table[rows[p, j]], in the table's precision.

    Args:
        table: (T, C).
        rows: (P, J) int32.
        weights: (P, J) float32.

    Returns:
        (P, C)
    """
    return _WeightedGather.apply(table.contiguous(), rows, weights)


class _WeightedGather(torch.autograd.Function):
    """`embedding_bag`'s own backward pass adds row by row, and is several times slower."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.table_length = len(table)
        ctx.save_for_backward(table if weights.requires_grad else None, rows, weights)
        return _bags(table, rows.flatten(), weights.flatten(), _regular_starts(rows))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        table, rows, weights = ctx.saved_tensors
        gradient = gradient.contiguous()
        table_gradient = weight_gradient = None
        if ctx.needs_input_grad[0]:
            # The transpose of a gather is a gather: group the reads by the row that they read.
            sorted_rows, order = rows.flatten().sort(stable=True)
            counts = torch.bincount(sorted_rows, minlength=ctx.table_length)
            readers = order.int() // rows.shape[1]
            starts = (counts.cumsum(0) - counts).int()
            table_gradient = _bags(gradient, readers, weights.flatten()[order], starts)
        if ctx.needs_input_grad[2]:
            readers = torch.arange(len(rows), dtype=torch.int32).repeat_interleave(rows.shape[1])
            weight_gradient = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                gradient.float(), table.float(), rows.flatten(), _regular_starts(rows), readers, 0
            ).view_as(weights)
        return table_gradient, None, weight_gradient


def _regular_starts(rows: Tensor) -> Tensor:
    return torch.arange(0, rows.numel(), rows.shape[1], dtype=torch.int32)


def _bags(table: Tensor, rows: Tensor, weights: Tensor, starts: Tensor) -> Tensor:
    # Detached, because `embedding_bag` keeps books for a backward pass whenever it might need them.
    weights = weights.detach().to(table.dtype)
    return F.embedding_bag(rows, table.detach(), starts, mode="sum", per_sample_weights=weights)
