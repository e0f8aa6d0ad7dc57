"""The skeleton that all our models share (SUNet, figure 4).

                      ┌─ semantic head ───────────────────┐
image ─ backbone ─ neck                                   ├─ fusion ─ segments
                      └─ RPN ─ box head ─ mask head ──────┘
"""

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    GeneralizedRCNN,
    build_backbone,
    build_proposal_generator,
    build_roi_heads,
    build_sem_seg_head,
)
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from sunet.modeling.evidence import Evidence, without_things
from sunet.modeling.fusion import FUSION_REGISTRY, Fusion
from sunet.modeling.heads import instance
from sunet.modeling.heads.semantic import has_own_loss
from sunet.modeling.losses import dice_loss, pool_background, roi_loss, semantic_loss
from sunet.modeling.semantic_logits import SemanticLogits, in_chunks
from sunet.structures.numbering import Numbering
from sunet.utils.devices import PRECISIONS, choose_precision

Features = dict[str, Tensor]
Samples = list[dict[str, Any]]


class PanopticRCNN(GeneralizedRCNN):
    """Mask R-CNN with a semantic head and a fusion rule, each exchangeable.

    The modules stay as they are given; `sunet.ops.optimize.optimize` makes them faster.

    Args:
        sem_seg_head: has `layers(features)`, `common_stride`, `loss_weight` and `ignore_value`,
            as Detectron2's `SemSegFPNHead` does. Its channels are the stuff, then the things.
        num_stuff: how many of those channels are stuff.
        merged_things: the head has instead one channel for all things, and that one first.
        instance_loss_weight, roi_loss_weight, dice_loss_weight, hardest_fraction: see
            `SUNET.LOSS` in the config.
        precision: of the dense layers, as `SUNET.PRECISION`.
        more_objects: whether `inference` goes past its limits in a crowded image.
        rcnn_arguments: those of `GeneralizedRCNN`. In a model of stuff alone,
            `proposal_generator` and `roi_heads` are None.
    """

    @configurable
    def __init__(
        self,
        *,
        sem_seg_head: Any,
        fusion: Fusion,
        num_stuff: int,
        merged_things: bool = False,
        instance_loss_weight: float = 1.0,
        roi_loss_weight: float = 0.0,
        dice_loss_weight: float = 0.0,
        hardest_fraction: float = 1.0,
        precision: str = "auto",
        more_objects: bool = False,
        **rcnn_arguments: Any,
    ) -> None:
        super().__init__(**rcnn_arguments)
        num_things = 0
        if self.roi_heads is not None:
            instance.check_roi_heads(self.roi_heads)
            num_things = self.roi_heads.num_classes
        self.sem_seg_head = sem_seg_head
        self.fusion = fusion
        self.numbering = Numbering(num_stuff, num_things, merged_things and num_things > 0)
        self.head_has_loss = has_own_loss(sem_seg_head)
        self.instance_loss_weight = instance_loss_weight
        self.roi_loss_weight = roi_loss_weight
        self.dice_loss_weight = dice_loss_weight
        self.hardest_fraction = hardest_fraction
        self.precision_setting = precision
        self.more_objects = more_objects
        # This is counted now, as folding the norms for prediction changes it.
        self.parameter_count = sum(parameter.numel() for parameter in self.parameters())

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        backbone, things = build_backbone(cfg), cfg.MODEL.ROI_HEADS.NUM_CLASSES
        shapes = backbone.output_shape()
        thing_channels = min(things, 1) if cfg.SUNET.MERGED_THINGS else things
        return {
            "backbone": backbone,
            "proposal_generator": build_proposal_generator(cfg, shapes) if things else None,
            "roi_heads": build_roi_heads(cfg, shapes) if things else None,
            "sem_seg_head": build_sem_seg_head(cfg, shapes),
            "fusion": FUSION_REGISTRY.get(cfg.SUNET.FUSION.NAME)(cfg),
            "num_stuff": cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES - thing_channels,
            "merged_things": cfg.SUNET.MERGED_THINGS,
            "instance_loss_weight": cfg.SUNET.LOSS.INSTANCE_WEIGHT,
            "roi_loss_weight": cfg.SUNET.LOSS.ROI_WEIGHT,
            "dice_loss_weight": cfg.SUNET.LOSS.DICE_WEIGHT,
            "hardest_fraction": cfg.SUNET.LOSS.HARDEST_FRACTION,
            "precision": cfg.SUNET.PRECISION,
            "more_objects": cfg.SUNET.MORE_OBJECTS == "always",
            "input_format": cfg.INPUT.FORMAT,
            "vis_period": cfg.VIS_PERIOD,
            "pixel_mean": cfg.MODEL.PIXEL_MEAN,
            "pixel_std": cfg.MODEL.PIXEL_STD,
        }

    @property
    def precision(self) -> str:
        """The precision of the dense layers on the current device: "bf16", "fp16" or "fp32"."""
        return choose_precision(self.precision_setting, self.device)

    def forward(self, batched_inputs: Samples) -> Any:
        """Losses by name in training, and otherwise `inference`.

        Each input has "image", (3, H, W) in 0..255. Training adds "instances" and (H, W)
        "sem_seg" classes; inference may add the "height" and "width" of the output.
        """
        if not self.training:
            return self.inference(batched_inputs)
        labels = [sample["sem_seg"].to(self.device) for sample in batched_inputs]
        labels = [y.long().masked_fill(y == self.sem_seg_head.ignore_value, -1) for y in labels]
        labels = [self.numbering.channels(y) for y in labels]
        truth, losses = [], {}
        with self.autocast():
            images = self.preprocess_image(batched_inputs)
            features, head_logits = self.dense_outputs(images)
            head_logits = self._as_labelled(head_logits, batched_inputs)
            logits = self._per_image(head_logits, images)
            if self.roi_heads is not None:
                truth = [sample["instances"].to(self.device) for sample in batched_inputs]
                features = instance.for_pooling(self.roi_heads, features)
                proposals, rpn_losses = self.proposal_generator(images, features, truth)
                _, roi_losses = self.roi_heads(images, features, proposals, truth)
                for name, loss in (rpn_losses | roi_losses).items():
                    losses[name] = self.instance_loss_weight * loss.float()
                mask_head = partial(instance.mask_logits, self.roi_heads, features)
                losses |= self.fusion.losses(logits, labels, truth, mask_head)
        if truth and self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            self.visualize_training(batched_inputs, proposals)
        return self._semantic_losses(head_logits, logits, labels, truth) | losses

    @torch.no_grad()
    def inference(self, batched_inputs: Samples) -> Samples:
        """One dict per image, in Detectron2's format: see `Evidence.decide`."""
        images, outputs = [sample["image"] for sample in batched_inputs], []
        for sample, evidence in zip(batched_inputs, self.observe(images, self.more_objects)):
            height, width = evidence.semantic.size
            size = sample.get("height", height), sample.get("width", width)
            outputs.append(evidence.decide(self.fusion, size, "dense", self.more_objects))
        return outputs

    @torch.no_grad()
    def observe(self, images: list[Tensor], more: bool | Tensor = False) -> list[Evidence]:
        """Run the network on (3, H, W) images, up to the point where detections must be chosen.

        With `more`, a crowded image gets further proposals.
        """
        with self.autocast():
            batch = self.preprocess_image([{"image": image} for image in images])
            features, head_logits = self.dense_outputs(batch)
            logits = self._per_image(head_logits, batch)
            if self.roi_heads is None:
                return [without_things(semantic) for semantic in logits]
            features, found = instance.for_pooling(self.roi_heads, features), []
            parts = self.proposal_generator, self.roi_heads, self.fusion
            for index, semantic in enumerate(logits):
                own = {name: level[index : index + 1] for name, level in features.items()}
                image = ImageList(batch.tensor[index : index + 1], [semantic.size])
                boxes, scores = instance.find_candidates(*parts, image, own, more)
                found.append(
                    Evidence(semantic, boxes, scores, partial(self.mask_logits, features=own))
                )
            return found

    def dense_outputs(self, images: ImageList) -> tuple[Features, Tensor]:
        """The feature pyramid, and the semantic head's (B, C, h, w) logits."""
        features = self.backbone(images.tensor.contiguous(memory_format=torch.channels_last))
        return features, self.sem_seg_head.layers(features).float()

    def mask_logits(self, boxes: Boxes, classes: Tensor, features: Features) -> Tensor:
        """N boxes in one image and their (N,) classes -> (N, M, M) logits."""
        chunks = (in_chunks(rows, instance.MASK_CHUNK) for rows in (boxes.tensor, classes))
        head = partial(instance.mask_logits, self.roi_heads, features)
        with self.autocast():
            return torch.cat([head([Boxes(some)], own) for some, own in zip(*chunks)])

    def autocast(self) -> torch.autocast:
        """The context in which the dense layers run."""
        dtype = None if self.precision == "fp32" else PRECISIONS[self.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def _as_labelled(self, head_logits: Tensor, samples: Samples) -> Tensor:
        """The logits, with those classes pooled that an image's labels do not tell apart."""
        pools = [sample.get("background_classes") for sample in samples]
        if not any(pools):
            return head_logits
        channels = (self.numbering.to_head(head_logits.new_tensor(p or []).long()) for p in pools)
        return torch.stack(
            [pool_background(x, own) if len(own) else x for x, own in zip(head_logits, channels)]
        )

    def _per_image(self, head_logits: Tensor, images: ImageList) -> list[SemanticLogits]:
        """Each image's logits, with the padding that it would have alone and not its batch's."""
        stride, multiple = self.sem_seg_head.common_stride, self.backbone.size_divisibility or 1
        logits = []
        for values, size in zip(self.numbering.from_head(head_logits), images.image_sizes):
            height, width = size[0], size[1]
            padded = ((side + multiple - 1) // multiple * multiple for side in (height, width))
            rows, columns = ((side + stride - 1) // stride for side in padded)
            own = values[:, :rows, :columns]
            logits.append(SemanticLogits(own, stride, (height, width), self.numbering))
        return logits

    def _semantic_losses(
        self,
        head_logits: Tensor,
        logits: list[SemanticLogits],
        labels: list[Tensor],
        truth: list[Instances],
    ) -> dict[str, Tensor]:
        head, weight = self.sem_seg_head, self.sem_seg_head.loss_weight
        if self.head_has_loss:
            own = [self.numbering.to_head(y).masked_fill(y < 0, head.ignore_value) for y in labels]
            targets = ImageList.from_tensors(
                own, self.backbone.size_divisibility, head.ignore_value
            )
            losses = dict(head.losses(head_logits, targets.tensor))
        else:
            dense = [semantic_loss(x, y, self.hardest_fraction) for x, y in zip(logits, labels)]
            losses = {"loss_sem_seg": weight * torch.stack(dense).mean()}
        if self.dice_loss_weight:
            overlaps = [dice_loss(x, y) for x, y in zip(logits, labels)]
            losses["loss_sem_dice"] = weight * self.dice_loss_weight * torch.stack(overlaps).mean()
        if self.roi_loss_weight and truth:
            in_boxes = [roi_loss(x, y, t.gt_boxes) for x, y, t in zip(logits, labels, truth)]
            losses["loss_sem_roi"] = weight * self.roi_loss_weight * torch.stack(in_boxes).mean()
        return losses


@META_ARCH_REGISTRY.register()
class SUNet(PanopticRCNN):
    """SUNet and its baseline UPSNet. The config chooses the parts."""


@META_ARCH_REGISTRY.register()
class EfficientPS(PanopticRCNN):
    """EfficientPS. The config chooses the parts."""
