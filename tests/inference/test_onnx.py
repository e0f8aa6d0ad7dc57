"""Exported graphs, bare and through our own code, against the models that they came from."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.config import configurable
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY, build_model
from detectron2.modeling.meta_arch.semantic_seg import SemSegFPNHead
from detectron2.structures import Boxes
from torch.testing import assert_close

import sunet
from sunet.checkpoint.settings import set_class_counts
from sunet.checkpoint.stored import Description
from sunet.data.catalog import open_dataset
from sunet.inference.backends.int8 import plan
from sunet.inference.backends.onnx_export import _resizing_rule, export_onnx
from sunet.inference.backends.onnx_graph import open_session
from sunet.inference.trained_model import TrainedModel
from sunet.io.pictures import read_picture
from sunet.modeling.fusion import FUSION_REGISTRY, HeuristicMerge
from sunet.structures.labels import LabelSpace
from sunet.structures.standard_labels import CITYSCAPES
from tests.inference.comparison import agreement
from tests.support import ROOT, TINY, pairs

FUSED = ["ids", "segment_categories", "segment_scores"]
FP32 = {"SUNET.PRECISION": "fp32"}
TINY_VIT = {"SUNET.BACKBONE.NAME": "timm/test_vit"}


@FUSION_REGISTRY.register()
class LearnedMerge(HeuristicMerge):
    """A user's rule, with a weight and a loop in Python."""

    @configurable
    def __init__(self, **thresholds):
        super().__init__(**thresholds)
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def assign(self, semantic, things, size):
        for mask in things.mask_logits:
            mask += self.bias
        return super().assign(semantic, things, size)


@SEM_SEG_HEADS_REGISTRY.register()
class SizeBoundHead(SemSegFPNHead):
    def layers(self, features):
        logits = super().layers(features)
        return logits * int(logits.shape[3])


def random_checkpoint(folder, name, labels=CITYSCAPES, **settings):
    """A tiny model whose outputs vary, and which finds objects everywhere."""
    combine = "MODEL.PANOPTIC_FPN.COMBINE"
    common = {"MODEL.RESNETS.NORM": "BN", f"{combine}.STUFF_AREA_LIMIT": 20}
    common |= {f"{combine}.INSTANCES_CONFIDENCE_THRESH": 0.05, "SUNET.FUSION.MIN_EXPECTED_IOU": 0}
    cfg = sunet.get_config(name, pairs(TINY | FP32 | common | settings))
    set_class_counts(cfg, labels)
    model = build_model(cfg)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "offset" in key or "score" in key:
                parameter.normal_(std=0.03)
            elif "_head.predictor" in key:
                parameter.normal_(std=0.3)
        if labels.things:  # The objects must win their pixels.
            model.roi_heads.mask_head.predictor.bias += 30
            model.sem_seg_head.predictor.bias[
                model.numbering.to_head(torch.tensor(len(labels.stuff)))
            ] += 30
        for _ in range(40):  # This gives the norms statistics that fit.
            model.dense_outputs(model.preprocess_image([{"image": noise(64, 96)}]))
    path = folder / "model.pth"
    torch.save(Description(cfg, labels).to_json() | {"model": model.state_dict()}, path)
    return path


def noise(height, width):
    return torch.randint(256, (3, height, width), dtype=torch.uint8)


def as_sample(image):
    return {"image": image, "height": image.shape[1], "width": image.shape[2]}


def assert_bare_graph_agrees(session, model, image, least=0.995):
    ids, categories, scores = session.run(FUSED, {"image": image.contiguous().numpy()})
    expected, segments = model(as_sample(image), "panoptic")["panoptic_seg"]
    assert (ids == expected.numpy()).mean() >= least
    assert categories.tolist() == [model.labels.predicted_category(s).id for s in segments]
    assert scores == pytest.approx([segment["confidence"] for segment in segments], abs=1e-3)
    return segments


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    return sunet.export(checkpoint, tmp_path_factory.mktemp("onnx") / "model.onnx")


@pytest.mark.parametrize("tta", [False, True])
def test_the_export_scores_as_the_checkpoint_does(checkpoint, exported, scenes, tta):
    ours, theirs = (
        sunet.evaluate(model, scenes, overrides=FP32, tta=tta, all_images=True)
        for model in (checkpoint, exported)
    )
    for name in ("PQ", "AP", "mIoU"):
        assert theirs[name] == pytest.approx(ours[name], abs=0.05)


