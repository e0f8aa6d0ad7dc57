import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes
from PIL import Image
from torch.testing import assert_close

import sunet
from sunet.checkpoint.settings import set_class_counts
from sunet.checkpoint.stored import Description
from sunet.structures.standard_labels import CITYSCAPES
from tests.support import TINY, pairs


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory, run):
    path = tmp_path_factory.mktemp("onnx") / "model.onnx"
    run("export", checkpoint, "--out", path)
    return path


@pytest.mark.parametrize("options", [[], ["--tta"]])
def test_the_export_scores_as_the_checkpoint_does(
    checkpoint, exported, scenes, tmp_path, run, options
):
    scores = []
    for model in (checkpoint, exported):
        run("eval", model, scenes, "--out", tmp_path, "--set", "SUNET.PRECISION", "fp32", *options)
        report = json.loads((tmp_path / "report.json").read_text())
        scores.append(
            [report["panoptic_seg"]["PQ"], report["segm"]["AP"], report["sem_seg"]["mIoU"]]
        )
    assert scores[1] == pytest.approx(scores[0], abs=0.05)


def test_the_graph_runs_alone(exported, demo, scene):
    onnx.checker.check_model(exported)
    assert str(demo).encode() not in exported.read_bytes()
    session, predictor = onnxruntime.InferenceSession(exported), sunet.Predictor(exported)
    picture = np.asarray(Image.open(scene))
    _, boxes, scores, classes, masks, *_ = session.run(None, {"image": picture.transpose(2, 0, 1)})
    found = [segment.score for segment in predictor(picture).segments if segment.isthing]
    assert found and all(np.isclose(scores, score).any() for score in found)
    assert len(boxes) == len(classes) == len(masks)


def test_the_graph_runs_at_any_size_and_without_detections(checkpoint, tmp_path, run):
    content, blind = torch.load(checkpoint), tmp_path / "blind.onnx"
    content["model"]["roi_heads.box_predictor.cls_score.bias"][-1] = 1000  # all is background
    torch.save(content, tmp_path / "blind.pth")
    run("export", tmp_path / "blind.pth", "--out", blind)
    session, predictor = onnxruntime.InferenceSession(blind), sunet.Predictor(blind)
    sky = np.full((33, 70, 3), (140, 185, 235), np.uint8)
    semantic, *detections = session.run(None, {"image": sky.transpose(2, 0, 1)})
    assert semantic.shape == (19, 16, 24) and [len(output) for output in detections[:4]] == [0] * 4
    assert not any(segment.isthing for segment in predictor(sky).segments)


@pytest.mark.parametrize("name", ["sunet_R50_coco", "efficientps_B1_rvc", "panoptic_fpn_R50_coco"])
def test_each_architecture_exports(name, tmp_path, run):
    cfg = sunet.get_config(
        name, pairs(TINY | {"SUNET.PRECISION": "fp32", "MODEL.RESNETS.NORM": "BN"})
    )
    set_class_counts(cfg, CITYSCAPES)
    model, image = build_model(cfg), torch.randint(256, (3, 75, 130), dtype=torch.uint8)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if "offset" in key or "score" in key or "mask_head.predictor" in key:
                parameter.normal_(std=0.03)
        for _ in range(40):  # gives the norms statistics that fit
            model.dense_outputs(model.preprocess_image([{"image": image}]))
    torch.save(
        Description(cfg, CITYSCAPES).to_json() | {"model": model.state_dict()},
        tmp_path / "model.pth",
    )
    run("export", tmp_path / "model.pth", "--out", tmp_path / "model.onnx")

    ours, theirs = (
        sunet.Predictor(tmp_path / f"model.{kind}").model.network.observe([image])[0]
        for kind in ("pth", "onnx")
    )
    assert_close(theirs.semantic.values, ours.semantic.values, atol=2e-3, rtol=1e-3)
    assert (torch.cdist(theirs.boxes[:, 0], ours.boxes[:, 0]).amin(1) < 0.2).float().mean() > 0.8
    for count in (5, 0):
        detections = Boxes(ours.boxes[:count, 0]), torch.arange(count)
        assert_close(
            theirs.mask_logits(*detections), ours.mask_logits(*detections), atol=2e-3, rtol=1e-3
        )


def test_mistakes(checkpoint, scene, tmp_path, attempt):
    assert ".onnx" in attempt("export", checkpoint, "--out", tmp_path / "model.txt").error
    (tmp_path / "other.onnx").write_bytes(b"something else")
    assert (
        "other.onnx: damaged"
        in attempt("predict", tmp_path / "other.onnx", scene, "--out", tmp_path).error
    )
