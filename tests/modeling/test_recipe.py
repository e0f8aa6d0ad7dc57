import numpy as np
import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from torch.nn import functional as F
from torch.testing import assert_close

import sunet
from sunet.config import shipped_configs
from sunet.engine.plan import plan_run
from sunet.engine.solver import build_optimizer
from sunet.layers import discriminant
from sunet.layers.discriminant import Moments, fit_discriminant
from sunet.modeling.evidence import Evidence
from sunet.modeling.fusion.naming import NamingPanopticHead
from sunet.modeling.heads.direct import fit_classifiers
from sunet.modeling.heads.refining import OverlapScores
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.labels import LabelSpace
from sunet.structures.numbering import Numbering
from tests.support import TINY, training_sample, write_panoptic

SMALL = TINY | {"SUNET.BACKBONE.NAME": "timm/test_vit", "SUNET.PRECISION": "fp32"}
COLOURS = torch.tensor([[250, 20, 20], [20, 250, 20], [20, 20, 250]], dtype=torch.uint8)


def recipe(settings=None):
    return build_model(sunet.get_config("sunet_finetune", SMALL | (settings or {})))


def patchwork():
    """Squares of three colours, which are classes 0 to 2. Some labels are missing."""
    classes = torch.randint(3, (3, 4)).repeat_interleave(32, 0).repeat_interleave(32, 1)
    labels = classes.masked_fill(torch.rand(classes.shape) < 0.2, -1)
    return {"image": COLOURS[classes].permute(2, 0, 1), "sem_seg": labels}, classes


def accuracy(model):
    sample, classes = patchwork()
    _, logits = model.dense_outputs(model.preprocess_image([sample]))
    found = model.numbering.from_head(logits)[0].argmax(dim=0)
    return (found[4::8, 4::8] == classes[16::32, 16::32]).float().mean()


def test_the_discriminant_is_that_of_gaussians_with_one_covariance(monkeypatch):
    for name, value in {"SHRINKAGE": 0, "PRIOR_SAMPLES": 0, "SIZE_WEIGHT": 1}.items():
        monkeypatch.setattr(discriminant, name, value)
    classes = torch.randint(5, (600,)) % 3
    features = (torch.randn(600, 4) + F.one_hot(classes, 4)) @ torch.randn(4, 4) + 3
    halves = (
        Moments.of(x, F.one_hot(y).float()) for x, y in zip(features.chunk(2), classes.chunk(2))
    )
    weight, bias = fit_discriminant(next(halves) + next(halves))

    means = torch.stack([features[classes == c].mean(dim=0) for c in range(3)])
    covariance = torch.cov((features - means[classes]).T, correction=0)
    densities = torch.distributions.MultivariateNormal(means, covariance).log_prob(
        features[:, None]
    )
    expected = (densities + (1 + classes.bincount()).log()).softmax(dim=1)
    assert_close((features @ weight.T + bias).softmax(dim=1), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(("things", "merged"), [(0, False), (2, False), (1, True)])
def test_the_fit_labels_pixels_before_any_step(things, merged):
    """With two things, the second has no pixels. Merged things come first in the head."""
    settings = {
        "MODEL.ROI_HEADS.NUM_CLASSES": things,
        "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 4 if things == 2 else 3,
        "SUNET.MERGED_THINGS": merged,
    }
    model = recipe(settings)
    fit_classifiers(model, ([patchwork()[0] for _ in range(2)] for _ in range(3)))
    assert model.training and accuracy(model) == 1


def test_fitting_a_new_class_leaves_the_others_as_they_were():
    model = recipe({"MODEL.ROI_HEADS.NUM_CLASSES": 0, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 3})
    batches, direct = [[patchwork()[0]] for _ in range(6)], model.sem_seg_head.direct
    fit_classifiers(model, batches)
    direct.weight.data[1] = 0
    direct.bias.data += 50  # Only differences between logits matter, and training shifts them all.
    before = direct.weight.detach().clone()
    fit_classifiers(model, batches, [1])
    assert torch.equal(direct.weight[::2], before[::2]) and accuracy(model) == 1


def test_a_score_is_taught_to_be_the_fit_of_its_box():
    cfg = sunet.get_config("sunet_finetune", {"MODEL.ROI_HEADS.NUM_CLASSES": 1})
    truth = torch.tensor([[0.0, 0, 10, 10]] * 3)
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 6], [0, 0, 10, 10]])
    classes = torch.tensor([0, 0, 1])
    proposals = Instances((9, 9), proposal_boxes=Boxes(boxes), gt_boxes=Boxes(truth))
    proposals.gt_classes = classes
    logits = torch.zeros(3, 2, requires_grad=True)
    with EventStorage():
        predictor = OverlapScores(cfg, ShapeSpec(channels=4))
        predictor.losses((logits, torch.zeros(3, 4)), [proposals])["loss_cls"].backward()
    # The gradient of a cross-entropy is the probability less its target.
    assert_close(0.5 - 3 * logits.grad[:, 0], torch.tensor([1.0, 0.5, 0.0]))


def test_the_recipe_learns_from_images_with_and_without_objects():
    model = recipe()
    for objects in ([2, 0], [0]):
        model.zero_grad()
        with EventStorage():
            losses = model([training_sample(objects=count) for count in objects])
        sum(losses.values()).backward()
        learning = [p for p in model.parameters() if p.requires_grad]
        assert all(p.grad is not None and p.grad.isfinite().all() for p in learning)
        assert (losses["loss_mask"] > 0) == any(objects)


