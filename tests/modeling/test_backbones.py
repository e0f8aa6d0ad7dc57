import io

import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from detectron2.modeling import build_backbone, build_model
from detectron2.structures import BitMasks
from detectron2.utils.events import EventStorage
from torch import nn
from torch.testing import assert_close

import sunet
from sunet.checkpoint.loading import starting_weights
from sunet.checkpoint.settings import settings_from_weights
from sunet.config import resolve
from sunet.modeling.backbones.timm_transformer import TOKEN_SCALE
from tests.support import TINY, training_sample

# timm's own test networks, and a Swin, whose windows depend on the picture's size.
TRANSFORMER, PYRAMID = "test_vit", "test_convnext"
NETWORKS = [TRANSFORMER, PYRAMID, "test_resnet", "small_swin"]


@timm.models.register_model
def small_swin(pretrained=False, dynamic_img_size=False, **_):
    sizes = {"embed_dim": 8, "depths": (1, 2, 1, 1), "num_heads": (1, 1, 1, 1)}
    return timm.create_model("swin_s3_tiny_224", dynamic_img_size=dynamic_img_size, **sizes)


def config(network, settings=None):
    own = {"SUNET.BACKBONE.NAME": f"timm/{network}", "SUNET.BACKBONE.WINDOW": 4}
    return sunet.get_config("sunet_finetune", TINY | own | (settings or {}))


def with_weights(network, tmp_path, settings=None, **changes):
    """A model that starts from a file of a random timm classifier, and that classifier."""
    classifier = timm.create_model(network, **changes).eval()
    safetensors.torch.save_file(classifier.state_dict(), tmp_path / "model.safetensors")
    own = {"MODEL.WEIGHTS": tmp_path / "model.safetensors", "SUNET.BACKBONE.DETAIL_WEIGHTS": ""}
    cfg = config(network, own | (settings or {}))
    model = build_model(cfg)
    sunet.load_pretrained(model, cfg)
    return model, classifier


