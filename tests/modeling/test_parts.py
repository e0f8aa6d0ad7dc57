"""Necks, heads and losses against their formulas, and fast rewrites against Detectron2."""

import math

import pytest
import timm
import torch
import torchvision
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_backbone
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.structures import BitMasks, Boxes, ImageList
from detectron2.utils.events import EventStorage
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sunet
from sunet.checkpoint.renaming import BOTTOM_UP, from_classifier
from sunet.modeling.backbones.efficientnet import EfficientNetEncoder
from sunet.modeling.build import build_network
from sunet.modeling.heads.deformable_semantic import DeformableSemanticHead
from sunet.modeling.heads.efficientps_semantic import EfficientPSSemanticHead
from sunet.modeling.heads.rpn import SparseRPN
from sunet.modeling.losses import dice_loss, roi_loss, semantic_loss
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.masks import SegmentMasks
from sunet.structures.numbering import Numbering
from tests.support import TINY, pairs, training_sample

SHAPES = {f"p{level}": ShapeSpec(channels=8, stride=2**level) for level in range(2, 7)}


def tiny_config(name="sunet_R50_cityscapes", **settings):
    return sunet.get_config(name, pairs(TINY | {"SUNET.PRECISION": "fp32"} | settings))


def pyramid(channels=8, batch=2):
    return {
        n: torch.randn(batch, channels, 64 // s.stride, 128 // s.stride) for n, s in SHAPES.items()
    }


def up(x, factor):
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


@pytest.mark.parametrize("merge", ["add", "concat"])
@pytest.mark.parametrize("attention", [True, False])
@pytest.mark.parametrize("global_context", [True, False])
def test_convectional_network(merge, attention, global_context):
    settings = {"MERGE": merge, "ATTENTION": attention, "GLOBAL_CONTEXT": global_context}
    neck = build_backbone(tiny_config(**{f"SUNET.NECK.{k}": v for k, v in settings.items()}))
    images = torch.randn(2, 3, 64, 96) / 100
    c = {level: neck.bottom_up(images)[f"res{level}"] for level in range(2, 6)}
    g = neck.global_context(c[5].mean((2, 3)))[..., None, None] if global_context else 0
    t, u = {5: neck.fpn_lateral5(c[5]) + g}, {2: neck.rising_lateral2(c[2])}
    for level in (4, 3, 2):
        above = t[level + 1].repeat_interleave(2, 2).repeat_interleave(2, 3)
        t[level] = getattr(neck, f"fpn_lateral{level}")(c[level]) + above
    for level in (3, 4, 5):
        u[level] = getattr(neck, f"rising_lateral{level}")(c[level]) + F.max_pool2d(
            u[level - 1], 1, 2
        )

    outputs = neck(images)
    for level in c:
        merged = t[level] + u[level] if merge == "add" else torch.cat([t[level], u[level]], 1)
        f = getattr(neck, f"fpn_output{level}")(merged)
        if attention:
            w1, w2 = neck.attention.gate[0].weight, neck.attention.gate[2].weight
            f = f + f * ((f.mean((2, 3)) @ w1.T).relu() @ w2.T).sigmoid()[..., None, None]
        assert_close(outputs[f"p{level}"], f, atol=1e-5 * float(f.detach().abs().max()), rtol=0)
    assert torch.equal(outputs["p6"], outputs["p5"][..., ::2, ::2])


def test_the_block_sits_on_the_residual_branch_of_res3_and_res4():
    resnet = build_backbone(tiny_config()).bottom_up
    stages = [
        n.split(".")[0]
        for n, m in resnet.named_modules()
        if isinstance(m, sunet.PixelRelationBlock)
    ]
    assert stages == ["res3"] * 4 + ["res4"] * 6
    block, x = resnet.res3[1], torch.randn(1, 32, 6, 6)
    inner = block.conv2(block.conv1(x).relu()).relu()
    branch = block.conv3.norm(F.conv2d(inner, block.conv3.weight))
    assert_close(block(x), (x + branch + branch.mean((2, 3), keepdim=True)).relu())


def test_deformable_head_equals_the_wide_concatenation():
    shapes, features = dict(list(SHAPES.items())[:4]), pyramid()
    head = DeformableSemanticHead(shapes, num_classes=5, tower_dims=[6, 4])
    wide = torch.cat([up(head.tower(features[n]), s.stride / 4) for n, s in shapes.items()], 1)
    assert_close(head.layers(features), F.conv2d(wide, head.predictor.weight, head.predictor.bias))


def test_efficientps_head_follows_its_formula():
    head = EfficientPSSemanticHead(dict(list(SHAPES.items())[:4]), num_classes=5, width=6).eval()
    p = pyramid()

    def dpc(cell, x):
        dilations = [unit.depthwise.dilation for unit in list(cell.children())[:5]]
        assert dilations == [(1, 6), (1, 1), (6, 21), (18, 15), (6, 3)]
        a = cell.first(x)
        d = cell.tall(a)
        return cell.project(torch.cat([a, cell.near(a), cell.wide(a), d, cell.after_tall(d)], 1))

    d5, d4 = dpc(head.dpc5, p["p5"]), dpc(head.dpc4, p["p4"])
    e3 = head.lsfe3(p["p3"]) + up(head.correction3(d4 + up(d5, 2)), 2)
    e2 = head.lsfe2(p["p2"]) + up(head.correction2(e3), 2)
    wide = torch.cat([e2, up(e3, 2), up(d4, 4), up(d5, 8)], 1)
    assert_close(head.layers(p), F.conv2d(wide, head.predictor.weight, head.predictor.bias))


@pytest.mark.parametrize("stripped", [True, False])
def test_encoder_computes_what_timm_does(stripped):
    changes = {"act_layer": nn.LeakyReLU, "se_layer": nn.Identity} if stripped else {}
    original = timm.create_model("tf_efficientnet_b1", **changes)
    images = torch.randn(2, 3, 64, 96)
    for _ in range(3):
        original(images)  # gives the norms statistics of their own
    encoder = EfficientNetEncoder(name="tf_efficientnet_b1", stripped=stripped).eval()
    state = from_classifier(original.state_dict())
    encoder.load_state_dict({name.removeprefix(BOTTOM_UP): value for name, value in state.items()})
    features = encoder(images)
    assert_close(features["res5"], original.eval().forward_features(images))
    assert [(f.shape[1], 64 // f.shape[2]) for f in features.values()] == [
        (24, 4),
        (40, 8),
        (112, 16),
        (1280, 32),
    ]
    assert any(".se." in name for name in encoder.state_dict()) != stripped


def random_semantic_case():
    labels = torch.randint(-1, 5, (30, 45))
    return SemanticLogits(torch.randn(5, 8, 16), 4, (30, 45), Numbering(3, 2)), labels


@pytest.mark.parametrize("fraction", [1.0, 0.25])
def test_semantic_loss(fraction):
    logits, labels = random_semantic_case()
    log_p = up(logits.values[None], 4)[0].log_softmax(0)
    losses = [
        -float(log_p[labels[y, x], y, x]) if labels[y, x] >= 0 else 0
        for y in range(30)
        for x in range(45)
    ]
    count = int((labels >= 0).sum()) if fraction == 1 else math.ceil(0.25 * 30 * 45)
    expected = sum(sorted(losses, reverse=True)[:count]) / count
    assert float(semantic_loss(logits, labels, fraction)) == pytest.approx(expected, rel=1e-5)
    assert semantic_loss(logits, torch.full_like(labels, -1), fraction) == 0


def test_dice_loss_averages_over_the_classes_that_are_present():
    logits, labels = random_semantic_case()
    labels[labels == 2] = 0
    pixels = F.interpolate(logits.values[None], scale_factor=4)[0, :, :30, :45].softmax(0)
    overlaps = [
        2 * pixels[k][labels == k].sum() / (pixels[k][labels >= 0].sum() + (labels == k).sum())
        for k in (0, 1, 3, 4)
    ]
    assert_close(dice_loss(logits, labels), 1 - sum(overlaps) / 4)
    assert dice_loss(logits, torch.full_like(labels, -1)) == 0


def test_roi_loss():
    logits, labels = random_semantic_case()
    boxes = torch.tensor([[0.0, 0, 45, 30], [10, 5, 21, 18], [44, 29, 45, 30]])
    pooled = torchvision.ops.roi_align(logits.values[None], [boxes], 28, 0.25, 2, aligned=True)
    total = 0
    for own, (x0, y0, x1, y1) in zip(pooled, boxes.long()):
        target = F.interpolate(
            labels[None, None, y0:y1, x0:x1].double(), (28, 28), mode="nearest-exact"
        )
        total += F.cross_entropy(own[None], target[0].long(), ignore_index=-1, reduction="sum")
    assert_close(roi_loss(logits, labels, Boxes(boxes)), total / (3 * 784))
    assert roi_loss(logits, labels, Boxes(boxes[:0])) == 0


@pytest.mark.parametrize("objects", [0, 3])
@pytest.mark.parametrize("training", [True, False])
def test_sparse_rpn_equals_detectron2s(training, objects):
    cfg, features = tiny_config(), pyramid()
    stock, sparse = RPN(cfg, SHAPES).train(training), SparseRPN(cfg, SHAPES).train(training)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.1)
    sparse.load_state_dict(stock.state_dict())
    images = ImageList(torch.empty(2, 3, 64, 128), [(64, 128), (60, 100)])
    truth = [training_sample(*size, objects)["instances"] for size in images.image_sizes]
    inputs, results = [level.requires_grad_() for level in features.values()], []
    for rpn in (stock, sparse):
        torch.manual_seed(1)
        with EventStorage():
            proposals, losses = rpn(images, features, truth)
        wrt = [*inputs, *rpn.parameters()]
        gradients = torch.autograd.grad(sum(losses.values()), wrt) if training else ()
        results.append(([p.proposal_boxes.tensor for p in proposals], losses, gradients))
    assert_close(*results)


def test_pooler_equals_detectron2s():
    ours = build_network(tiny_config()).roi_heads.box_pooler
    stock = ROIPooler(7, (1 / 4, 1 / 8, 1 / 16, 1 / 32), 2, "ROIAlignV2")
    levels = [torch.randn(2, 3, 640 // stride, 640 // stride) for stride in (4, 8, 16, 32)]
    corners = torch.rand(60, 2) * 200
    boxes = torch.cat([corners, corners + 600 * torch.rand(60, 1)], 1)
    for lists in ([Boxes(boxes[:45]), Boxes(boxes[45:])], [Boxes(boxes[:0])] * 2):
        assert_close(ours(levels, lists), stock(levels, lists), atol=1e-4, rtol=0)


def test_segment_masks_crop_as_bitmasks_do():
    ids = F.interpolate(torch.randint(4, (1, 1, 6, 8)).float(), (50, 70))[0, 0].int()
    masks = SegmentMasks(ids, torch.tensor([1, 2, 3]))[torch.tensor([2, 0, 0, 1, 2])]
    corners = torch.rand(5, 2) * 30
    boxes = torch.cat([corners, corners + 5 + 40 * torch.rand(5, 2)], 1)
    dense = BitMasks(torch.stack([ids == id for id in (3, 1, 1, 2, 3)]))
    assert torch.equal(masks.crop_and_resize(boxes, 28), dense.crop_and_resize(boxes, 28))
