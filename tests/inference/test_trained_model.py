"""A loaded model: its classes, its limits, its batches and its fast paths."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes
from PIL import Image

import sunet
from sunet.checkpoint.weights import read_weights
from sunet.data.catalog import open_dataset
from sunet.demo.scenes import write_scenes
from sunet.inference.trained_model import TrainedModel
from sunet.inference.tta import merge_views
from sunet.io.pictures import read_picture
from sunet.modeling.evidence import Evidence
from sunet.modeling.semantic_logits import SemanticLogits
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.numbering import NO_CLASS, Numbering
from sunet.structures.segments import Panoptic
from tests.inference.comparison import agreement
from tests.support import street_ids, write_panoptic

FP32 = {"SUNET.PRECISION": "fp32"}


def painted(panoptic):
    """(H, W) the name of each pixel's class, or "" for void."""
    return panoptic.paint({s.id: s.name for s in panoptic.segments}, "", object)


def listing(scenes, names, background=False):
    """The scenes as a data set that has only these classes, under ids of its own."""
    dataset = open_dataset(str(scenes))
    chosen = [replace(c, id=100 - c.id) for c in dataset.labels.categories if c.name in names]
    return replace(dataset, labels=LabelSpace(chosen, background))


@pytest.fixture(scope="module")
def pictures(scenes):
    return [read_picture(path) for path in sorted((scenes / "leftImg8bit/val").rglob("*.png"))]


@pytest.mark.parametrize("rule", ["PanopticHead", "AdaptiveFusion", "HeuristicMerge"])
def test_hidden_classes_still_compete_and_become_void(checkpoint, scenes, pictures, device, rule):
    settings = {"SUNET.FUSION.NAME": rule, "MODEL.DEVICE": device}
    model = TrainedModel.load(checkpoint, overrides=settings)
    sample = model.prepare(pictures[0])
    whole = painted(*model.segment([sample]))
    for names in (["car"], ["car", "road"], ["sky"]):
        expected = np.where(np.isin(whole, names), whole, "")
        assert set(np.unique(expected)) == {"", *names}
        view = model.adapted_to(listing(scenes, names))
        assert np.array_equal(painted(*view.segment([sample])), expected)


@pytest.mark.parametrize("background", [False, True])
def test_semantic_labels_and_detections_are_in_the_data_sets_classes(
    checkpoint, scenes, pictures, background
):
    model = TrainedModel.load(checkpoint)
    view = model.adapted_to(listing(scenes, ["road", "sky", "car"], background))
    whole, seen = (m(model.prepare(pictures[0]), "compact") for m in (model, view))
    names = [category.name for category in view.labels.categories]
    hidden = names.index("(unlabelled)") if background else NO_CLASS
    table = [names.index(c.name) if c.name in names else hidden for c in model.labels.categories]
    assert torch.equal(seen["sem_seg_labels"].long(), torch.tensor(table)[whole["sem_seg_labels"]])
    car = [thing.name for thing in model.labels.things].index("car")
    scores = whole["instances"].scores[whole["instances"].pred_classes == car]
    assert len(scores) and torch.equal(seen["instances"].scores, scores)
    assert not seen["instances"].pred_classes.any()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("merged", [False, True])
def test_a_models_unlabelled_class_is_void_in_every_view(background, merged):
    road, car, bus = (
        Category.named(*c) for c in [(7, "road", False), (3, "car", True), (4, "bus", True)]
    )
    own = LabelSpace([road, car, bus], background=True)
    view = Numbering.of(own, merged).viewed_as(own, LabelSpace([road, bus], background))
    reported = view.reported(torch.arange(-1, 4))  # void, unlabelled, road, car, bus
    assert (reported == NO_CLASS).tolist() == [True, True, False, True, False]
    assert view.category_ids(reported[[2, 4]]).tolist() == [7, 4]
    channels = [0, 1, 0, 2] if background else [NO_CLASS, 0, NO_CLASS, 1]
    assert view.reported_channels() == (channels[:2] + channels[3:] if merged else channels)
    assert Numbering.of(own, merged).reported(torch.tensor(0)) == NO_CLASS


def test_miou_counts_a_hidden_class_as_a_miss_and_as_no_other_class(checkpoint, pictures, tmp_path):
    labels, model = write_panoptic(tmp_path, count=1), TrainedModel.load(checkpoint)
    (file,) = tmp_path.rglob("*.jpg")
    Image.fromarray(pictures[0]).resize((64, 48)).save(file)
    found = model(model.prepare(read_picture(file)), "compact")["sem_seg_labels"].numpy()
    names, ids = np.array([c.name for c in model.labels.categories])[found], street_ids()
    true = {"sky": ids == 1, "road": ids == 2, "car": ids > 2}
    assert set(names[ids > 0]) - set(true)
    ious = [
        ((names == name) & mask).sum() / (((names == name) & (ids > 0)) | mask).sum()
        for name, mask in true.items()
    ]
    assert sunet.evaluate(checkpoint, labels)["mIoU"] == pytest.approx(100 * np.mean(ious))


def test_adapting_twice_is_the_same_as_once(checkpoint, scenes, pictures):
    model, dataset = TrainedModel.load(checkpoint), listing(scenes, ["car", "road"])
    once, twice = (
        model.adapted_to(dataset),
        model.adapted_to(listing(scenes, ["sky"])).adapted_to(dataset),
    )
    samples = [model.prepare(pictures[0])]
    assert once.segment(samples)[0].segments == twice.segment(samples)[0].segments
    assert once.identity == twice.identity != model.identity


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """Sixteen scenes as one picture."""
    folder = tmp_path_factory.mktemp("crowd")
    write_scenes(folder, "val", 16)
    tiles = np.stack([Image.open(path) for path in sorted(folder.rglob("*leftImg8bit.png"))])
    return np.concatenate(np.concatenate(tiles.reshape(4, 4, 128, 256, 3), axis=1), axis=1)


