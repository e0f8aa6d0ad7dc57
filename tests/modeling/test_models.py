"""Whole models: every config, every combination of parts, and awkward batches."""

import itertools

import numpy as np
import pytest
import torch
from detectron2.data import MetadataCatalog
from detectron2.modeling import StandardROIHeads, build_model
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.utils.events import EventStorage
from detectron2.utils.visualizer import Visualizer

import sunet
from sunet.checkpoint.weights import read_weights
from sunet.config import shipped_configs
from sunet.data.catalog import open_dataset
from sunet.data.registry import register_dataset
from sunet.io.pictures import read_picture
from sunet.modeling.build import build_network
from tests.support import TINY, pairs, training_sample

PARAMETERS = {
    "upsnet_R50_cityscapes": 44_470_327,
    "upsnet_R101_cityscapes": 63_410_231,
    "sunet_R50_cityscapes": 45_470_785,
    "sunet_R101_cityscapes": 64_428_114,
    "sunet_R50_coco": 47_072_885,
    "ablations/baseline": 44_470_327,
    "ablations/block_res3": 44_472_379,
    "ablations/block_res3_res4": 44_478_529,
    "ablations/block_res3_res4_res5": 44_484_676,
    "ablations/block_se": 45_387_831,
    "ablations/block_cbam": 45_388_811,
    "ablations/neck_add": 45_454_391,
    "ablations/neck_add_attention": 45_462_583,
    "ablations/neck_concat_attention": 47_821_879,
    "efficientps_B5_cityscapes": 40_886_723,
    "efficientps_B1_rvc": 25_399_080,
}


def count_parameters(name, *overrides):
    with torch.device("meta"):
        model = build_model(sunet.get_config(name, [*overrides, "MODEL.DEVICE", "meta"]))
    return sum(parameter.numel() for parameter in model.parameters())


def tiny_model(name, **settings):
    return build_network(sunet.get_config(name, pairs(TINY | settings)))


