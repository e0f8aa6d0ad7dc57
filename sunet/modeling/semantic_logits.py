"""Semantic logits read at full resolution without being upsampled whole."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from sunet.structures.box_masks import Size, Window

# Interpolated values held at a time.
CHUNK = 2**20


@dataclass(frozen=True)
class SemanticLogits:
    """One image's logits X, which stand for their bilinear upsampling X↑ cut to `size`.

    Attributes:
        values: (S + K, h, w) float32, stuff first; padding included. There may also be just
            one channel for all things.
        stride: 1 or an even number.
        size: the unpadded network input, H and W.
    """

    values: Tensor
    stride: int
    size: Size
    num_stuff: int

    @cached_property
    def best_stuff(self) -> tuple[Tensor, Tensor]:
        """(H, W) maximum of X↑ over the stuff channels, and (H, W) its channel."""
        return self._upsampled_max(self.values[: self.num_stuff])

    @cached_property
    def best_thing(self) -> tuple[Tensor, Tensor]:
        """The same over the thing channels, counted from 0."""
        return self._upsampled_max(self.values[self.num_stuff :])

    @cached_property
    def labels(self) -> Tensor:
        """(H, W) int16 argmax of X↑."""
        (stuff, stuff_class), (thing, thing_class) = self.best_stuff, self.best_thing
        return torch.where(thing > stuff, thing_class + self.num_stuff, stuff_class)

    def labels_at(self, size: Size) -> Tensor:
        """(*size) int16 argmax of `dense(size)`, a channel at a time."""
        if size == self.size:
            return self.labels
        best = self.dense(size, slice(0, 1))[0]
        labels = torch.zeros_like(best, dtype=torch.int16)
        for channel in range(1, len(self.values)):
            logit = self.dense(size, slice(channel, channel + 1))[0]
            labels.masked_fill_(logit > best, channel)
            best.clamp_(min=logit)
        return labels

    def thing_in_window(self, thing_class: int, window: Window) -> Tensor:
        """(h, w) X↑ of one thing class inside a window."""
        cells = [
            slice(max(span.start // self.stride - 1, 0), span.stop // self.stride + 2)
            for span in window
        ]
        channel = min(self.num_stuff + thing_class, len(self.values) - 1)
        patch = self._upsample(self.values[channel, None, cells[0], cells[1]])[0]
        top, left = (span.start - c.start * self.stride for span, c in zip(window, cells))
        height, width = (span.stop - span.start for span in window)
        return patch[top : top + height, left : left + width]

    def dense(self, size: Size, channels: slice = slice(None)) -> Tensor:
        """(C, *size) X↑ resized bilinearly, which is Detectron2's `sem_seg` output."""
        full = self._upsample(self.values[channels])[:, : self.size[0], : self.size[1]]
        return full if size == self.size else F.interpolate(full[None], size, mode="bilinear")[0]

    def _upsample(self, maps: Tensor) -> Tensor:
        return F.interpolate(maps[None], scale_factor=self.stride, mode="bilinear")[0]

    def _upsampled_max(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Exact `max` over the channels of the upsampled (C, h, w) logits.

        The pixels between four neighbouring cells are convex combinations of them. Where one
        channel wins all four, it wins those pixels too; only the other squares need all channels.
        """
        stride, margin = self.stride, self.stride // 2
        cells = F.pad(logits[None], (1, 1, 1, 1), mode="replicate")[0].permute(1, 2, 0).contiguous()
        best, winner = cells.max(dim=2)
        rows, columns = best.shape[0] - 1, best.shape[1] - 1

        def corners(grid: Tensor) -> Tensor:
            shifted = [grid[y : y + rows, x : x + columns] for y in (0, 1) for x in (0, 1)]
            return torch.stack(shifted, dim=2).flatten(0, 1)

        step = (torch.arange(stride, device=logits.device) + 0.5 * (stride > 1)) / stride
        line = torch.stack([1 - step, step], dim=1)
        blend = torch.kron(line, line)  # (stride², 4) weights of the corners
        winners = corners(winner.short())
        values = corners(best) @ blend.T  # (squares, stride²)
        channels = winners[:, :1].repeat(1, stride**2)

        contested = (winners != winners[:, :1]).any(dim=1).nonzero()[:, 0]
        offsets = contested.new_tensor([0, 1, columns + 1, columns + 2])[:, None]
        for squares in contested.split(max(CHUNK // (stride**2 * len(logits)), 1)):
            around = cells.flatten(0, 1)[squares + squares // columns + offsets]  # (4, n, C)
            pixels = (blend @ around.flatten(1)).view(stride**2, len(squares), len(logits))
            value, channel = pixels.max(dim=2)
            values[squares], channels[squares] = value.T, channel.T.short()

        def assemble(squares: Tensor) -> Tensor:
            tiled = squares.view(rows, columns, stride, stride).transpose(1, 2)
            whole = tiled.reshape(rows * stride, columns * stride)
            first = stride - margin
            return whole[first : first + self.size[0], first : first + self.size[1]]

        return assemble(values), assemble(channels)
