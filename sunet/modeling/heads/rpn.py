"""Detectron2's RPN, with the same proposals and losses from less work."""

import torch
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.modeling.proposal_generator.rpn import RPN, StandardRPNHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F


@PROPOSAL_GENERATOR_REGISTRY.register()
class SparseRPN(RPN):
    """Decodes only the best anchors, and backpropagates only through the sampled ones."""

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        is_standard = type(self.rpn_head) is StandardRPNHead and isinstance(
            self.rpn_head.conv, nn.Conv2d
        )
        if not (self.training and is_standard):
            return super().forward(images, features, gt_instances)
        levels = [features[name] for name in self.in_features]
        anchors = self.anchor_generator(levels)
        losses = self._sampled_losses(levels, anchors, gt_instances)
        with torch.no_grad():
            logits, deltas = self.rpn_head(levels)
        logits = [level.permute(0, 2, 3, 1).flatten(1) for level in logits]
        deltas = [level.permute(0, 2, 3, 1).reshape(len(level), -1, 4) for level in deltas]
        return self.predict_proposals(anchors, logits, deltas, images.image_sizes), losses

    def _sampled_losses(
        self, levels: list[Tensor], anchors: list[Boxes], truth: list[Instances] | None
    ) -> dict[str, Tensor]:
        """The losses concern 256 anchors an image, so the head runs on their 3×3 patches alone."""
        labels, boxes = map(torch.stack, self.label_and_sample_anchors(anchors, truth))
        per_cell = self.anchor_generator.num_anchors[0]
        patches, sampled, first = [], [], 0
        for level, own in zip(levels, anchors):
            image, anchor = (labels[:, first : first + len(own)] >= 0).nonzero().unbind(dim=1)
            patches.append(_patches(level, image, anchor // per_cell))
            sampled.append(torch.stack([image, first + anchor]))
            first += len(own)
        image, anchor = torch.cat(sampled, dim=1)
        head = self.rpn_head
        kernel = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(torch.cat(patches), kernel, head.conv.bias).relu()[..., None, None]
        logits, deltas = head.objectness_logits(hidden), head.anchor_deltas(hidden)
        own_anchor = torch.arange(len(anchor), device=anchor.device), anchor % per_cell
        losses = self.losses(
            [Boxes.cat(anchors)[anchor]],
            [logits.flatten(1)[own_anchor][None]],
            [labels[image, anchor]],
            [deltas.reshape(-1, per_cell, 4)[own_anchor][None]],
            [boxes[image, anchor]],
        )
        return {name: loss / len(labels) for name, loss in losses.items()}

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: list[Tensor],
        pred_anchor_deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        """Per level: A anchors, (B, A) logits and (B, A, 4) deltas."""
        limit = self.pre_nms_topk[self.training]
        boxes, scores = [], []
        for level, logits, deltas in zip(anchors, pred_objectness_logits, pred_anchor_deltas):
            best, chosen = logits.topk(min(limit, logits.shape[1]), dim=1)
            decoded = self.box2box_transform.apply_deltas(
                deltas.take_along_dim(chosen[..., None], dim=1).flatten(0, 1),
                level.tensor[chosen.flatten()],
            )
            boxes.append(decoded.view(len(logits), -1, 4))
            scores.append(best)
        return find_top_rpn_proposals(
            boxes,
            scores,
            image_sizes,
            self.nms_thresh,
            limit,
            self.post_nms_topk[self.training],
            self.min_box_size,
            self.training,
        )


def _patches(level: Tensor, image: Tensor, cell: Tensor) -> Tensor:
    """(B, C, H, W) -> (N, 3·3·C) around N cells, each an index into H·W; zero outside the map."""
    _, channels, height, width = level.shape
    around = torch.arange(-1, 2, device=level.device)
    y = (cell // width).view(-1, 1, 1) + around[:, None]
    x = (cell % width).view(-1, 1, 1) + around
    inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
    rows = ((image.view(-1, 1, 1) * height + y) * width + x) * inside
    pixels = level.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, rows.flatten())
    return (pixels.view(-1, 3, 3, channels) * inside[..., None]).flatten(1)
