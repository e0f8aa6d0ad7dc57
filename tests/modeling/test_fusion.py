"""Each fusion rule against a dense version that is written straight from its formula."""

import math

import pytest
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.layers.mask_ops import _do_paste_mask
from detectron2.modeling.meta_arch.panoptic_fpn import combine_semantic_and_instance_outputs
from detectron2.modeling.postprocessing import detector_postprocess, sem_seg_postprocess
from detectron2.structures import Boxes, Instances
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from sunet.modeling.fusion import AdaptiveFusion, HeuristicMerge, PanopticHead
from sunet.modeling.fusion.segments import semantic_support
from sunet.modeling.semantic_logits import SemanticLogits, upsampled_window
from sunet.structures.box_masks import BoxMasks
from sunet.structures.masks import SegmentMasks
from sunet.structures.numbering import Numbering

S, K, H, W = 4, 3, 58, 83
CLASSES = Numbering(S, K)
LIMIT = 150
CASES = [(seed, [0, 1, 2, 5, 12][seed % 5]) for seed in range(20)]
SIZES = [(H, W), (101, 150), (40, 51)]


def resize(maps, size, mode="bilinear"):
    return F.interpolate(maps[None].float(), size, mode=mode)[0]


def random_case(seed, count, thing_channels=K):
    """Smooth logits with padding, and boxes of which some touch the border or are tiny."""
    torch.manual_seed(seed)
    values = resize(3 * torch.randn(S + thing_channels, 5, 7), (16, 24))
    values += 0.3 * torch.randn_like(values) - 3 * (seed % 4 == 3)
    corners = torch.rand(count, 2) * torch.tensor([W, H]) - 12
    boxes = Boxes(torch.cat([corners, corners + 12.3 + 45 * torch.rand(count, 2)], dim=1))
    boxes.clip((H, W))
    masks = resize(4 * torch.randn(count + 1, 4, 4) + 2, (28, 28))[:count]
    scores = torch.rand(count).sort(descending=True).values / 3 + 0.65
    things = Instances((H, W), pred_boxes=boxes, scores=scores, mask_logits=masks)
    things.pred_classes = torch.randint(K, (count,))
    return SemanticLogits(values, 4, (H, W), Numbering(S, K, thing_channels == 1)), things


def upsampled(semantic):
    return resize(semantic.values, (64, 96))[:, :H, :W]


def upsnet_terms(logits, box, thing_class, mask, stride=1):
    """A_i, Y_i and the box's pixels, at the size of `logits`."""
    x0, y0 = (math.floor(v / stride) for v in box[:2])
    x1, y1 = (max(math.floor((v - 1) / stride), low) + 1 for v, low in zip(box[2:], (x0, y0)))
    inside = torch.zeros(logits.shape[1:], dtype=torch.bool)
    inside[y0:y1, x0:x1] = True
    y = F.pad(
        resize(mask[None], (y1 - y0, x1 - x0))[0], (x0, inside.shape[1] - x1, y0, len(inside) - y1)
    )
    return logits[S + thing_class] * inside, y, inside


def survivors(masks, groups, threshold):
    kept = []
    for i, mask in enumerate(masks):
        taken = torch.zeros_like(mask)
        for j in kept:
            taken |= masks[j] & (groups[i] == groups[j])
        if mask.any() and (mask & taken).sum() / mask.sum() <= threshold:
            kept.append(i)
    return kept


def drop_small_stuff(winner):
    """`winner` is -1 for void, s for stuff and S + i for instance i."""
    for stuff in range(S):
        if (winner == stuff).sum() < LIMIT:
            winner[winner == stuff] = -1
    return winner


def as_winners(output, things):
    ids, segments = output if len(output) == 2 else output.panoptic_seg(CLASSES)
    assert {s["id"] for s in segments} == set(ids.unique().tolist()) - {0}
    winner = torch.full(ids.shape, -1)
    for segment in segments:
        value = segment["category_id"]
        if segment["isthing"]:
            index = things.scores.tolist().index(segment["score"])
            assert value == things.pred_classes[index]
            value = S + index
        winner[ids == segment["id"]] = value
        assert segment.get("area") in (None, (ids == segment["id"]).sum())
    return winner


