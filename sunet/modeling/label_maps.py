"""Integer maps, renumbered and resized."""

import torch
from torch import Tensor

from sunet.structures.box_masks import Size


def relabel(labels: Tensor, table: Tensor) -> Tensor:
    """`table[labels]` for an (H, W) int32 map, with no int64 copy of it."""
    return table.index_select(0, labels.flatten()).view(labels.shape)


def resize_labels(labels: Tensor, size: Size) -> Tensor:
    """Nearest-neighbour resizing of an (h, w) integer map, by pixel centres."""
    if labels.shape == size:
        return labels
    rows, columns = (
        (2 * torch.arange(new, device=labels.device) + 1) * old // (2 * new)
        for old, new in zip(labels.shape, size)
    )
    return labels[:, columns].index_select(0, rows)
