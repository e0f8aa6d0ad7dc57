"""The skeleton that all our models share (SUNet, figure 4).

                      ┌─ semantic head ───────────────────┐
image ─ backbone ─ neck                                   ├─ fusion ─ segments
                      └─ RPN ─ box head ─ mask head ──────┘
"""

from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN, build_sem_seg_head
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from sunet.modeling.evidence import DetectorThresholds, Evidence
from sunet.modeling.fusion import FUSION_REGISTRY, Fusion
from sunet.modeling.heads.instance import adapt_to_fast_path, mask_logits, score_proposals
from sunet.modeling.losses import dice_loss, roi_loss, semantic_loss
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.ops.conv import fold_frozen_norms
from sunet.ops.group_norm import make_group_norms_repeatable
from sunet.utils.devices import PRECISIONS, choose_precision


class PanopticRCNN(GeneralizedRCNN):
    """Mask R-CNN with a semantic head and a fusion rule, each exchangeable.

    Args:
        sem_seg_head: has `layers(features)`, `common_stride`, `loss_weight` and `ignore_value`,
            as Detectron2's `SemSegFPNHead` does. Its channels are the stuff, then the things.
        num_stuff: how many of those channels are stuff.
        merged_things: the head has instead one channel for all things, and that one first.
        instance_loss_weight, roi_loss_weight, dice_loss_weight, hardest_fraction: see
            `SUNET.LOSS` in the config.
        precision: of the dense layers; "auto", "bf16" or "fp32".
        rcnn_arguments: those of `GeneralizedRCNN`.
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
        **rcnn_arguments: Any,
    ) -> None:
        super().__init__(**rcnn_arguments)
        self.sem_seg_head = sem_seg_head
        self.fusion = fusion
        self.num_stuff = num_stuff
        self.merged_things = merged_things
        self.instance_loss_weight = instance_loss_weight
        self.roi_loss_weight = roi_loss_weight
        self.dice_loss_weight = dice_loss_weight
        self.hardest_fraction = hardest_fraction
        self.precision_setting = precision
        adapt_to_fast_path(self.proposal_generator, self.roi_heads)
        fold_frozen_norms(self)
        make_group_norms_repeatable(self)
        nn.Module.to(self, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        rcnn = super().from_config(cfg)
        thing_channels = 1 if cfg.SUNET.MERGED_THINGS else cfg.MODEL.ROI_HEADS.NUM_CLASSES
        return {
            **rcnn,
            "sem_seg_head": build_sem_seg_head(cfg, rcnn["backbone"].output_shape()),
            "fusion": FUSION_REGISTRY.get(cfg.SUNET.FUSION.NAME)(cfg),
            "num_stuff": cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES - thing_channels,
            "merged_things": cfg.SUNET.MERGED_THINGS,
            "instance_loss_weight": cfg.SUNET.LOSS.INSTANCE_WEIGHT,
            "roi_loss_weight": cfg.SUNET.LOSS.ROI_WEIGHT,
            "dice_loss_weight": cfg.SUNET.LOSS.DICE_WEIGHT,
            "hardest_fraction": cfg.SUNET.LOSS.HARDEST_FRACTION,
            "precision": cfg.SUNET.PRECISION,
        }

    @property
    def precision(self) -> str:
        """The precision of the dense layers on the current device: "bf16" or "fp32"."""
        return choose_precision(self.precision_setting, self.device)

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        """Losses by name in training, and otherwise `inference`.

        Each input has "image", (3, H, W) in 0..255. Training adds "instances" and (H, W)
        "sem_seg"; inference may add the "height" and "width" of the output.
        """
        if not self.training:
            return self.inference(batched_inputs)
        truth = [sample["instances"].to(self.device) for sample in batched_inputs]
        labels = [sample["sem_seg"].to(self.device) for sample in batched_inputs]
        labels = [y.long().masked_fill(y == self.sem_seg_head.ignore_value, -1) for y in labels]
        labels = [y.clamp(max=self.num_stuff) for y in labels] if self.merged_things else labels
        with self._autocast():
            images, features, logits = self._trunk(batched_inputs)
            proposals, rpn_losses = self.proposal_generator(images, features, truth)
            _, roi_losses = self.roi_heads(images, features, proposals, truth)
            mask_head = partial(mask_logits, self.roi_heads, features)
            fusion_losses = self.fusion.losses(logits, labels, truth, mask_head)
        if self.vis_period > 0 and get_event_storage().iter % self.vis_period == 0:
            self.visualize_training(batched_inputs, proposals)
        instance_losses = {**rpn_losses, **roi_losses}
        return {
            **self._semantic_losses(logits, labels, truth),
            **{name: self.instance_loss_weight * loss for name, loss in instance_losses.items()},
            **fusion_losses,
        }

    @torch.no_grad()
    def inference(self, batched_inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """One dict per image, in Detectron2's format: see `Evidence.decide`."""
        head = self.roi_heads.box_predictor
        detector = DetectorThresholds(
            head.test_score_thresh, head.test_nms_thresh, head.test_topk_per_image
        )
        outputs = []
        for sample, evidence in zip(batched_inputs, self.observe(batched_inputs)):
            height, width = evidence.semantic.size
            size = sample.get("height", height), sample.get("width", width)
            outputs.append(evidence.decide(size, "dense", self.fusion, detector))
        return outputs

    def observe(self, batched_inputs: list[dict[str, Any]]) -> list[Evidence]:
        """Run the network up to the point where detections must be chosen."""

        def image_evidence(index: int) -> Evidence:
            own = {name: level[index : index + 1] for name, level in features.items()}

            def masks(boxes: Boxes, classes: Tensor) -> Tensor:
                with self._autocast():
                    return mask_logits(self.roi_heads, own, [boxes], classes)

            return Evidence(
                logits[index], *score_proposals(self.roi_heads, own, proposals[index]), masks
            )

        with self._autocast():
            images, features, logits = self._trunk(batched_inputs)
            proposals, _ = self.proposal_generator(images, features)
            return [image_evidence(index) for index in range(len(images))]

    def dense_outputs(self, images: ImageList) -> tuple[dict[str, Tensor], Tensor]:
        """The feature pyramid, and (B, C, h, w) semantic logits with the stuff first."""
        features = self.backbone(images.tensor.contiguous(memory_format=torch.channels_last))
        logits = self.sem_seg_head.layers(features).float()
        return features, logits.roll(-1, dims=1) if self.merged_things else logits

    def _trunk(
        self, batched_inputs: list[dict[str, Any]]
    ) -> tuple[ImageList, dict[str, Tensor], list[SemanticLogits]]:
        """The padded batch, its feature pyramid, and each image's semantic logits."""
        images = self.preprocess_image(batched_inputs)
        features, batch_logits = self.dense_outputs(images)
        stride, multiple = self.sem_seg_head.common_stride, self.backbone.size_divisibility
        logits = []
        for values, size in zip(batch_logits, images.image_sizes):
            # Keep the padding that the image would have alone, not that of its batch.
            rows, columns = (-(-side // multiple) * multiple // stride for side in size)
            own = values[:, :rows, :columns]
            logits.append(SemanticLogits(own, stride, (size[0], size[1]), self.num_stuff))
        return images, features, logits

    def _semantic_losses(
        self, logits: list[SemanticLogits], labels: list[Tensor], truth: list[Instances]
    ) -> dict[str, Tensor]:
        weight = self.sem_seg_head.loss_weight
        dense = [semantic_loss(x, y, self.hardest_fraction) for x, y in zip(logits, labels)]
        losses = {"loss_sem_seg": weight * torch.stack(dense).mean()}
        if self.dice_loss_weight:
            overlaps = [dice_loss(x, y) for x, y in zip(logits, labels)]
            losses["loss_sem_dice"] = weight * self.dice_loss_weight * torch.stack(overlaps).mean()
        if self.roi_loss_weight:
            in_boxes = [roi_loss(x, y, t.gt_boxes) for x, y, t in zip(logits, labels, truth)]
            losses["loss_sem_roi"] = weight * self.roi_loss_weight * torch.stack(in_boxes).mean()
        return losses

    def _autocast(self) -> torch.autocast:
        precision = self.precision
        dtype = None if precision == "fp32" else PRECISIONS[precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)


@META_ARCH_REGISTRY.register()
class SUNet(PanopticRCNN):
    """SUNet and its baseline UPSNet. The config chooses the parts."""


@META_ARCH_REGISTRY.register()
class EfficientPS(PanopticRCNN):
    """EfficientPS. The config chooses the parts."""
