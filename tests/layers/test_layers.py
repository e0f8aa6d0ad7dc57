import copy

import pytest
import torch
import torchvision
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch.testing import assert_close

from sunet.layers import deform_conv
from sunet.layers.attention import CBAM, SqueezeExcitation
from sunet.layers.norm_act import SeparableConv
from sunet.layers.pixel_relation import PixelRelationBlock
from sunet.layers.recompute import recomputed
from sunet.ops.conv import FoldingConv2d, bake_norms
from sunet.ops.group_norm import RepeatableGroupNorm
from sunet.ops.optimize import optimize
from sunet.ops.roi_align import GatherROIAlign


def assert_same_with_gradients(ours, theirs, inputs, tolerance=1e-4):
    assert_close(ours, theirs, atol=tolerance, rtol=tolerance)
    upstream = torch.randn_like(theirs)
    for a, b in zip(*(torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs))):
        assert_close(a, b, atol=tolerance * max(float(b.abs().max()), 1), rtol=0)


def test_pixel_relation_block_is_equation_6():
    block, x = PixelRelationBlock(6), torch.randn(2, 6, 4, 5)
    torch.nn.init.normal_(block.score.weight)
    expected = torch.empty_like(x)
    for image in range(2):
        pixels = [x[image, :, row, column] for row in range(4) for column in range(5)]
        weights = [torch.exp(block.score.weight[0] @ pixel) for pixel in pixels]
        context = sum(w / sum(weights) * pixel for w, pixel in zip(weights, pixels))
        expected[image] = x[image] + context[:, None, None]
    assert_close(block(x), expected)
    assert_close(block(x.contiguous(memory_format=torch.channels_last)), expected)


def test_pixel_relation_block_starts_uniform_and_still_learns():
    block, x = PixelRelationBlock(6), torch.randn(1, 6, 4, 5)
    assert_close(block(x), x + x.mean((2, 3), keepdim=True))
    block(x).square().sum().backward()
    assert block.score.weight.grad.abs().sum() > 0


def test_with_a_gain_the_block_starts_as_the_identity_and_can_become_the_papers():
    block, x = PixelRelationBlock(6, gain=True), torch.randn(1, 6, 4, 5)
    assert torch.equal(block(x), x)
    block(x).square().sum().backward()
    assert block.gain.grad.abs().min() > 0
    torch.nn.init.ones_(block.gain)
    assert_close(block(x), PixelRelationBlock(6)(x))


def test_se_and_cbam_follow_their_papers():
    x, se, cbam = torch.randn(2, 32, 5, 6), SqueezeExcitation(32), CBAM(32)

    def mlp(module, v):
        return (v @ module.gate[0].weight.T).relu() @ module.gate[2].weight.T

    mean, peak = x.flatten(2).mean(2), x.flatten(2).max(2).values
    assert_close(se(x), x * mlp(se, mean).sigmoid()[..., None, None])
    y = x * (mlp(cbam, mean) + mlp(cbam, peak)).sigmoid()[..., None, None]
    summary = torch.cat([y.mean(1, keepdim=True), y.max(1, keepdim=True).values], 1)
    assert_close(cbam(x), y * cbam.spatial(summary).sigmoid())


@pytest.mark.parametrize("reach", [0.3, 2.0, 30.0])
@pytest.mark.parametrize("shape", [(2, 5, 7, 9), (1, 8, 1, 2)])
def test_deformable_convolution_matches_torchvision(reach, shape):
    x, offsets = torch.randn(shape), reach * torch.randn(shape[0], 18, *shape[2:])
    inputs = [
        t.requires_grad_() for t in (x, offsets, torch.randn(4, shape[1], 3, 3), torch.randn(4))
    ]
    expected = torchvision.ops.deform_conv2d(*inputs, padding=1)
    assert_same_with_gradients(deform_conv.deform_conv3x3(*inputs), expected, inputs)