@pytest.mark.parametrize("suffix", [".pth", ".onnx"])
def test_a_crowd_gets_more_proposals_and_detections(checkpoint, crowd, tmp_path, suffix):
    def count(detail, **changes):
        model = TrainedModel.load(file, overrides=changes)
        return sum(s["isthing"] for s in model(model.prepare(crowd), detail)["panoptic_seg"][1])

    file, whole = checkpoint, {"INPUT.MIN_SIZE_TEST": 0, **FP32}
    roomy = {"MODEL.RPN.PRE_NMS_TOPK_TEST": 3000, "MODEL.RPN.POST_NMS_TOPK_TEST": 3000}
    expected = count("panoptic", **whole, **roomy, **{"SUNET.MORE_OBJECTS": "never"})
    tight = {"MODEL.RPN.POST_NMS_TOPK_TEST": 16, "TEST.DETECTIONS_PER_IMAGE": 8}
    file = tmp_path / f"tight{suffix}"
    sunet.export(checkpoint, file, overrides=whole | tight | {"SUNET.MORE_OBJECTS": "predicting"})
    assert expected > 40 and count("panoptic") >= 0.8 * expected
    assert count("compact") <= 8 < count("compact", **{"SUNET.MORE_OBJECTS": "always"})
    assert count("panoptic", **{"TEST.DETECTIONS_PER_IMAGE": 5}) <= 5


def test_a_batch_gives_what_its_pictures_give_alone(checkpoint, pictures, device):
    settings = FP32 | {"MODEL.DEVICE": device, "SUNET.PREDICT_BATCH": 2}
    model, sizes = TrainedModel.load(checkpoint, overrides=settings), []
    samples = [model.prepare(picture) for picture in (*pictures[:3], pictures[3][:, :100])]
    model.network.backbone.register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    together = model.segment(samples)
    assert sizes == [2, 1, 1]
    for sample, result in zip(samples, together, strict=True):
        assert agreement(result.ids, model.segment([sample])[0].ids) > 0.999


def test_the_model_is_less_sure_of_noise(checkpoint, pictures):
    model = TrainedModel.load(checkpoint)
    noise = np.random.default_rng(0).integers(256, size=(128, 256, 3), dtype=np.uint8)
    scene, other = (model(model.prepare(picture), "panoptic") for picture in (pictures[0], noise))
    assert 0 < other["confidence"] < scene["confidence"] <= 1
    for segment in scene["panoptic_seg"][1]:
        assert 0.2 < segment["confidence"] <= 1 and ("score" in segment) == segment["isthing"]


def test_outputs_that_are_not_finite_are_refused(checkpoint, pictures):
    model = TrainedModel.load(checkpoint)
    model.network.pixel_std.zero_()
    with pytest.raises(sunet.InputError, match="not finite"):
        model.segment([model.prepare(pictures[0])])


def test_the_fast_paths_give_what_the_plain_model_gives(checkpoint, pictures, device):
    weights, settings = read_weights(checkpoint), FP32 | {"MODEL.DEVICE": device}
    stock = {"MODEL.PROPOSAL_GENERATOR.NAME": "RPN"}
    plain = build_model(sunet.get_config(weights.config, settings | stock)).eval()
    plain.load_state_dict(weights.tensors)
    variants = [({}, 0.999), ({"SUNET.COMPILE": True}, 0.999)]
    variants += [({"SUNET.PRECISION": half}, 0.98) for half in ("bf16", "fp16")]
    models = [TrainedModel.load(checkpoint, overrides=settings | own) for own, _ in variants]
    for number, picture in enumerate(pictures):
        sample = models[0].prepare(picture)
        expected = Panoptic.from_output(plain([sample])[0], models[0].labels)
        # Only the first picture may compile: the others have other detections, but its size.
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            for model, (_, least) in zip(models, variants):
                assert agreement(expected.ids, model.segment([sample])[0].ids) > least


def test_views_are_aligned_before_they_are_averaged():
    """Each view sees the ramp x / width, whatever its size, padding and mirroring."""

    def view(height, width, flipped):
        ramp = (torch.arange(32) + 0.5) * 4 / width
        values = (1 - ramp if flipped else ramp).expand(2, 16, 32)
        box = torch.tensor(
            [0.6, 0.2, 0.9, 0.5] if flipped else [0.1, 0.2, 0.4, 0.5]
        ) * torch.tensor([width, height] * 2)

        def masks(boxes, classes):
            torch.testing.assert_close(boxes.tensor, box.expand(len(boxes), 4))
            columns = torch.arange(28.0).expand(len(boxes), 28, 28)
            return columns.flip(2) if flipped else columns

        return Evidence(
            SemanticLogits(values, 4, (height, width), Numbering(1, 1)),
            box.view(1, 1, 4),
            torch.ones(1, 2),
            masks,
        ), flipped

    views = [view(60, 118, False), view(60, 118, True), view(41, 81, False), view(41, 81, True)]
    merged, frame = merge_views(views), views[0][0]
    torch.testing.assert_close(merged.semantic.values[..., 1:28], frame.semantic.values[..., 1:28])
    torch.testing.assert_close(merged.boxes, frame.boxes.expand(4, 1, 4))
    assert torch.equal(merged.mask_logits(Boxes(frame.boxes[0]), None)[0, 0], torch.arange(28.0))
