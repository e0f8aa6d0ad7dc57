"""RoIAlign (He et al., 2017) as a weighted gather on channels-last features."""

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import (
    ROIPooler,
    assign_boxes_to_levels,
    convert_boxes_to_pooler_format,
)
from detectron2.structures import Boxes
from torch import Tensor

from sunet.ops.gather import weighted_gather


class GatherROIAlign(ROIAlign):
    """Detectron2's `ROIAlign` in the features' own precision, and faster on a CPU."""

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        """(B, C, H, W) features and (R, 5) rows of image, x0, y0, x1, y1 -> (R, C, h, w)."""
        if not features.is_cpu or torch.jit.is_tracing():
            return super().forward(features.float(), rois).to(features.dtype)

        _, channels, height, width = features.shape
        bins_y, bins_x = self.output_size
        if not len(rois):
            return features.new_zeros(0, channels, bins_y, bins_x)
        table = features.permute(0, 2, 3, 1).reshape(-1, channels)
        shape = rois.new_tensor([height, width]).int().expand(len(rois), 2)
        first_rows = rois[:, 0].int() * (height * width)
        rows, weights = self.samples(rois[:, 1:] * self.spatial_scale, shape, first_rows)
        pooled = weighted_gather(table, rows, weights)
        return pooled.view(-1, bins_y, bins_x, channels).permute(0, 3, 1, 2)

    def samples(self, boxes: Tensor, shapes: Tensor, first_rows: Tensor) -> tuple[Tensor, Tensor]:
        """The J rows of the table that each bin averages, and their weights: (R·bins, J) each.

        Args:
            boxes: (R, 4) in cells of their maps.
            shapes, first_rows: (R, 2) height and width of those maps, and (R,) where they begin.
        """
        (bins_y, bins_x), boxes = self.output_size, boxes - (0.5 if self.aligned else 0)
        sizes = (boxes[:, 2:] - boxes[:, :2]).clamp(min=0 if self.aligned else 1)
        height, width = shapes[:, 0, None, None], shapes[:, 1, None, None]
        ys, y_weights = self._axis(boxes[:, 1], sizes[:, 1], bins_y, height)
        xs, x_weights = self._axis(boxes[:, 0], sizes[:, 0], bins_x, width)
        ys = ys * width + first_rows[:, None, None]
        rows = ys[:, :, None, :, None] + xs[:, None, :, None, :]
        weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
        per_bin = int(ys.shape[2]) * int(xs.shape[2])
        return rows.view(-1, per_bin), weights.view(-1, per_bin)

    def _axis(self, start: Tensor, size: Tensor, bins: int, limit: Tensor) -> tuple[Tensor, Tensor]:
        """Along one axis, the J pixels that each bin averages and their weights: (R, bins, J)."""
        bin_size = (size / bins).view(-1, 1, 1)
        if self.sampling_ratio > 0:
            samples = torch.full_like(bin_size, self.sampling_ratio)
        else:
            samples = bin_size.ceil()
        sample = torch.arange(max(self.sampling_ratio or int(samples.max()), 1))
        position = torch.arange(bins)[:, None] + (sample + 0.5) / samples.clamp(min=1)
        position = start.view(-1, 1, 1) + position * bin_size
        counted = (sample < samples) & (position >= -1) & (position <= limit)
        share = counted / samples.clamp(min=1)

        position = position.clamp(min=0).minimum((limit - 1).float())
        low = position.int()
        fraction = position - low
        pixels = torch.cat([low, low + 1], dim=2)
        weights = torch.cat([share * (1 - fraction), share * fraction], dim=2)
        if self.sampling_ratio <= 0:
            # These samples are at most a pixel apart, so neighbours share pixels: list each once.
            first, span = low[..., :1], len(sample) + 1
            slots = (pixels - first).clamp(max=span - 1).long()
            weights = weights.new_zeros(*low.shape[:2], span).scatter_add_(2, slots, weights)
            pixels = first + torch.arange(span, dtype=torch.int32)
        return pixels.minimum(limit - 1), weights


class ChannelsLastPooler(ROIPooler):
    """Detectron2's multi-level pooler, with output in the features' layout and precision."""

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """Levels (B, C, h, w) and the R boxes of all B images -> (R, C, size, size)."""
        if torch.jit.is_tracing():
            return super().forward(x, box_lists)
        rois = convert_boxes_to_pooler_format(box_lists)
        levels = assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        order = levels.argsort(stable=True)
        groups = rois[order].split(levels.bincount(minlength=len(x)).tolist())
        pooled = [
            pooler(level, group).permute(0, 2, 3, 1)
            for pooler, level, group in zip(self.level_poolers, x, groups)
        ]
        return torch.cat(pooled).index_select(0, order.argsort()).permute(0, 3, 1, 2)