def assert_trains_and_predicts(model, batch):
    with EventStorage():
        losses = model.train()(batch)
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())
    sum(losses.values()).backward()
    assert [n for n, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
    (output,) = model.eval()([{"image": batch[0]["image"], "height": 50, "width": 70}])
    ids, segments = output["panoptic_seg"]
    assert (
        ids.shape
        == output["sem_seg"].shape[1:]
        == output["instances"].pred_masks.shape[1:]
        == (50, 70)
    )
    assert set(ids.unique().tolist()) - {0} == {segment["id"] for segment in segments}
    return losses


@pytest.mark.parametrize(("name", "expected"), PARAMETERS.items())
def test_parameter_counts_are_the_papers(name, expected):
    assert count_parameters(name) == expected


def test_every_config_of_a_paper_has_a_count():
    recipes = {name for name in shipped_configs() if "finetune" in name or "demo" in name}
    assert set(shipped_configs()) - recipes == PARAMETERS.keys() | {"panoptic_fpn_R50_coco"}


def test_parameter_counts_of_other_layouts():
    assert count_parameters("upsnet_R50_cityscapes", "SUNET.TOWER.DEFORMABLE", False) == 44_408_083
    cityscapes = ["MODEL.ROI_HEADS.NUM_CLASSES", 8, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 19]
    assert count_parameters("efficientps_B1_rvc", *cityscapes) == 24_769_827


def test_the_instance_branch_is_detectron2s():
    model = tiny_model("sunet_R50_cityscapes")
    assert isinstance(model.proposal_generator, RPN)
    assert type(model.roi_heads) is StandardROIHeads


@pytest.mark.parametrize(
    ("backbone", "neck", "head"),
    itertools.product(
        ["pb_resnet", "efficientnet"],
        ["fpn", "cn"],
        ["DeformableSemanticHead", "EfficientPSSemanticHead", "SemSegFPNHead"],
    ),
)
@pytest.mark.parametrize("fusion", ["PanopticHead", "AdaptiveFusion", "HeuristicMerge"])
def test_any_parts_go_together(backbone, neck, head, fusion, device):
    settings = {
        "MODEL.DEVICE": device,
        "MODEL.BACKBONE.NAME": f"build_{backbone}_{neck}_backbone",
        "MODEL.SEM_SEG_HEAD.NAME": head,
        "SUNET.FUSION.NAME": fusion,
        "MODEL.RESNETS.NORM": "BN",
        "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH": 0.05,
    }
    losses = assert_trains_and_predicts(
        tiny_model("sunet_R50_cityscapes", **settings), [training_sample()]
    )
    assert ("loss_panoptic" in losses) == (fusion == "PanopticHead")


@pytest.mark.parametrize("name", ["sunet_R50_coco", "efficientps_B1_rvc", "panoptic_fpn_R50_coco"])
@pytest.mark.parametrize("content", ["stuff", "crowd", "void", "mixed"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_batches_without_objects_train_every_parameter(name, content, precision, device):
    settings = {"SUNET.PRECISION": precision, "MODEL.RESNETS.NORM": "BN", "MODEL.DEVICE": device}
    model = tiny_model(name, **settings)
    label = {"stuff": 0, "crowd": model.numbering.num_stuff, "void": -1, "mixed": 0}[content]
    batch = [training_sample(objects=0, label=label)]
    if content == "mixed":
        batch.append(training_sample(90, 70, num_stuff=model.numbering.num_stuff))
    assert_trains_and_predicts(model, batch)


@pytest.mark.parametrize("name", ["sunet_R50_coco", "efficientps_B1_rvc", "panoptic_fpn_R50_coco"])
def test_fp16_gives_the_losses_of_fp32_and_finite_scaled_gradients(name, device):
    losses = {}
    for precision in ("fp32", "fp16"):
        torch.manual_seed(0)
        settings = {
            "SUNET.PRECISION": precision,
            "MODEL.RESNETS.NORM": "BN",
            "MODEL.DEVICE": device,
        }
        model = tiny_model(name, **settings)
        with EventStorage():
            losses[precision] = model([training_sample(num_stuff=model.numbering.num_stuff)])
    torch.testing.assert_close(losses["fp16"], losses["fp32"], atol=0.1, rtol=0.1)
    (16 * sum(losses["fp16"].values())).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("name", ["sunet_R50_coco", "efficientps_B1_rvc", "panoptic_fpn_R50_coco"])
def test_a_model_of_stuff_alone_has_no_instance_branch(name, device):
    counts = {"MODEL.ROI_HEADS.NUM_CLASSES": 0, "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 3}
    limit = {"MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 0, "MODEL.DEVICE": device}
    model = tiny_model(name, **counts, **limit, **{"MODEL.RESNETS.NORM": "BN"})
    assert {key.split(".")[0] for key in model.state_dict()} == {"backbone", "sem_seg_head"}
    sample = training_sample(objects=0, label=2)
    assert set(assert_trains_and_predicts(model, [sample])) == {"loss_sem_seg"}
    (output,) = model([sample])
    ids, segments = output["panoptic_seg"]
    classes = ids.new_tensor([-1] + [segment["category_id"] for segment in segments])[ids]
    assert (classes == output["sem_seg"].argmax(0)).float().mean() > 0.999


def test_loss_weights_scale_their_own_terms():
    def losses(**settings):
        torch.manual_seed(0)
        model = tiny_model("sunet_R50_coco", **{"MODEL.RESNETS.NORM": "BN"}, **settings)
        with EventStorage():
            return model([training_sample(num_stuff=53)])

    plain = losses()
    weights = {
        "MODEL.SEM_SEG_HEAD.LOSS_WEIGHT": 0.4,
        "SUNET.LOSS.INSTANCE_WEIGHT": 3,
        "SUNET.LOSS.PANOPTIC_WEIGHT": 0.5,
    }
    for name, loss in losses(**weights).items():
        factor = {"loss_sem_seg": 2, "loss_sem_roi": 2, "loss_panoptic": 5}.get(name, 3)
        torch.testing.assert_close(loss, factor * plain[name])


def test_detectron2s_visualizer_draws_the_outputs(checkpoint, scenes, scene):
    weights = read_weights(checkpoint)
    model = build_model(weights.config).eval()
    model.load_state_dict(weights.tensors)
    picture = read_picture(scene)
    (output,) = model([{"image": torch.tensor(picture).permute(2, 0, 1)}])
    output["panoptic_seg"] = output["panoptic_seg"][0].cpu(), output["panoptic_seg"][1]
    assert (
        output["instances"].scores.dtype
        == output["instances"].pred_boxes.tensor.dtype
        == torch.float32
    )
    metadata = MetadataCatalog.get(register_dataset(open_dataset(str(scenes))))
    for draw in (
        lambda v: v.draw_panoptic_seg(*output["panoptic_seg"]),
        lambda v: v.draw_instance_predictions(output["instances"].to("cpu")),
        lambda v: v.draw_sem_seg(output["sem_seg"].argmax(0).cpu()),
    ):
        assert not np.array_equal(draw(Visualizer(picture, metadata)).get_image(), picture)
