"""Detectron2's RPN, with the same proposals and losses from less work."""

import warnings
from typing import Any

import torch
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.modeling.proposal_generator.rpn import RPN, StandardRPNHead
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from sunet.modeling.heads.anchor_matching import match_anchors
from sunet.structures.box_masks import Size
from sunet.structures.segments import MAX_SEGMENTS

MOST_PROPOSALS = 4 * MAX_SEGMENTS
LIKELY = -1.0  # the logit of an anchor with about one chance in four

ScoredAnchors = tuple[list[Boxes], list[Tensor], list[Tensor]]


@PROPOSAL_GENERATOR_REGISTRY.register()
class SparseRPN(RPN):
    """Decodes only the best anchors, and backpropagates only through the sampled ones."""

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        head = self.rpn_head
        is_standard = type(head) is StandardRPNHead and isinstance(head.conv, nn.Conv2d)
        if self.training and not is_standard:
            return super().forward(images, features, gt_instances)
        losses = {}
        if self.training:
            assert gt_instances is not None
            # This comes first, as autocast would reuse casts of the weights that have no gradient.
            levels = [features[name] for name in self.in_features]
            losses = self._sampled_losses(levels, self._anchors(levels), gt_instances)
        return self.predict_proposals(*self.score_anchors(features), images.image_sizes), losses

    def _anchors(self, levels: list[Tensor]) -> list[Boxes]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.meshgrid")  # Detectron2's call is outdated.
            return self.anchor_generator(levels)

    @torch.no_grad()
    def score_anchors(self, features: dict[str, Tensor]) -> ScoredAnchors:
        """Per level: A anchors, their (B, A) logits and their (B, A, 4) deltas."""
        levels = [features[name] for name in self.in_features]
        logits, deltas = self.rpn_head(levels)
        return (
            self._anchors(levels),
            [level.permute(0, 2, 3, 1).flatten(1) for level in logits],
            [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, 4) for level in deltas],
        )

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each image, (A,) labels of 1, 0 or -1 for unused, and (A, 4) matched true boxes."""
        every, labels, boxes = Boxes.cat(anchors), [], []
        for truth in gt_instances:
            matched, label = match_anchors(self.anchor_matcher, truth.gt_boxes, every)
            if self.anchor_boundary_thresh >= 0:
                label[~every.inside_box(truth.image_size, self.anchor_boundary_thresh)] = -1
            labels.append(self._subsample_labels(label))
            boxes.append(matched)
        return labels, boxes

    def _sampled_losses(
        self, levels: list[Tensor], anchors: list[Boxes], truth: list[Instances]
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
        """Each image's best proposals, from what `score_anchors` gives."""
        before, after = self.pre_nms_topk[self.training], self.post_nms_topk[self.training]
        counts = [_at_most(logits.shape[1], before) for logits in pred_objectness_logits]
        boxes, scores = self._decode((anchors, pred_objectness_logits, pred_anchor_deltas), counts)
        if self.training:  # Detectron2's own, which also notices that training has diverged.
            limits = self.nms_thresh, before, after, self.min_box_size
            return find_top_rpn_proposals(boxes, scores, image_sizes, *limits, training=True)
        return [
            self._suppress([b[n] for b in boxes], [s[n] for s in scores], size, after)
            for n, size in enumerate(image_sizes)
        ]

    def likely_proposals(self, scored: ScoredAnchors, size: Size, wanted: Tensor) -> Instances:
        """One image's proposals from every anchor that may well be an object.

        Unless the boolean `wanted` is set there is one a level, so a traced graph skips the work.
        """
        counts = [
            ((logits > LIKELY).sum() * wanted).clamp(1, MOST_PROPOSALS) for logits in scored[1]
        ]
        boxes, scores = self._decode(scored, counts)
        return self._suppress([b[0] for b in boxes], [s[0] for s in scores], size, MOST_PROPOSALS)

    def _decode(
        self, scored: ScoredAnchors, counts: list[Any]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The (B, count, 4) boxes and (B, count) logits of each level's best anchors."""
        boxes, scores = [], []
        for level, logits, deltas, count in zip(*scored, counts):
            best, chosen = logits.topk(count, dim=1)
            decoded = [
                self.box2box_transform.apply_deltas(deltas[n][chosen[n]], level.tensor[chosen[n]])
                for n in range(len(logits))
            ]
            boxes.append(torch.stack(decoded))
            scores.append(best)
        return boxes, scores

    def _suppress(
        self, boxes: list[Tensor], scores: list[Tensor], size: Size, most: int
    ) -> Instances:
        """NMS within each level of one image, then the best of all levels. It can be traced."""
        kept = []
        for corners, logits in zip(boxes, scores):
            level = Instances(
                size, proposal_boxes=Boxes(corners.nan_to_num()), objectness_logits=logits.float()
            )
            level.proposal_boxes.clip(size)
            level = level[level.proposal_boxes.nonempty(self.min_box_size).nonzero()[:, 0]]
            kept.append(
                level[nms(level.proposal_boxes.tensor, level.objectness_logits, self.nms_thresh)]
            )
        proposals = Instances.cat(kept)
        return proposals[proposals.objectness_logits.argsort(descending=True)[:most]]


def _at_most(length: Any, limit: int) -> Any:
    """`min`, for the length of an axis, which is a tensor while a graph is traced."""
    return length.clamp(max=limit) if isinstance(length, Tensor) else min(length, limit)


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