def nearest(labels, size):
    rows, columns = (
        ((torch.arange(new).double() + 0.5) * old / new).long()
        for old, new in zip(labels.shape, size)
    )
    return labels[rows][:, columns]


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("seed", "count"), CASES)
def test_panoptic_head_at_inference(seed, count, size):
    semantic, things = random_case(seed, count)
    x, classes = upsampled(semantic), things.pred_classes.tolist()
    terms = [
        upsnet_terms(x, *entry)
        for entry in zip(things.pred_boxes.tensor.tolist(), classes, things.mask_logits)
    ]
    kept = survivors([y > 0 for _, y, _ in terms], classes, 0.3)
    explained = torch.stack([terms[i][0] for i in kept]).amax(0) if kept else 0
    z = torch.stack([*x[:S], *(terms[i][0] + terms[i][1] for i in kept), x[S:].amax(0) - explained])
    winner = torch.tensor([*range(S), *(S + i for i in kept), -1])[z.argmax(0)]
    for i in kept:
        winner[(winner == S + i) & ~terms[i][2]] = -1
    winner, labels = nearest(winner, size), nearest(x.argmax(0), size)
    for i in kept:
        votes = labels[winner == S + i].bincount(minlength=1)
        if votes.argmax() < S and votes.max() >= votes.sum() / 2:
            winner[winner == S + i] = votes.argmax()

    head = PanopticHead(score_threshold=0.6, overlap_threshold=0.3, stuff_area_limit=LIMIT)
    assert torch.equal(as_winners(head(semantic, things, size), things), drop_small_stuff(winner))


@pytest.mark.parametrize("keep_fraction", [0.7, 1.0])
@pytest.mark.parametrize(("seed", "count"), CASES[:10])
def test_panoptic_head_loss_and_gradients(seed, count, keep_fraction):
    semantic, things = random_case(seed, count)
    x, masks = semantic.values.requires_grad_(), things.mask_logits.requires_grad_()
    ids = resize(torch.randint(count + 4, (1, 8, 9)), (H, W), "nearest")[0].int()
    labels = resize(torch.randint(-1, S + K, (1, 6, 5)), (H, W), "nearest")[0].long()
    truth = Instances((H, W), gt_boxes=Boxes(things.pred_boxes.tensor.round()))
    truth.gt_classes, truth.gt_masks = things.pred_classes, SegmentMasks(ids, torch.arange(count))

    boxes = truth.gt_boxes.tensor.tolist()
    terms = [upsnet_terms(x, *entry, stride=4) for entry in zip(boxes, truth.gt_classes, masks)]
    explained = torch.stack([a for a, _, _ in terms]).max(0).values if count else 0
    unknown = [x[S:].amax(0) - explained] if keep_fraction < 1 else []
    log_p = torch.stack([*x[:S], *(a + y for a, y, _ in terms), *unknown]).log_softmax(0)
    expected = 0 * masks.sum()
    for row in range(0, H, 4):
        for column in range(0, W, 4):
            id, label = int(ids[row, column]), int(labels[row, column])
            target = S + id if id < count else label if label < S else S + count if unknown else -1
            if target >= 0:
                expected = expected - log_p[target, row // 4, column // 4] / (16 * 24)

    head = PanopticHead(
        keep_fraction=keep_fraction, score_threshold=0, overlap_threshold=0, stuff_area_limit=0
    )
    loss = head.image_loss(semantic, labels, truth, masks) + 0 * masks.sum()
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value, [x, masks]) for value in (loss, expected)))


@pytest.mark.parametrize(("count", "kept"), [(0, 0), (1, 1), (2, 1), (10, 7), (30, 21)])
def test_panoptic_head_trains_on_seven_tenths(count, kept):
    head = PanopticHead(score_threshold=0, overlap_threshold=0, stuff_area_limit=0)
    drawn, _ = head._draw(Instances((1, 1), gt_classes=torch.arange(count)))
    assert len(set(drawn.gt_classes.tolist())) == kept


