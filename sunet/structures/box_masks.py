"""Pasting small masks into their boxes, one window at a time."""

from collections.abc import Iterator
from typing import Any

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


def pixel_bounds(boxes: Tensor, size: Size) -> Tensor:
    """(N, 4) boxes -> (N, 4) int64 x0, y0, x1, y1 of the pixels that they touch on a map."""
    x0, y0 = (boxes[:, axis].floor().long().clamp(0, size[1 - axis]) for axis in (0, 1))
    x1, y1 = (boxes[:, 2 + axis].ceil().long().clamp(0, size[1 - axis]) for axis in (0, 1))
    return torch.stack([x0, y0, x1.maximum(x0), y1.maximum(y0)], dim=1)


def to_windows(bounds: list[list[int]]) -> list[Window]:
    return [(slice(y0, y1), slice(x0, x1)) for x0, y0, x1, y1 in bounds]


def on_host(integers: Tensor) -> Any:
    """Integers that a loop slices by: lists, read from the device at once, or a traced tensor."""
    return integers if torch.jit.is_tracing() else integers.tolist()


def corners(bounds: Tensor) -> tuple[int, int, int, int]:
    """One row of `on_host(pixel_bounds(...))`."""
    return int(bounds[0]), int(bounds[1]), int(bounds[2]), int(bounds[3])


def put(canvas: Tensor, values: Tensor, bounds: Tensor) -> Tensor:
    """The (H, W) canvas with these values within `bounds`. The canvas itself may be changed."""
    x0, y0, x1, y1 = corners(bounds)
    if torch.jit.is_scripting():  # ONNX writes whole rows at once, but a window pixel by pixel.
        canvas[y0:y1] = torch.cat([canvas[y0:y1, :x0], values, canvas[y0:y1, x1:]], dim=1)
    else:
        canvas[y0:y1, x0:x1] = values
    return canvas


def paste(mask: Tensor, box: Tensor, bounds: Tensor, fade: bool) -> Tensor:
    """An (M, M) mask resized bilinearly to its box -> its (h, w) values within `bounds`.

    Resizing is separable, so two small matrix products give the pixels. Gradients flow through.
    With `fade`, everything beyond the M×M grid is zero, as Detectron2 pastes. Otherwise the grid's
    edge is repeated, as `interpolate` resizes.
    """
    x0, y0, x1, y1 = corners(bounds)
    rows = _weights(y0, y1, box[1], box[3], mask.size(0), fade)
    columns = _weights(x0, x1, box[0], box[2], mask.size(1), fade)
    return rows @ mask @ columns.t()


def _weights(first: int, stop: int, low: Tensor, high: Tensor, side: int, fade: bool) -> Tensor:
    """(stop − first, side) interpolation weights along an axis, for a box from `low` to `high`."""
    pixels = torch.arange(first, stop, device=low.device).float()
    source = (pixels + 0.5 - low) / (high - low).clamp(min=1e-6) * float(side) - 0.5
    source = source if fade else source.clamp(0.0, float(side - 1))
    distance = source.unsqueeze(1) - torch.arange(side, device=low.device).float()
    return (1 - distance.abs()).relu()


class BoxMasks:
    """N masks of M×M, each pasted into its box when asked for.

    Memory therefore follows the largest box, and never objects × height × width.

    Args:
        masks: (N, M, M) float32 logits or probabilities.
        boxes: (N, 4) x0, y0, x1, y1 in pixels of a map of `size`.
        fade: as for `paste`.

    Attributes:
        windows: the part of the map that each mask covers.
    """

    def __init__(self, masks: Tensor, boxes: Tensor, size: Size, *, fade: bool) -> None:
        self.masks = masks
        self.boxes = boxes
        self.size = size
        self.fade = fade
        self._each = masks.unbind()  # Indexing would give each mask a gradient the size of all.
        self._bounds = on_host(pixel_bounds(boxes, size))
        self.windows = to_windows(self._bounds)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, index: int) -> Tensor:
        """(h, w) values of one mask in its window."""
        return paste(self._each[index], self.boxes[index], self._bounds[index], self.fade)

    def __iter__(self) -> Iterator[tuple[Window, Tensor]]:
        return ((window, self[index]) for index, window in enumerate(self.windows))

    def to_bitmasks(self, threshold: float = 0.5) -> Tensor:
        """(N, H, W) bool, for code that needs Detectron2's dense format."""
        dense = torch.zeros(len(self), *self.size, dtype=torch.bool, device=self.masks.device)
        for mask, (window, values) in zip(dense, self):
            mask[window] = values >= threshold
        return dense
