import pickle

import numpy as np
import pytest
import timm
import torch
import torchvision
from detectron2.modeling import build_model
from torch.testing import assert_close

import sunet
from sunet.checkpoint.conventions import CAFFE, TORCHVISION, Convention
from sunet.checkpoint.loading import warm_start
from sunet.checkpoint.weights import read_weights
from tests.checkpoint.stand_ins import save_as_in_the_zoo, stock_model
from tests.support import TINY, flags, pairs, write_panoptic


def assert_same_resnet(weights, original, config):
    model = build_model(sunet.get_config(config, ["MODEL.DEVICE", "cpu"]))
    warm_start(model, weights)
    images = torch.randn(1, 3, 64, 64)
    with torch.no_grad():
        expected = torch.nn.Sequential(*list(original.eval().children())[:8])(images)
        features = model.backbone.bottom_up(images)["res5"]
    assert_close(features, expected, atol=1e-4 * float(expected.max()), rtol=0)


def test_torchvision_resnet101_keys_are_mapped(tmp_path):
    original = torchvision.models.resnet101()
    original(torch.randn(2, 3, 64, 64))  # gives each norm statistics of its own
    torch.save(original.state_dict(), tmp_path / "r101.pth")
    weights = read_weights(tmp_path / "r101.pth")
    assert weights.convention == TORCHVISION
    assert_same_resnet(weights, original, "upsnet_R101_cityscapes")
    with pytest.raises(sunet.InputError, match=r"also has backbone.bottom_up.res4.6"):
        warm_start(build_model(sunet.get_config("upsnet_R50_cityscapes")), weights)


def test_imagenet_weights_come_by_name():
    weights = read_weights("timm/resnet50.tv_in1k")
    assert weights.convention == Convention.of(sunet.get_config("sunet_R50_cityscapes"))
    assert_same_resnet(
        weights, timm.create_model("resnet50.tv_in1k", pretrained=True), "upsnet_R50_cityscapes"
    )
    with pytest.raises(sunet.InputError, match="does not fit this backbone"):
        warm_start(build_model(sunet.get_config("sunet_R101_cityscapes")), weights)


def test_caffe2_imagenet_pickle(tmp_path):
    blobs = {}
    for name, tensor in stock_model("GeneralizedRCNN").backbone.bottom_up.state_dict().items():
        for ours, theirs in {
            "stem.conv1.norm": "res_conv1_bn",
            "stem.": "",
            "shortcut": "branch1",
            ".conv1": ".branch2a",
            ".conv2": ".branch2b",
            ".conv3": ".branch2c",
            "norm": "bn",
            "bn.weight": "bn_s",
            "weight": "w",
            "bias": "b",
            ".": "_",
        }.items():
            name = name.replace(ours, theirs)
        if "running" not in name:
            blobs[name] = tensor.numpy()
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs))
    weights, model = (
        read_weights(tmp_path / "R-50.pkl"),
        build_model(sunet.get_config("sunet_R50_cityscapes", pairs(TINY))),
    )
    warm_start(model, weights)
    assert weights.convention == CAFFE
    assert np.array_equal(
        model.backbone.bottom_up.res4[2].conv2.weight.detach(), blobs["res4_2_branch2b_w"]
    )


@pytest.mark.parametrize("architecture", ["GeneralizedRCNN", "PanopticFPN"])
def test_fine_tuning_from_detectron2s_models(architecture, tmp_path, run):
    stock, out = stock_model(architecture), tmp_path / "out"
    settings = TINY | {
        "MODEL.WEIGHTS": save_as_in_the_zoo(stock, tmp_path / "zoo.pkl"),
        "SOLVER.BASE_LR": 0,
    }
    result = run("train", write_panoptic(tmp_path), "--steps", 1, "--out", out, *flags(settings))
    (new_layers,) = [line for line in result.out.splitlines() if line.startswith("New layers")]
    assert "box_head" not in new_layers and "INPUT.FORMAT BGR" in result.out
    trained = read_weights(out / "model_final.pth")
    assert trained.convention == CAFFE
    for name in (
        "backbone.fpn_output3.weight",
        "roi_heads.box_head.fc1.weight",
        "roi_heads.mask_head.deconv.weight",
    ):
        assert torch.equal(trained.tensors[name], stock.state_dict()[name])


def test_fine_tuning_from_a_checkpoint_with_other_classes(checkpoint, tmp_path, run, attempt):
    command = (
        "train",
        write_panoptic(tmp_path),
        "--config",
        "sunet_R18_demo",
        "--steps",
        1,
        "--set",
        "MODEL.WEIGHTS",
        checkpoint,
    )
    log = run(*command, "--out", tmp_path / "a").out
    assert (
        "Classes kept: road (stuff), sky (stuff), car (thing)\n" in log and "New layers" not in log
    )
    assert (
        "need INPUT.FORMAT RGB"
        in attempt(*command, "--out", tmp_path / "b", "--set", "INPUT.FORMAT", "BGR").error
    )


def test_checkpoints_are_self_contained_plain_data(checkpoint):
    content = torch.load(checkpoint, weights_only=True)
    assert content["format_version"] == 2 and len(content["labels"]) == 19
    assert (
        content["config"]["MODEL.RESNETS.DEPTH"] == 18
        and "backbone.fpn_lateral2.weight" in content["model"]
    )


def test_a_config_from_another_detectron2_still_loads(checkpoint, tmp_path, scene):
    content = torch.load(checkpoint)
    content["config"] |= {"SOLVER.NUM_DECAYS": 3, "MODEL.HOST.KEY": 1, "MODEL.DEVICE": "cuda:7"}
    torch.save(content, tmp_path / "other.pth")
    assert sunet.Predictor(tmp_path / "other.pth")(scene).segments


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_checkpoints_are_refused_and_run_no_code(checkpoint, scenes, tmp_path, attempt):
    content, path = torch.load(checkpoint), tmp_path / "bad.pth"
    without_one = {
        k: v
        for k, v in content["model"].items()
        if k != "backbone.bottom_up.stem.conv1.norm.running_var"
    }
    for changes, cause in [
        ({"model": without_one}, "nothing fits backbone.bottom_up"),
        ({"model": content["model"] | {"extra.weight": torch.ones(1)}}, "no place for extra"),
        ({"format_version": 99}, "Upgrade"),
        ({"config": Trap(tmp_path / "ran")}, "could run code"),
        ({"config": "text"}, "damaged"),
    ]:
        torch.save(content | changes, path)
        error = attempt("eval", path, scenes).error
        assert str(path) in error and cause in error
    assert not (tmp_path / "ran").exists()
    path.write_bytes(checkpoint.read_bytes()[:5000])
    assert "damaged" in attempt("eval", path, scenes).error
    whole = checkpoint.read_bytes()
    path.write_bytes(whole[: 2**22] + bytes(2**22) + whole[2**23 :])
    assert "damaged" in attempt("eval", path, scenes).error
    path.with_suffix(".pkl").write_bytes(pickle.dumps({"model": Trap(tmp_path / "ran")}))
    assert "could run code" in attempt("eval", path.with_suffix(".pkl"), scenes).error
    assert not (tmp_path / "ran").exists()
    torch.save(content["model"], path)
    assert "--config" in attempt("eval", path, scenes).error