def test_the_graph_alone_gives_the_checkpoints_segments(checkpoint, exported, demo, scene):
    onnx.checker.check_model(exported)
    assert str(demo).encode() not in exported.read_bytes()
    session, model = (
        onnxruntime.InferenceSession(exported),
        TrainedModel.load(checkpoint, None, FP32),
    )
    assert [given.name for given in session.get_inputs()] == ["image"]
    earlier = ["semantic_logits", "boxes", "scores", "classes", "mask_logits"]
    assert [output.name for output in session.get_outputs()] == earlier + FUSED
    image = torch.tensor(read_picture(scene)).permute(2, 0, 1)
    for part in (image, image[:, 11:, :173], image.repeat(1, 2, 1)):
        assert any(s["isthing"] for s in assert_bare_graph_agrees(session, model, part))
    for empty in (image[:, :20, :70], image[:, :1, :1]):
        assert not any(s["isthing"] for s in assert_bare_graph_agrees(session, model, empty))
        assert not len(session.run(["boxes"], {"image": empty.contiguous().numpy()})[0])


def test_the_metadata_states_the_resizing_rule(checkpoint, exported):
    stored = json.loads(
        onnxruntime.InferenceSession(exported).get_modelmeta().custom_metadata_map["sunet"]
    )
    model, rule = TrainedModel.load(checkpoint), stored["resize"]
    for height, width in [(200, 400), (90, 40), (20, 3000)]:
        factor = min(
            rule["short_side"] / min(height, width), rule["long_side"] / max(height, width)
        )
        image = model.prepare(np.zeros((height, width, 3), np.uint8))["image"]
        assert image.shape[1:] == (round(height * factor), round(width * factor))


def test_a_fixed_scale_in_the_metadata_counts_from_that_of_training(checkpoint):
    cfg = TrainedModel.load(checkpoint, None, {"SUNET.INPUT.SCALE": 0.25}).cfg.clone()
    cfg.defrost()
    cfg.INPUT.MIN_SIZE_TEST = 2 * min(cfg.SUNET.INPUT.TRAINED_ON[0])
    assert _resizing_rule(cfg) == {"scale": 0.5}


@pytest.mark.parametrize(
    "name", ["sunet_R50_coco", "efficientps_B1_rvc", "panoptic_fpn_R50_coco", "sunet_finetune"]
)
def test_each_architecture_exports_with_its_fusion(name, tmp_path):
    weights = random_checkpoint(tmp_path, name, **(TINY_VIT if name == "sunet_finetune" else {}))
    file, image = sunet.export(weights, tmp_path / "model.onnx"), noise(75, 130)
    models = [TrainedModel.load(path) for path in (weights, file)]
    ours, theirs = (model.network.observe([image])[0] for model in models)
    assert_close(theirs.semantic.values, ours.semantic.values, atol=2e-2, rtol=1e-3)
    assert (torch.cdist(theirs.boxes[:, 0], ours.boxes[:, 0]).amin(1) < 0.2).float().mean() > 0.8
    for count in (5, 0):
        detections = Boxes(ours.boxes[:count, 0]), torch.arange(count)
        assert_close(
            theirs.mask_logits(*detections), ours.mask_logits(*detections), atol=2e-2, rtol=1e-3
        )
    # Random weights make close calls, so both fusions are given the graph's own evidence.
    segments = assert_bare_graph_agrees(onnxruntime.InferenceSession(file), models[1], image)
    assert any(segment["isthing"] for segment in segments)


