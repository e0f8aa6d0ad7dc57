"""Pasting small masks into their boxes, one window at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

Window = tuple[slice, slice]  # rows, columns
Size = tuple[int, int]  # height, width

# `BoxMasks` plans this many boxes at a time, which bounds its memory in the largest pictures.
PLANNED = 256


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


def on_host(integers: Tensor) -> Any:
    """Integers that a loop slices by: lists, read from the device at once, or a traced tensor."""
    return integers if torch.jit.is_tracing() else integers.tolist()


def corners(bounds: Tensor) -> tuple[int, int, int, int]:
    """x0, y0, x1, y1 of one of the places that `plan_pasting` gives."""
    return int(bounds[0]), int(bounds[1]), int(bounds[2]), int(bounds[3])


def put(canvas: Tensor, values: Tensor, bounds: Tensor) -> Tensor:
    """The (H, W) canvas with these values within `bounds`. The canvas itself may be changed."""
    x0, y0, x1, y1 = corners(bounds)
    if torch.jit.is_scripting():  # ONNX writes whole rows at once, but a window pixel by pixel.
        canvas[y0:y1] = torch.cat([canvas[y0:y1, :x0], values, canvas[y0:y1, x1:]], dim=1)
    else:
        canvas[y0:y1, x0:x1] = values
    return canvas


def plan_pasting(boxes: Tensor, size: Size, side: int, fade: bool) -> tuple[Tensor, Any]:
    """All that `paste` needs for (N, 4) boxes on a map, worked out at once and not box by box.

    With `fade`, everything beyond a mask's grid of `side` × `side` is zero, as Detectron2 pastes.
    Otherwise the grid's edge is repeated, as `interpolate` resizes.

    Returns:
        weights: (L, side) bilinear weights of each box's columns and then its rows, box after box.
        places: (N, 5) `on_host`, each box's `pixel_bounds` and where its weights begin.
    """
    bounds = pixel_bounds(boxes, size)
    lengths = (bounds[:, 2:] - bounds[:, :2]).reshape(-1)  # Each box has a span along either axis.
    stops = lengths.cumsum(0)
    starts = stops - lengths
    position = torch.arange(lengths.sum() + 1, device=boxes.device)  # type: ignore[call-overload]
    span = torch.zeros_like(position).scatter_add(0, stops, torch.ones_like(stops)).cumsum(0)[:-1]
    pixels = position[:-1] + (bounds[:, :2].reshape(-1) - starts)[span]
    low, high = boxes[:, :2].reshape(-1)[span], boxes[:, 2:].reshape(-1)[span]
    source = (pixels.float() + 0.5 - low) / (high - low).clamp(min=1e-6) * float(side) - 0.5
    source = source if fade else source.clamp(0.0, float(side - 1))
    distance = source[:, None] - torch.arange(side, device=boxes.device).float()
    return (1 - distance.abs()).relu(), on_host(torch.cat([bounds, starts[::2, None]], dim=1))


def paste(mask: Tensor, weights: Tensor, place: Tensor) -> Tensor:
    """An (M, M) mask resized to its box -> its (h, w) values within the box's bounds.

    Resizing is separable, so two small matrix products give the pixels. Gradients flow through.
    """
    x0, y0, x1, y1 = corners(place)
    first = int(place[4])
    middle = first + x1 - x0
    return weights[middle : middle + y1 - y0] @ mask @ weights[first:middle].t()


class BoxMasks:
    """N masks of M×M, each pasted into its box when asked for.

    Memory therefore follows the largest box, and never objects × height × width.

    Args:
        masks: (N, M, M) float32 logits or probabilities.
        boxes: (N, 4) x0, y0, x1, y1 in pixels of a map of `size`.
        fade: as for `plan_pasting`.
    """

    def __init__(self, masks: Tensor, boxes: Tensor, size: Size, *, fade: bool) -> None:
        self.masks = masks
        self.boxes = boxes
        self.size = size
        self.fade = fade

    def __len__(self) -> int:
        return len(self.masks)

    def __iter__(self) -> Iterator[tuple[Window, Tensor]]:
        """The part of the map that each mask covers, and its (h, w) values there."""
        for masks, boxes in zip(self.masks.split(PLANNED), self.boxes.split(PLANNED)):
            weights, places = plan_pasting(boxes, self.size, masks.shape[1], self.fade)
            # Indexing would give each mask a gradient the size of all.
            for mask, place in zip(masks.unbind(), places):
                x0, y0, x1, y1 = corners(place)
                yield (slice(y0, y1), slice(x0, x1)), paste(mask, weights, place)

    def to_bitmasks(self, threshold: float = 0.5) -> Tensor:
        """(N, H, W) bool, for code that needs Detectron2's dense format."""
        dense = torch.zeros(len(self), *self.size, dtype=torch.bool, device=self.masks.device)
        for mask, (window, values) in zip(dense, self):
            mask[window] = values >= threshold
        return dense