def test_panoptic_head_suppresses_across_classes_and_the_others_do_not():
    boxes = torch.tensor([[0.0, 0, 20, 20], [1, 1, 20, 20], [40, 0, 60, 20]])[:, None].expand(
        3, 2, 4
    )
    scores = torch.tensor([[0.7, 0.1, 0.2], [0.05, 0.9, 0.05], [0.55, 0.1, 0.35]])
    settings = {"score_threshold": 0.6, "overlap_threshold": 0.3, "stuff_area_limit": 0}
    assert PanopticHead(**settings).select(boxes, scores, (H, W)).pred_classes.tolist() == [1]
    assert AdaptiveFusion(**settings).select(boxes, scores, (H, W)).pred_classes.tolist() == [1, 0]
    assert len(PanopticHead(**settings).select(boxes[:0], scores[:0], (H, W))) == 0


@pytest.mark.parametrize("size", SIZES[:2])
@pytest.mark.parametrize(("seed", "count"), CASES)
def test_adaptive_fusion(seed, count, size):
    semantic, things = random_case(seed, count)
    x, boxes = upsampled(semantic), things.pred_boxes.tensor
    rows, columns = torch.arange(H)[:, None], torch.arange(W)
    pasted, fused = [], []
    for box, thing_class, mask in zip(boxes, things.pred_classes, things.mask_logits):
        x0, y0, x1, y1 = box.tolist()
        inside = (columns + 1 > x0) & (columns < x1) & (rows + 1 > y0) & (rows < y1)
        inner = (columns >= math.floor(x0 + 1)) & (columns <= round(x1 - 1))
        inner = inner & (rows >= math.floor(y0 + 1)) & (rows <= round(y1 - 1))
        y = _do_paste_mask(mask[None, None], box[None], H, W, skip_empty=False)[0][0] * inside
        a, b = 4 * y, x[S + thing_class] * inner
        pasted.append(y > 0)
        fused.append(torch.where(inside, (a.sigmoid() + b.sigmoid()) * (a + b), -math.inf))
    kept = survivors(pasted, [0] * count, 0.5)
    winner = torch.tensor([*range(S), *(S + i for i in kept)])
    winner = winner[torch.stack([*x[:S], *(fused[i] for i in kept)]).argmax(0)]
    winner = torch.where(winner >= S, winner, torch.where(x.argmax(0) < S, x.argmax(0), -1))

    fusion = AdaptiveFusion(score_threshold=0.5, overlap_threshold=0.5, stuff_area_limit=LIMIT)
    expected = drop_small_stuff(nearest(winner, size))
    assert torch.equal(as_winners(fusion(semantic, things, size), things), expected)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(("seed", "count"), CASES[:10])
def test_heuristic_merge_is_detectron2s(seed, count, size):
    semantic, things = random_case(seed, count, thing_channels=1)
    stock = Instances((H, W), **things.get_fields())
    stock.pred_boxes, stock.pred_masks = (
        things.pred_boxes.clone(),
        things.mask_logits.sigmoid()[:, None],
    )
    labels = sem_seg_postprocess(upsampled(semantic).roll(1, 0), (H, W), *size).argmax(0)
    ids, segments = combine_semantic_and_instance_outputs(
        detector_postprocess(stock, *size), labels, 0.5, LIMIT, 0.5
    )
    for segment in segments:
        segment["category_id"] -= not segment["isthing"]

    merge = HeuristicMerge(score_threshold=0.5, overlap_threshold=0.5, stuff_area_limit=LIMIT)
    ours = as_winners(merge(semantic, things, size), things)
    assert torch.equal(ours, as_winners((ids, segments), things))


