"""Pasting small masks into their boxes, one window at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

Window = tuple[slice, slice]  # rows, columns
Size = tuple[int, int]  # height, width


def pixel_windows(boxes: Tensor, stride: int = 1) -> Tensor:
    """(N, 4) boxes -> (N, 4) whole-pixel boxes on a map of that stride, as UPSNet rounds them.

    A window runs from the pixel of the box's first to that of its last pixel, and is never empty.
    """
    first = (boxes[:, :2] / stride).floor()
    last = ((boxes[:, 2:] - 1) / stride).floor()
    return torch.cat([first, torch.maximum(first, last) + 1], dim=1)


def to_windows(bounds: list[list[int]]) -> list[Window]:
    return [(slice(y0, y1), slice(x0, x1)) for x0, y0, x1, y1 in bounds]


class BoxMasks:
    """N masks of M×M, each resized bilinearly to its box when asked for.

    Resizing is separable: two small matrix products give a window's pixels, so memory follows
    the largest box and never instances × height × width. Gradients flow through.

    Args:
        masks: (N, M, M) float32 logits or probabilities.
        boxes: (N, 4) x0, y0, x1, y1 in pixels of a map of `size`.
        fade: treat everything beyond the M×M grid as zero, as Detectron2 pastes. Otherwise the
            grid's edge is repeated, as `interpolate` resizes.

    Attributes:
        windows: the part of the map that each mask covers.
    """

    def __init__(self, masks: Tensor, boxes: Tensor, size: Size, *, fade: bool) -> None:
        self.masks = masks
        self.size = size
        origin, extent = boxes[:, :2], (boxes[:, 2:] - boxes[:, :2]).clamp(min=1e-6)
        limit = boxes.new_tensor(size[::-1])
        first = origin.floor().clamp(min=0).minimum(limit).long()
        stop = boxes[:, 2:].ceil().minimum(limit).long().maximum(first)
        bounds = torch.cat([first, stop], dim=1).tolist()
        self.windows = to_windows(bounds)

        def weights(axis: int) -> tuple[Tensor, ...]:
            """For each box, (pixels along the axis, M) interpolation weights."""
            lengths = [bound[axis + 2] - bound[axis] for bound in bounds]
            counts = stop[:, axis] - first[:, axis]
            box = torch.repeat_interleave(counts, output_size=sum(lengths))
            pixel = torch.arange(len(box), device=box.device)
            pixel += (first[:, axis] + counts - counts.cumsum(0))[box]
            side = masks.shape[-1]
            source = (pixel + 0.5 - origin[box, axis]) / extent[box, axis] * side - 0.5
            source = source if fade else source.clamp(0, side - 1)
            distance = source[:, None] - torch.arange(side, device=box.device)
            return distance.abs_().neg_().add_(1).clamp_(min=0).split(lengths)

        self._columns, self._rows = weights(0), weights(1)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Tensor:
        """(h, w) values of one mask in its window."""
        return self._rows[index] @ self.masks[index] @ self._columns[index].T

    def __iter__(self) -> Iterator[tuple[Window, Tensor]]:
        return ((window, self[index]) for index, window in enumerate(self.windows))

    def to_bitmasks(self, threshold: float = 0.5) -> Tensor:
        """(N, H, W) bool, for code that needs Detectron2's dense format."""
        dense = torch.zeros(len(self), *self.size, dtype=torch.bool, device=self.masks.device)
        for mask, (window, values) in zip(dense, self):
            mask[window] = values >= threshold
        return dense
