"""Many objects and many classes give the plain results, from work that stays bounded."""

import pytest
import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.matcher import Matcher
from detectron2.structures import BitMasks, Boxes, Instances, pairwise_iou
from torch.nn import functional as F
from torch.testing import assert_close

import sunet
from sunet.modeling import losses
from sunet.modeling.build import build_network
from sunet.modeling.fusion import PanopticHead, panoptic_head
from sunet.modeling.heads import anchor_matching
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.masks import SegmentMasks, object_map
from sunet.structures.numbering import Numbering
from tests.support import TINY, training_sample


def grid_of_objects(rows, columns):
    """Squares of 8 pixels that fill the picture."""
    ids = torch.arange(rows * columns).view(rows, columns).int()
    corners = 8 * torch.stack([ids % columns, ids // columns], dim=2).view(-1, 2)
    pixels = ids.repeat_interleave(8, 0).repeat_interleave(8, 1)
    return Instances(
        pixels.shape,
        gt_boxes=Boxes(torch.cat([corners, corners + 8], dim=1)),
        gt_classes=torch.zeros(ids.numel(), dtype=torch.int64),
        gt_masks=SegmentMasks(pixels, ids.flatten()),
    )


@pytest.mark.parametrize("pairs", [2**22, 3000])
@pytest.mark.filterwarnings("ignore:torch.meshgrid")
def test_anchors_are_matched_in_bands_as_detectron2_matches_them(pairs, monkeypatch):
    monkeypatch.setattr(anchor_matching, "PAIRS", pairs)
    generator = DefaultAnchorGenerator(
        sizes=[[16], [40]], aspect_ratios=[0.5, 1, 2], strides=[4, 8]
    )
    anchors = Boxes.cat(generator([torch.empty(1, 1, 30, 20), torch.empty(1, 1, 15, 10)]))
    corners = (torch.rand(30, 2) * torch.tensor([60, 100])).round()
    truth = Boxes(torch.cat([corners, corners + torch.randint(2, 30, (30, 2))], dim=1))
    matcher = Matcher([0.3, 0.7], [0, -1, 1], allow_low_quality_matches=True)
    matches, labels = matcher(pairwise_iou(truth, anchors))
    assert_close(
        anchor_matching.match_anchors(matcher, truth, anchors), (truth.tensor[matches], labels)
    )


def test_the_panoptic_loss_samples_a_crowd_and_ignores_the_rest(monkeypatch):
    monkeypatch.setattr(panoptic_head, "MOST_TRAINED", 10)
    head = PanopticHead(score_threshold=0, overlap_threshold=0, stuff_area_limit=0)
    logits = torch.randn(2, 16, 16, requires_grad=True)
    semantic, labels = (
        SemanticLogits(logits, 4, (64, 64), Numbering(1, 1)),
        torch.ones(64, 64).long(),
    )

    def mask_head(boxes, classes):
        assert len(classes) == 7
        return torch.randn(7, 28, 28)

    head.losses([semantic], [labels], [grid_of_objects(8, 8)], mask_head)[
        "loss_panoptic"
    ].backward()
    assert logits.grad[0].count_nonzero() == 10 * 4  # Each object has four cells.


def test_an_untrained_model_asks_for_no_more_proposals():
    doubtful = {
        "MODEL.RESNETS.NORM": "BN",
        "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH": 0,
    }
    model = build_network(sunet.get_config("sunet_R50_cityscapes", TINY | doubtful))
    for parameter in model.proposal_generator.rpn_head.objectness_logits.parameters():
        parameter.data.zero_()
    image = training_sample()["image"]
    assert len(model.eval().observe([image], more=True)[0].boxes) == 30
    model.proposal_generator.rpn_head.objectness_logits.bias.data.fill_(3)
    assert len(model.observe([image], more=True)[0].boxes) > 60


def test_object_maps_are_the_same_for_any_kind_of_mask():
    objects = grid_of_objects(4, 5)[torch.tensor([7, 2, 19])]
    ours = object_map(objects, 4)
    objects.gt_masks = BitMasks(objects.gt_masks.tensor)
    assert torch.equal(ours, object_map(objects, 4))
    assert (ours[2, 4], ours[0, 4], ours[7, 9], ours[0, 0]) == (0, 1, 2, -1)


def test_with_many_classes_the_semantic_loss_takes_one_pixel_of_each_cell(monkeypatch):
    monkeypatch.setattr(losses, "MOST_DENSE_CLASSES", 4)
    logits, labels = torch.randn(5, 8, 16), torch.randint(-1, 5, (30, 45))
    dense = F.interpolate(logits[None], scale_factor=4, mode="bilinear")[..., :30, :45]
    offsets = [(slice(y, None, 4), slice(x, None, 4)) for y in range(4) for x in range(4)]
    exact = [
        F.cross_entropy(dense[:, :, y, x], labels[None, y, x], ignore_index=-1) for y, x in offsets
    ]
    semantic = SemanticLogits(logits, 4, (30, 45), Numbering(3, 2))
    drawn = torch.stack([losses.semantic_loss(semantic, labels) for _ in range(150)])
    distances = (drawn[:, None] - torch.stack(exact)).abs()
    assert distances.amin(dim=1).max() < 1e-5 and distances.amin(dim=0).max() < 1e-5