@pytest.mark.parametrize("stride", [1, 2, 4, 8])
def test_semantic_logits_equal_their_dense_upsampling(stride):
    values = resize(torch.randn(S + K, 4, 5), (12, 15)) + 0.05 * torch.randn(S + K, 12, 15)
    size = 12 * stride - 3, 15 * stride
    dense = resize(values, (12 * stride, 15 * stride))[:, : size[0]]
    semantic = SemanticLogits(values, stride, size, CLASSES)
    assert torch.equal(semantic.labels.long(), dense.argmax(0))
    assert_close(semantic.best_stuff[0], dense[:S].amax(0))
    assert_close(semantic.best_thing[0], dense[S:].amax(0))
    for x0, y0, x1, y1 in [(0, 0, size[1], size[0]), (7, 5, 13, 8)]:
        assert_close(upsampled_window(values[1], stride, (x0, y0, x1, y1)), dense[1, y0:y1, x0:x1])


@pytest.mark.parametrize("thing_channels", [K, 1])
def test_expected_ious(thing_channels):
    semantic, things = random_case(1, 2, thing_channels)
    cells = torch.randint(1 + S + 2, (15, 21))
    owners = nearest(cells, (60, 84))
    p = semantic.values[:, :15, :21].softmax(0)
    stuff = [
        p[s][cells == 1 + s].sum() / ((cells == 1 + s).sum() + p[s][cells != 1 + s].sum())
        for s in range(S)
    ]
    instances = [
        p[S + k % thing_channels][cells == 1 + S + i].mean()
        for i, k in enumerate(things.pred_classes)
    ]
    means, ours = semantic_support(
        owners, CLASSES.owner_classes(things.pred_classes), semantic, (60, 84)
    )
    assert_close(means[1], p[0][cells == 1].mean())
    assert_close(ours[1:], torch.stack(stuff + instances))


@pytest.mark.parametrize("rule", [PanopticHead, AdaptiveFusion, HeuristicMerge])
def test_only_small_and_doubtful_segments_become_void(rule):
    values = torch.zeros(S + K, 32, 32)
    values[0] = 0.1  # doubtful, but most of the image
    values[1, :4, :4] = 0.2
    values[2, 8:12, 8:12] = values[3, 20:24, 20:24] = 30
    values[2:] -= 15
    semantic, (_, things) = SemanticLogits(values, 4, (128, 128), CLASSES), random_case(0, 0)

    def classes(least):
        fusion = rule(
            score_threshold=0.5, overlap_threshold=0.5, stuff_area_limit=0, min_expected_iou=least
        )
        ids, segments = fusion(semantic, things, (128, 128)).panoptic_seg(CLASSES)
        return [s["category_id"] for s in segments], bool(ids[0, 0])

    assert classes(0) == ([0, 1, 2, 3], True)
    assert classes(0.6) == ([0, 2, 3], False)


def test_masks_for_ap_are_pasted_as_detectron2_pastes():
    _, things = random_case(0, 20)
    masks, boxes = things.mask_logits.sigmoid(), things.pred_boxes.tensor
    ours = BoxMasks(masks, boxes, (H, W), fade=True).to_bitmasks()
    assert torch.equal(ours, paste_masks_in_image(masks, boxes, (H, W)))


class WaitCounter(TorchDispatchMode):
    """Counts the operations that make a GPU's caller wait for their result."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.__name__.startswith(("_local_scalar_dense", "nonzero", "bincount"))
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("rule", [PanopticHead, AdaptiveFusion, HeuristicMerge])
def test_fusion_does_not_wait_on_the_device_for_each_instance(rule, monkeypatch):
    fusion, waits, to_list = (
        rule(score_threshold=0.5, overlap_threshold=0.9, stuff_area_limit=0),
        [],
        torch.Tensor.tolist,
    )

    def counted_to_list(tensor):
        counter.count += 1
        return to_list(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted_to_list)
    for count in (2, 40):
        case = random_case(0, count)
        with WaitCounter() as counter:
            fusion(*case, (H, W))
        waits.append(counter.count)
    assert waits[0] == waits[1] > 0
