"""Semantic logits read at full resolution without being upsampled whole."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from sunet.structures.box_masks import Size, corners
from sunet.structures.numbering import Numbering

# How many interpolated values are held at a time.
CHUNK = 2**20


@dataclass(frozen=True)
class SemanticLogits:
    """One image's logits X, which stand for their bilinear upsampling X↑ cut to `size`.

    Attributes:
        values: (C, h, w) float32, by the channels of `numbering`; padding included.
        stride: 1 or an even number.
        size: the unpadded network input, H and W.
    """

    values: Tensor
    stride: int
    size: Size
    numbering: Numbering

    @cached_property
    def best_stuff(self) -> tuple[Tensor, Tensor]:
        """(H, W) maximum of X↑ over the stuff channels, and (H, W) int32 its channel."""
        return self._upsampled_max(self.values[: self.numbering.num_stuff])

    @cached_property
    def best_thing(self) -> tuple[Tensor, Tensor]:
        """The same over the thing channels."""
        first = self.numbering.num_stuff
        logit, index = self._upsampled_max(self.values[first:])
        return logit, index + first

    @cached_property
    def labels(self) -> Tensor:
        """(H, W) int32 argmax of X↑."""
        if not self.numbering.num_things:
            return self.best_stuff[1]
        (stuff, stuff_channel), (thing, thing_channel) = self.best_stuff, self.best_thing
        return torch.where(thing > stuff, thing_channel, stuff_channel)

    @cached_property
    def probabilities(self) -> Tensor:
        """(C, rows, columns) softmax of X, without the padding."""
        rows, columns = ((side + self.stride - 1) // self.stride for side in self.size)
        values = self.values[:, :rows, :columns]
        # Written out, as a softmax along the first axis is several times slower in ONNX Runtime.
        powers = (values - values.amax(dim=0)).exp()
        return powers / powers.sum(dim=0)

    def labels_at(self, size: Size) -> Tensor:
        """(*size) int32 argmax of `dense(size)`, a channel at a time."""
        if size == self.size:
            return self.labels
        best = self.dense(size, slice(0, 1))[0]
        labels = torch.zeros_like(best, dtype=torch.int32)
        for channel in range(1, len(self.values)):
            logit = self.dense(size, slice(channel, channel + 1))[0]
            labels.masked_fill_(logit > best, channel)
            best.clamp_(min=logit)
        return labels

    def dense(self, size: Size, channels: slice = slice(None)) -> Tensor:
        """(C, *size) X↑ resized bilinearly, which is Detectron2's `sem_seg` output."""
        full = F.interpolate(self.values[None, channels], scale_factor=self.stride, mode="bilinear")
        full = full[:, :, : self.size[0], : self.size[1]]
        return (full if size == self.size else F.interpolate(full, size, mode="bilinear"))[0]

    def _upsampled_max(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Exact `max` over the channels of the upsampled (C, h, w) logits.

        The pixels between four neighbouring cells are convex combinations of them. Where one
        channel wins all four, it wins those pixels too; only the other squares need all channels.
        """
        stride, count = self.stride, int(logits.shape[0])
        cells = F.pad(logits[None], (1, 1, 1, 1), mode="replicate")[0].permute(1, 2, 0).contiguous()
        best, winner = cells.max(dim=2)
        rows, columns = best.shape[0] - 1, best.shape[1] - 1

        def around(grid: Tensor) -> Tensor:
            shifted = [grid[y : y + rows, x : x + columns] for y in (0, 1) for x in (0, 1)]
            return torch.stack(shifted, dim=2).view(-1, 4)

        step = (torch.arange(stride, device=logits.device) + 0.5 * (stride > 1)) / stride
        line = torch.stack([1 - step, step], dim=1)
        blend = (line[:, None, :, None] * line[:, None]).view(-1, 4)  # (stride², 4) of the corners
        winners = around(winner.int())
        values = around(best) @ blend.t()  # (squares, stride²)
        channels = winners[:, :1].repeat(1, stride**2)

        contested = (winners != winners[:, :1]).any(dim=1).nonzero()[:, 0]
        for squares in in_chunks(contested, max(CHUNK // (stride**2 * count), 1)):
            first = squares + squares // columns
            four = torch.cat([first, first + 1, first + columns + 1, first + columns + 2])
            pixels = blend @ cells.view(-1, count).index_select(0, four).view(4, -1)
            value, channel = pixels.view(stride**2, -1, count).max(dim=2)
            values[squares], channels[squares] = value.t(), channel.t().int()

        def assemble(squares: Tensor) -> Tensor:
            tiled = squares.view(rows, columns, stride, stride).transpose(1, 2)
            whole = tiled.reshape(rows * stride, columns * stride)
            first = stride - stride // 2
            return whole[first : first + self.size[0], first : first + self.size[1]]

        return assemble(values), assemble(channels)


def in_chunks(rows: Tensor, most: int) -> tuple[Tensor, ...]:
    """Pieces that bound the memory of what follows. A traced graph cannot vary their number."""
    return (rows,) if torch.jit.is_tracing() else rows.split(most)


def upsampled_window(logits: Tensor, stride: int, bounds: Tensor) -> Tensor:
    """One channel's (h, w) logits -> X↑ within `bounds`, from the few cells that those need."""
    x0, y0, x1, y1 = corners(bounds)
    top, left = max(y0 // stride - 1, 0), max(x0 // stride - 1, 0)
    cells = logits[top : y1 // stride + 2, left : x1 // stride + 2].unsqueeze(0).unsqueeze(0)
    size = [cells.size(2) * stride, cells.size(3) * stride]
    patch = F.interpolate(cells, size, mode="bilinear", align_corners=False)[0, 0]
    return patch[y0 - top * stride : y1 - top * stride, x0 - left * stride : x1 - left * stride]