def test_deformable_convolution_in_tiles_and_in_bf16():
    x, offsets = torch.randn(2, 16, 50, 70), 3 * torch.randn(2, 18, 50, 70)
    weight, bias = torch.randn(8, 16, 3, 3) / 12, torch.randn(8)
    expected = torchvision.ops.deform_conv2d(x, offsets, weight, bias, padding=1)
    with torch.no_grad():
        assert_close(
            deform_conv.deform_conv3x3(x, offsets, weight, bias), expected, atol=1e-4, rtol=0
        )
        in_bf16 = deform_conv.deform_conv3x3(x.bfloat16(), offsets, weight, bias)
    assert_close(in_bf16.float(), expected, atol=0.06, rtol=0)


def test_deformable_convolution_starts_plain_and_its_offsets_learn():
    layer, x = deform_conv.DeformableConv(4, 3), torch.randn(1, 4, 6, 7)
    assert_close(layer(x), torch.conv2d(x, layer.weight, layer.bias, padding=1))
    layer(x).square().sum().backward()
    assert layer.offset.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 2])
def test_roi_align_matches_torchvision(aligned, sampling_ratio):
    features = torch.randn(2, 5, 20, 30, requires_grad=True)
    corners = torch.rand(40, 2) * torch.tensor([140.0, 100]) - 15
    boxes = torch.cat([corners, corners + torch.rand(40, 2) ** 2 * 120], dim=1)
    boxes[:2] = torch.tensor([[0, 0, 120, 80], [30, 30, 30, 30]])
    rois = torch.cat([torch.randint(2, (40, 1)), boxes], dim=1)
    pool = GatherROIAlign((7, 7), 0.25, sampling_ratio, aligned)
    expected = torchvision.ops.roi_align(features, rois, 7, 0.25, sampling_ratio, aligned)
    assert_same_with_gradients(pool(features, rois), expected, [features])
    assert pool(features, rois[:0]).shape == (0, 5, 7, 7)


def test_folding_changes_neither_values_nor_gradients_nor_names():
    plain = Conv2d(3, 4, 3, bias=False, norm=FrozenBatchNorm2d(4), activation=torch.nn.ReLU())
    for buffer in plain.norm.buffers():
        buffer.uniform_(0.5, 2)
    folded, x = copy.deepcopy(plain), torch.randn(2, 3, 8, 8)
    assert type(optimize(folded)) is FoldingConv2d
    assert folded.state_dict().keys() == plain.state_dict().keys()
    for conv in (plain, folded):
        conv(x).square().sum().backward()
    assert_close(folded.weight.grad, plain.weight.grad, atol=1e-3, rtol=1e-4)
    bake_norms(folded)
    assert folded.norm is None
    assert_close(folded(x), plain(x))


def test_recomputing_gives_the_same_gradients_and_statistics():
    plain, x = SeparableConv(4, 6), torch.randn(2, 4, 8, 8)
    twice = copy.deepcopy(plain)
    plain(x).square().sum().backward()
    recomputed(twice, x).square().sum().backward()
    assert_close(twice.depthwise.weight.grad, plain.depthwise.weight.grad)
    assert_close(twice.pointwise.norm.running_var, plain.pointwise.norm.running_var)


@pytest.mark.parametrize(
    ("size", "stride", "dilation"),
    [(5, 1, (1, 1)), (5, 2, (1, 1)), (3, 1, (6, 21)), (3, 1, (18, 15))],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_depthwise_gradients(size, stride, dilation, dtype, tolerance):
    padding = tuple(size // 2 * d for d in dilation)
    conv = FoldingConv2d(256, 256, size, stride, padding, dilation, groups=256)
    x = torch.randn(2, 256, 22, 40).contiguous(memory_format=torch.channels_last).requires_grad_()
    exact = torch.conv2d(
        x.double(), conv.weight.double(), conv.bias.double(), stride, padding, dilation, 256
    )
    assert_same_with_gradients(
        conv(x.to(dtype)).double(), exact, [x, conv.weight, conv.bias], tolerance
    )


def test_group_norm_is_the_same_on_any_number_of_threads():
    x, threads = (
        torch.randn(1, 64, 60, 90).contiguous(memory_format=torch.channels_last),
        torch.get_num_threads(),
    )
    results = []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(RepeatableGroupNorm(32, 64)(x))
    assert torch.equal(results[0], results[1])
    assert_close(results[0], torch.nn.GroupNorm(32, 64)(x))
