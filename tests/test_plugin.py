import runpy
import subprocess
import sys

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import BitMasks
from detectron2.utils.events import EventStorage

import sunet
from examples.detectron2_hosts import HOSTS, build_host
from examples.hand_built_pyramid import build_pyramid
from examples.lazy_config import build_mask_rcnn
from tests.support import ROOT, TINY, pairs, training_sample


def assert_our_modules_learn(model):
    sample = training_sample(128, 128, num_stuff=0, label=1)
    sample["instances"].gt_masks = BitMasks(sample["instances"].gt_masks.tensor)
    with EventStorage():
        sum(model.train()([sample]).values()).backward()
    ours = [p for name, p in model.named_parameters() if "score.weight" in name or "rising" in name]
    assert ours and all(p.grad.isfinite().all() for p in ours) and any(p.grad.any() for p in ours)
    torch.optim.SGD(model.parameters(), 1e-4).step()
    with torch.no_grad():
        assert model.eval()([{"image": sample["image"]}])[0]["instances"].image_size == (128, 128)


@pytest.mark.parametrize(
    ("host", "backbone"),
    [(host, "pb_resnet_cn") for host in HOSTS]
    + [("RetinaNet", "pb_resnet_fpn"), ("RetinaNet", "resnet_cn")],
)
def test_stock_hosts_train_and_predict(host, backbone):
    model = build_host(host, f"build_{backbone}_backbone")
    if proposals := getattr(model, "proposal_generator", None):
        proposals.post_nms_topk = {True: 20, False: 5}
    assert_our_modules_learn(model)


def test_lazy_config_host():
    model = build_mask_rcnn()
    model.pixel_std *= 1e4  # it has no weights, and its norms are frozen
    model.proposal_generator.post_nms_topk = {True: 20, False: 5}
    assert_our_modules_learn(model)


def test_hand_built_pyramid_runs_from_p2_to_p7():
    pyramid = build_pyramid()
    levels = pyramid(torch.rand(2, 3, 128, 128))
    assert {n: 128 // x.shape[2] for n, x in levels.items()} == {
        n: s.stride for n, s in pyramid.output_shape().items()
    }
    assert list(levels) == ["p2", "p3", "p4", "p5", "p6", "p7"]
    sum(level.square().mean() for level in levels.values()).backward()
    assert all(parameter.grad is not None for parameter in pyramid.parameters())


@pytest.mark.parametrize("head", ["DeformableSemanticHead", "EfficientPSSemanticHead"])
def test_our_semantic_heads_work_in_stock_panoptic_fpn(head):
    settings = {
        "MODEL.META_ARCHITECTURE": "PanopticFPN",
        "MODEL.SEM_SEG_HEAD.NAME": head,
        "MODEL.RESNETS.NORM": "BN",
    }
    assert_our_modules_learn(
        build_model(sunet.get_config("sunet_R50_cityscapes", pairs(TINY | settings)))
    )


@pytest.mark.parametrize(
    "example",
    sorted(set((ROOT / "examples").glob("*.py")) - {ROOT / "examples" / "plugin.py"}),
    ids=lambda path: path.stem,
)
def test_examples_run(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out


def test_our_config_keys_are_all_under_one_node():
    cfg = get_cfg()
    sunet.add_sunet_config(cfg)
    sunet.add_sunet_config(cfg)
    del cfg["SUNET"]
    assert cfg == get_cfg()


def test_pretrained_weights_for_a_host_must_match_its_input():
    cfg = sunet.get_config("sunet_R50_cityscapes", ["MODEL.META_ARCHITECTURE", "GeneralizedRCNN"])
    model = build_model(cfg)
    sunet.load_pretrained(model, cfg)
    assert model.backbone.bottom_up.stem.conv1.norm.running_mean.any()
    cfg.INPUT.FORMAT = "BGR"
    with pytest.raises(sunet.InputError, match="FORMAT RGB"):
        sunet.load_pretrained(model, cfg)


def test_importing_registers_the_parts_and_changes_no_global_state():
    script = """
import logging, os, random, signal, warnings, numpy, torch, PIL.Image
import detectron2.data, detectron2.modeling, detectron2.checkpoint, cv2
def state():
    return (
        dict(os.environ), torch.get_num_threads(), cv2.getNumThreads(),
        torch.get_rng_state().tolist(), random.getstate(),
        numpy.random.get_state()[1].tolist(), list(logging.root.handlers),
        list(warnings.filters), signal.getsignal(signal.SIGTERM), PIL.Image.MAX_IMAGE_PIXELS,
        sorted(detectron2.data.DatasetCatalog), torch.is_grad_enabled(), hasattr(numpy, "int"),
    )
before = state()
import sunet
assert state() == before
for kind in ("pb_resnet", "efficientnet", "efficientnet_cn", "pyramid"):
    assert f"build_{kind}_backbone" in detectron2.modeling.BACKBONE_REGISTRY
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


def test_without_detectron2_the_command_says_how_to_get_it():
    done = subprocess.run(
        [sys.executable, "-S", "train_net.py"], cwd=ROOT, capture_output=True, text=True
    )
    assert (
        done.returncode == 1 and len(done.stderr.splitlines()) == 2 and "conda-forge" in done.stderr
    )


@pytest.mark.parametrize("host", ["GeneralizedRCNN with Res5ROIHeads", "RetinaNet"])
def test_pretrained_weights_load_whole_with_and_without_a_neck(host):
    cfg = sunet.get_config("sunet_R50_cityscapes", ["MODEL.META_ARCHITECTURE", host.split()[0]])
    if "Res5" in host:
        cfg.MODEL.BACKBONE.NAME, cfg.MODEL.ROI_HEADS.NAME = (
            "build_pb_resnet_backbone",
            "Res5ROIHeads",
        )
        cfg.MODEL.ANCHOR_GENERATOR.SIZES = [[32]]
        cfg.MODEL.RESNETS.OUT_FEATURES = cfg.MODEL.RPN.IN_FEATURES = ["res4"]
        cfg.MODEL.ROI_HEADS.IN_FEATURES = ["res4"]
    else:
        cfg.MODEL.RETINANET.IN_FEATURES = ["p3", "p4", "p5", "p6", "p7"]
    model = build_model(cfg)
    sunet.load_pretrained(model, cfg)
    means = [value for name, value in model.state_dict().items() if name.endswith("running_mean")]
    assert len(means) == 53 and all(mean.any() for mean in means)