def test_a_model_of_stuff_alone_exports(tmp_path):
    labels = LabelSpace(CITYSCAPES.stuff[:4], background=True)
    weights, image = random_checkpoint(tmp_path, "sunet_R50_finetune", labels), noise(75, 130)
    file = sunet.export(weights, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(file)
    for source in (weights, file):
        assert assert_bare_graph_agrees(session, TrainedModel.load(source), image)
    assert not session.run(["ids"], {"image": image.numpy()})[0].all()  # "(unlabelled)" is void.


def test_a_learned_fusion_keeps_its_weights(checkpoint, scenes, scene, tmp_path):
    content, own = torch.load(checkpoint), {"SUNET.FUSION.NAME": "LearnedMerge"}
    content["model"]["fusion.bias"] = torch.tensor(-100.0)  # It empties every mask.
    content["config"] |= own | {
        "SUNET.DATA.PER_SET": [["cityscapes", "SUNET.FUSION.MASK_SCALE", 1.0]]
    }
    torch.save(content, tmp_path / "model.pth")
    file = sunet.export(tmp_path / "model.pth", tmp_path / "model.onnx")
    assert "ids" not in [output.name for output in onnx.load(file).graph.output]
    for source in (tmp_path / "model.pth", file):
        model = TrainedModel.load(source)
        assert model.fusion is model.network.fusion
        for view in (model, model.adapted_to(open_dataset(str(scenes)))):
            (result,) = view.segment([view.prepare(read_picture(scene))])
            assert result.segments and not any(segment.isthing for segment in result.segments)


def test_a_graph_that_is_wrong_at_other_sizes_is_refused(tmp_path):
    settings = {"MODEL.SEM_SEG_HEAD.NAME": "SizeBoundHead"}
    weights = random_checkpoint(
        tmp_path, "sunet_R50_finetune", LabelSpace(CITYSCAPES.stuff), **settings
    )
    with pytest.raises(sunet.InputError, match="other picture sizes"):
        sunet.export(weights, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()


def test_int8_is_smaller_and_finds_the_same_segments(checkpoint, exported, scenes, tmp_path):
    file, records = tmp_path / "int8.onnx", open_dataset(str(scenes)).records
    export_onnx(checkpoint, file, None, [], records)
    assert file.stat().st_size < 0.4 * exported.stat().st_size
    kinds = {node.op_type for node in onnx.load(file).graph.node}
    assert "QLinearConv" in kinds and not kinds & {"DeformConv", "RoiAlign"}
    exact, rounded = (TrainedModel.load(path) for path in (exported, file))
    assert rounded.network.precision == "int8" and rounded.identity != exact.identity
    samples = [exact.prepare(read_picture(record["file_name"])) for record in records]
    results = zip(exact.segment(samples), rounded.segment(samples))
    assert np.mean([agreement(a.ids, b.ids) for a, b in results]) > 0.96
    session = onnxruntime.InferenceSession(file)
    for image in (samples[0]["image"], samples[0]["image"][:, :20, :70]):
        assert_bare_graph_agrees(session, rounded, image)


def test_a_transformer_in_int8_keeps_its_logits(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "WIDE", 1000)
    weights = random_checkpoint(
        tmp_path, "sunet_finetune", LabelSpace(CITYSCAPES.stuff), **TINY_VIT
    )
    file, records = tmp_path / "int8.onnx", open_dataset(str(scenes)).records
    export_onnx(weights, file, None, [], records)
    kinds = {node.op_type for node in onnx.load(file).graph.node}
    assert kinds >= {"MatMulIntegerToFloat", "MultiHeadAttention"}
    models = [TrainedModel.load(path) for path in (weights, file)]
    image = models[0].prepare(read_picture(records[0]["file_name"]))["image"]
    exact, rounded = (model.network.observe([image])[0].semantic.values for model in models)
    assert (exact - rounded).std() < 0.25 * exact.std(dim=(1, 2)).mean()


def test_the_chosen_gpu_is_passed_on(exported, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda _, options, providers: providers)
    assert open_session(onnx.ModelProto(), "cuda:1")[0] == (
        "CUDAExecutionProvider",
        {"device_id": 1},
    )


def test_onnx_runtime_collects_no_usage_data(exported, tmp_path):
    """With its telemetry on, it stores a device id and a queue of events in the user's cache."""
    clean = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "PYTHONPATH": str(ROOT)}
    script = "import sys, sunet; sunet.Predictor(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, exported], env=clean, check=True)
    assert not list(tmp_path.rglob("*onnxruntime*"))


def test_mistakes(checkpoint, exported, tmp_path):
    with pytest.raises(sunet.InputError, match=r"\.onnx"):
        sunet.export(checkpoint, tmp_path / "model.txt")
    model = onnx.load(exported)
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = bytes(len(largest.raw_data))
    for content in (b"something else", model.SerializeToString()):
        (tmp_path / "other.onnx").write_bytes(content)
        with pytest.raises(sunet.InputError, match=r"other\.onnx: damaged"):
            sunet.Predictor(tmp_path / "other.onnx")
    for key, value in [
        ("MODEL.RPN.NMS_THRESH", 0.2),
        ("SUNET.PRECISION", "bf16"),
        ("INPUT.FORMAT", "BGR"),
    ]:
        with pytest.raises(sunet.InputError, match=f"{key} is fixed in the graph"):
            sunet.Predictor(exported, [key, value])
