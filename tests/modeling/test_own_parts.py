"""The whole model with Detectron2's other parts, and with users' own."""

import copy

import numpy as np
import pytest
import torch
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY, build_model
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import BitMasks, PolygonMasks
from detectron2.utils.events import EventStorage
from torch import nn
from torch.testing import assert_close

import sunet
from sunet.modeling.build import build_network
from sunet.ops.optimize import freeze, optimize
from tests.modeling.test_models import assert_trains_and_predicts
from tests.support import TINY, pairs, training_sample

CASCADE = {
    "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}


def config(name="sunet_R50_cityscapes", **settings):
    common = {"MODEL.RESNETS.NORM": "BN", "SUNET.PRECISION": "fp32"}
    return sunet.get_config(name, pairs(TINY | common | settings))


def losses_of(model, sample):
    torch.manual_seed(1)
    with EventStorage():
        return model.train()([sample])


@SEM_SEG_HEADS_REGISTRY.register()
class HeadWithLoss(SemSegFPNHead):
    def losses(self, logits, targets):
        self.seen = targets
        return {"loss_own": logits.square().mean()}


@SEM_SEG_HEADS_REGISTRY.register()
class HeadWithLossInForward(SemSegFPNHead):
    def forward(self, features, targets=None):
        return None, {"loss_own": self.layers(features).mean()}


@SEM_SEG_HEADS_REGISTRY.register()
class BrokenHead(nn.Module):
    def __init__(self, cfg, input_shape):
        super().__init__()
        self.width = input_shape["a typing mistake"]


def test_the_constructor_leaves_its_modules_and_optimize_changes_no_result():
    name = "panoptic_fpn_R50_coco"  # It has frozen norms and group norms.
    plain = build_model(
        config(name, **{"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.PIXEL_STD": [5e3] * 3})
    )
    assert not any(type(m).__module__.startswith("sunet.ops") for m in plain.modules())
    fast, sample = optimize(copy.deepcopy(plain)), training_sample(num_stuff=53)
    assert type(plain.roi_heads.box_pooler) is ROIPooler is not type(fast.roi_heads.box_pooler)
    assert fast.state_dict().keys() == plain.state_dict().keys()
    assert_close(losses_of(fast, sample), losses_of(plain, sample), atol=1e-4, rtol=1e-3)


def test_speed_ups_skip_modules_that_they_do_not_know():
    class OwnNorm(nn.GroupNorm):
        pass

    class OwnLayer(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(2, 2)

    model = optimize(nn.Sequential(OwnNorm(1, 2), OwnLayer(), nn.Linear(2, 2)))
    freeze(model, torch.bfloat16)
    assert type(model[0]) is OwnNorm
    assert (model[1].linear.weight.dtype, model[2].weight.dtype) == (torch.float32, torch.bfloat16)


def test_stock_poolers_get_exact_boxes_in_half_precision():
    model, seen = build_model(config(**{"SUNET.PRECISION": "bf16"})), set()
    for pooler in (model.roi_heads.box_pooler, model.roi_heads.mask_pooler):
        pooler.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0][0].dtype))
    assert_trains_and_predicts(model, [training_sample()])
    assert seen == {torch.float32}


@pytest.mark.parametrize("kind", [BitMasks, PolygonMasks])
def test_detectron2s_masks_give_the_losses_of_ours(kind):
    model, sample = build_network(config()), training_sample()
    expected, objects = losses_of(model, sample), sample["instances"]
    outlines = objects.gt_boxes.tensor[:, [0, 1, 2, 1, 2, 3, 0, 3]].double().numpy()
    objects.gt_masks = kind(
        objects.gt_masks.tensor if kind is BitMasks else [[o] for o in outlines]
    )
    assert_close(losses_of(model, sample), expected, atol=1e-3, rtol=0)


def test_a_cascade_trains_and_detects_what_detectron2s_does():
    model, sample = build_network(config(**CASCADE)), training_sample()
    for predictor in model.roi_heads.box_predictor:
        nn.init.normal_(predictor.bbox_pred.weight, std=0.3)
        nn.init.normal_(predictor.cls_score.weight, std=0.3)
    assert "loss_cls_stage2" in assert_trains_and_predicts(model, [sample])
    with torch.no_grad():
        images = model.preprocess_image([sample])
        features = model.backbone(images.tensor)
        (stock,), _ = model.roi_heads(
            images, features, model.proposal_generator(images, features)[0]
        )
    stock, ours = stock[stock.pred_boxes.nonempty()], model([sample])[0]["instances"]
    assert len(ours) > 3
    assert_close(
        (ours.pred_boxes.tensor, ours.scores),
        (stock.pred_boxes.tensor, stock.scores),
        atol=1e-3,
        rtol=1e-3,
    )


@pytest.mark.parametrize(
    ("name", "stuff", "labels"),
    [("sunet_R50_cityscapes", 11, [-1, 0, 11]), ("panoptic_fpn_R50_coco", 53, [-1, 0, 1])],
)
def test_a_semantic_head_trains_with_its_own_loss(name, stuff, labels):
    model = build_network(config(name, **{"MODEL.SEM_SEG_HEAD.NAME": "HeadWithLoss"}))
    losses = losses_of(model, training_sample(60, 90, num_stuff=stuff))
    assert "loss_own" in losses and "loss_sem_seg" not in losses
    targets = model.sem_seg_head.seen
    assert targets.shape == (1, 64, 96) and np.unique(targets).tolist() == labels
    assert targets[0, 20, 10] == (0 if model.numbering.merged_things else stuff)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL.SEM_SEG_HEAD.NAME", "HeadWithLossInForward", r"losses\(logits, targets\)"),
        ("MODEL.SEM_SEG_HEAD.NAME", "Absent", "'Absent'.*--import"),
        ("SUNET.FUSION.NAME", "Absent", "'Absent'.*--import"),
        ("MODEL.MASK_ON", False, "MASK_ON"),
        ("MODEL.ROI_HEADS.NAME", "CascadeROIHeads", "class-agnostic"),
    ],
)
def test_a_part_that_cannot_be_used_is_named(key, value, message):
    with pytest.raises(sunet.InputError, match=message):
        build_network(config(**{key: value}))


def test_a_bug_in_a_part_keeps_its_traceback():
    with pytest.raises(KeyError, match="a typing mistake"):
        build_network(config(**{"MODEL.SEM_SEG_HEAD.NAME": "BrokenHead"}))
