"""Integer maps, renumbered, resized and counted."""

import torch
from torch import Tensor

from sunet.structures.box_masks import Size


def relabel(labels: Tensor, table: Tensor) -> Tensor:
    """`table[labels]` for an (H, W) int32 map, with no int64 copy of it."""
    return table.index_select(0, labels.flatten()).view(labels.shape)


def nearest(old: int, new: int, device: torch.device) -> Tensor:
    """(new,) the pixel that each pixel of a resized axis comes from, by their centres."""
    return (2 * torch.arange(new, device=device) + 1) * old // (2 * new)


def resize_labels(labels: Tensor, size: Size) -> Tensor:
    """Nearest-neighbour resizing of an (h, w) integer map."""
    if labels.shape == size:
        return labels
    rows, columns = (nearest(old, new, labels.device) for old, new in zip(labels.shape, size))
    return labels[:, columns].index_select(0, rows)


def resized_tally(labels: Tensor, count: int, size: Size) -> Tensor:
    """`tally(resize_labels(labels, size), count)`, without the memory of a larger map."""
    if labels.shape == size or labels.numel() > size[0] * size[1]:
        return tally(resize_labels(labels, size), count)
    rows, columns = (
        tally(nearest(old, new, labels.device), old) for old, new in zip(labels.shape, size)
    )
    return tally(labels, count, rows[:, None] * columns)


def tally(labels: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
    """(count,) how often each value occurs in a map, or the sum of its `weights` there."""
    labels = labels.flatten()
    if weights is None and not torch.jit.is_tracing():  # ONNX has no `bincount`.
        return labels.bincount(minlength=count)
    weights = torch.ones_like(labels, dtype=torch.int64) if weights is None else weights.flatten()
    return weights.new_zeros(count).scatter_add(0, labels.long(), weights)