def test_the_semantic_branch_names_an_object_by_the_pixels_of_its_mask():
    """The detector spreads its belief over three classes, and the box is mostly a neighbour's."""
    values = torch.zeros(4, 16, 16)
    values[0], values[1, :, :10], values[3, :, 10:] = -9, 9, 9
    semantic = SemanticLogits(values, 4, (64, 64), Numbering(1, 3))
    fusion = NamingPanopticHead(score_threshold=0.5, overlap_threshold=0.3, stuff_area_limit=0)
    boxes = torch.tensor([0.0, 0, 64, 64]).expand(1, 3, 4)
    things = fusion.select(boxes, torch.tensor([[0.3, 0.35, 0.25, 0.1]]), (64, 64))
    things.mask_logits = torch.where(torch.arange(28) < 18, -20.0, 20.0).expand(1, 28, 28)
    ids, (segment,) = fusion(semantic, things, (64, 64)).panoptic_seg(semantic.numbering)
    assert segment["category_id"] == 2 and segment["score"] == pytest.approx(0.9, abs=0.01)
    assert ids[:, 44:].all() and not ids[:, :40].any()

    things.mask_logits = things.mask_logits.clamp(max=np.log(3))  # The mask is now 75% sure.
    _, (segment,) = fusion(semantic, things, (64, 64)).panoptic_seg(semantic.numbering)
    assert segment["score"] == pytest.approx(0.9 * 0.75, abs=0.01)


def test_mask_ap_ranks_objects_under_the_names_of_their_segments():
    """The detector takes both objects for the first class, and is unsure of the right one."""
    values = torch.zeros(4, 16, 16)
    values[2, :, :8], values[3, :, 8:] = 9, 9
    labels = LabelSpace.from_json(
        [{"id": id, "name": name, "isthing": id > 0} for id, name in enumerate("sabc")]
    )
    boxes = torch.tensor([[0.0, 0, 28, 64], [36, 0, 64, 64]])[:, None].expand(2, 3, 4)
    scores = torch.tensor([[0.8, 0.05, 0.05, 0.1], [0.1, 0.05, 0.05, 0.8]])
    fusion = NamingPanopticHead(score_threshold=0.5, overlap_threshold=0.3, stuff_area_limit=0)

    def decide(reported):
        numbering = Numbering.of(labels).viewed_as(labels, LabelSpace(reported))
        semantic = SemanticLogits(values, 4, (64, 64), numbering)
        evidence = Evidence(
            semantic, boxes, scores.log(), lambda found, _: torch.full((len(found), 28, 28), 20.0)
        )
        return evidence.decide(fusion, (64, 64), "dense", more=False)

    output = decide(labels.categories)
    assert [s["category_id"] for s in output["panoptic_seg"][1] if s["isthing"]] == [1]
    assert output["instances"].pred_classes.tolist() == [1, 2]
    assert output["instances"].scores.tolist() == pytest.approx([0.9, 0.2], abs=0.01)
    fusion.max_detections = 1  # A hidden class takes up none of the room.
    only_c = decide(labels.categories[::3])["instances"]
    assert only_c.pred_classes.tolist() == [0] and only_c.pred_boxes.tensor[0, 0] == 36


@pytest.mark.parametrize(("classes", "weight"), [(3, 1.0), (50, 1.5)])
def test_the_fitted_classifier_counts_for_more_among_many_rare_classes(classes, weight, tmp_path):
    extra = [{"id": 100 + n, "name": f"rare {n}", "isthing": 1} for n in range(classes - 3)]
    data = write_panoptic(tmp_path, edit=lambda content: content["categories"].extend(extra))
    settings = SMALL | {"DATASETS.TRAIN": [str(data)], "OUTPUT_DIR": tmp_path / "run"}
    model = build_model(plan_run(sunet.get_config("sunet_finetune", settings)).cfg)
    model.sem_seg_head.direct.bias.data += 1
    images = model.preprocess_image([training_sample()])
    for training, expected in ((True, 1.0), (False, weight)):
        assert model.train(training).dense_outputs(images)[1].allclose(torch.tensor(expected))


def test_new_layers_in_the_backbone_learn_at_the_heads_rate():
    cfg = sunet.get_config("sunet_finetune", SMALL | {"SUNET.BACKBONE.DETAIL_BLOCKS": True})
    model = build_model(cfg)
    groups = build_optimizer(cfg, model).param_groups
    rates = {p: group["lr"] / cfg.SOLVER.BASE_LR for group in groups for p in group["params"]}
    backbone = model.backbone.bottom_up
    assert rates[backbone.detail.res3[0].conv2.activation.gain] == 1
    transformer = rates[backbone.network.blocks[-1].mlp.fc1.weight]
    assert transformer == pytest.approx(cfg.SUNET.SOLVER.BACKBONE_LR_FACTOR)


def has_the_papers_block(cfg):
    block = cfg.SUNET.BLOCK
    is_the_papers = block.TYPE == "pixel_relation" and not block.GAIN
    return "pb_resnet" in cfg.MODEL.BACKBONE.NAME and is_the_papers


def test_a_spike_in_the_gradient_cannot_throw_the_papers_block_off():
    """Its doubled means gave gradients of norm 5,000 before it diverged; its baseline's are 30."""
    configs = [*filter(has_the_papers_block, map(sunet.get_config, shipped_configs()))]
    assert len(configs) == 6
    for cfg in configs:
        model = torch.nn.ModuleDict({"head": torch.nn.Linear(100, 1, bias=False)})
        weight = model.head.weight
        before, weight.grad = weight.detach().clone(), torch.full_like(weight, 500)
        build_optimizer(cfg, model).step()
        assert np.linalg.norm((weight - before).detach()) < 40 * cfg.SOLVER.BASE_LR