@pytest.mark.parametrize(("network", "neck"), [*zip(NETWORKS, ["convectional", "fpn"] * 2)])
def test_a_timm_backbone_exports_for_any_size(network, neck):
    pyramid = build_backbone(config(network, {"SUNET.NECK.NAME": neck})).eval()
    file, shapes = io.BytesIO(), pyramid.output_shape()
    axes = {"images": {2: "height", 3: "width"}}
    example = (torch.randn(1, 3, 64, 96),)
    torch.onnx.export(
        pyramid, example, file, input_names=["images"], dynamic_axes=axes, dynamo=False
    )
    session = onnxruntime.InferenceSession(file.getvalue())
    for size in ((32, 32), (128, 224)):
        images = torch.randn(1, 3, *size)
        with torch.no_grad():
            levels = pyramid(images)
        for (name, level), exported in zip(
            levels.items(), session.run(None, {"images": images.numpy()}), strict=True
        ):
            cells = [-(-side // shapes[name].stride) for side in size]
            assert list(level.shape) == [1, shapes[name].channels, *cells]
            assert_close(torch.from_numpy(exported), level, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("network", NETWORKS[:3])
def test_every_trainable_parameter_learns_in_a_stock_host(network):
    stock = {
        "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
        "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
        "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
        "MODEL.ROI_MASK_HEAD.NAME": "MaskRCNNConvUpsampleHead",
    }
    model, sample = build_model(config(network, stock)), training_sample()
    sample["instances"].gt_masks = BitMasks(sample["instances"].gt_masks.tensor)
    with EventStorage():
        sum(model([sample]).values()).backward()
    learning = [p for p in model.backbone.bottom_up.network.parameters() if p.requires_grad]
    assert learning and all(p.grad is not None for p in learning)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())


@pytest.mark.parametrize("network", [PYRAMID, "test_resnet", "test_efficientnet"])
def test_a_pyramid_gives_the_features_of_timms_network(network, tmp_path):
    model, classifier = with_weights(network, tmp_path)
    images = torch.randn(1, 3, 64, 96)
    expected = classifier.forward_intermediates(images, 4, intermediates_only=True)
    assert_close(list(model.backbone.bottom_up(images).values()), expected)


def test_each_window_of_a_transformer_is_a_picture_of_its_own(tmp_path):
    """The network was made for 160 pixels, so windows of that size need no resizing."""
    model, classifier = with_weights(TRANSFORMER, tmp_path, {"SUNET.BACKBONE.WINDOW": 10})
    images = torch.randn(2, 3, 320, 480)
    with torch.no_grad():
        tokens = model.backbone.bottom_up(images)["res4"] / TOKEN_SCALE
        expected = classifier.forward_features(images[..., 160:, 160:320])[:, 1:]
    assert_close(tokens[:, classifier.embed_dim :, 10:, 10:20].flatten(2).mT, expected)


def test_the_weights_of_a_deeper_network_are_refused(tmp_path):
    with pytest.raises(sunet.InputError, match=r"also has .*blocks\.6"):
        with_weights(TRANSFORMER, tmp_path, depth=7)
    file, resnet = tmp_path / "resnet.safetensors", timm.create_model("resnet34")
    safetensors.torch.save_file(resnet.state_dict(), file)
    with pytest.raises(sunet.InputError, match=r"also has .*detail\.res2\.2"):
        with_weights(TRANSFORMER, tmp_path, {"SUNET.BACKBONE.DETAIL_WEIGHTS": file})


def test_the_convolutional_path_is_a_resnet_whatever_the_transformers_pixel_statistics(tmp_path):
    resnet = timm.create_model("resnet18").eval()
    safetensors.torch.save_file(resnet.state_dict(), tmp_path / "resnet.safetensors")
    settings = {
        "SUNET.BACKBONE.DETAIL_WEIGHTS": tmp_path / "resnet.safetensors",
        "MODEL.PIXEL_MEAN": [127.5] * 3,
        "MODEL.PIXEL_STD": [127.5] * 3,
    }
    model, _ = with_weights(TRANSFORMER, tmp_path, settings)
    image = 255 * torch.rand(1, 3, 96, 96)
    mean, std = (torch.tensor(resnet.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    expected = resnet.forward_intermediates(
        (image / 255 - mean) / std, [1], intermediates_only=True
    )
    found = model.backbone.bottom_up((image - 127.5) / 127.5)["res2"]
    inner = (..., slice(8, -8), slice(8, -8))  # Zero padding means another colour to each.
    assert_close(found[inner], expected[0][inner], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "SUNET.BACKBONE.NAME"])
def test_one_key_chooses_both_the_backbone_and_its_weights(key):
    name = "timm/resnet50.tv_in1k"
    cfg = sunet.get_config("sunet_finetune", {key: name})
    resolve(cfg, {"the weights": settings_from_weights(starting_weights(cfg), cfg)})
    assert name == cfg.MODEL.WEIGHTS == cfg.SUNET.BACKBONE.NAME


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"SUNET.BACKBONE.NAME": "timm/nope"}, "has no model"),
        ({"SUNET.BACKBONE.NAME": "timm/resnet18.nope"}, "has no weights"),
        ({"SUNET.BACKBONE.NAME": "timm/hiera_tiny_224"}, "one size only"),
        ({"SUNET.BACKBONE.NAME": "convnext_tiny"}, "use timm/NAME"),
        ({"SUNET.NECK.NAME": "bifpn"}, "fpn, convectional"),
        ({"SUNET.NECK.PASS_ON": ["res9"]}, "res9"),
        ({"SUNET.BACKBONE.WINDOW": 0}, "WINDOW"),
    ],
)
def test_a_wrong_backbone_or_neck_is_named(settings, cause):
    with pytest.raises(sunet.InputError, match=cause):
        build_backbone(config(TRANSFORMER, settings))


@pytest.mark.parametrize(
    ("builder", "backbone", "neck"),
    [
        ("build_resnet_fpn_backbone", "resnet", "fpn"),
        ("build_pb_resnet_cn_backbone", "pb_resnet", "convectional"),
    ],
)
def test_the_two_keys_build_what_the_builder_of_both_does(builder, backbone, neck):
    keys = {"SUNET.BACKBONE.NAME": backbone, "SUNET.NECK.NAME": neck}
    images, outputs = torch.randn(1, 3, 64, 64), []
    for name in (builder, "build_pyramid_backbone"):
        torch.manual_seed(0)
        cfg = sunet.get_config("sunet_R50_cityscapes", TINY | keys | {"MODEL.BACKBONE.NAME": name})
        outputs.append(build_backbone(cfg)(images))
    assert_close(*outputs)


@pytest.mark.parametrize("norm", ["", "GN"])
def test_sunets_modules_can_start_as_the_identity(norm):
    modules = {
        "SUNET.NECK.NAME": "convectional",
        "SUNET.BACKBONE.DETAIL_BLOCKS": True,
        "MODEL.FPN.NORM": norm,
    }
    plain = build_backbone(config(TRANSFORMER, {"SUNET.NECK.NAME": "fpn", "MODEL.FPN.NORM": norm}))
    full = build_backbone(config(TRANSFORMER, modules))
    state = full.state_dict()
    last = ".norm." if norm else "."
    gains = {name: 1.5 if "fpn_output" in name and last in name else 1 for name in state}
    plain.load_state_dict({name: state[name] * gains[name] for name in plain.state_dict()})
    images = torch.randn(1, 3, 64, 64)
    assert_close(full(images), plain(images), atol=1e-4, rtol=1e-4)
