"""What the default recipe chooses from the data and the starting weights."""

import json

import numpy as np
import pytest
import torch
from detectron2.modeling import build_model

import sunet
from sunet.cli import train_net
from sunet.engine.plan import plan_run
from tests.support import TINY, flags, pairs, save_ids, save_picture, write_panoptic

WIDTHS = ("MODEL.FPN.OUT_CHANNELS", "MODEL.ROI_BOX_HEAD.FC_DIM", "MODEL.ROI_MASK_HEAD.CONV_DIM")


def one_car(folder, height, width, side):
    """A set whose images have a square car, and sky in their top 10 rows."""
    path = write_panoptic(folder, count=1)
    ids = np.full((height, width), 2)
    ids[:10], ids[-side:, :side] = 1, 300
    save_ids(path.with_suffix("") / "0.png", ids)
    save_picture(folder / "set" / "0.jpg", height, width)
    content = json.loads(path.read_text())
    content["images"][0] |= {"height": height, "width": width}
    del content["annotations"][0]["segments_info"][-1]
    path.write_text(json.dumps(content))
    return path


def planned(data, config="sunet_R50_finetune", **settings):
    settings = {"MODEL.WEIGHTS": "", "DATASETS.TRAIN": data, "OUTPUT_DIR": data.parent} | settings
    return plan_run(sunet.get_config(config, pairs(settings))).cfg


@pytest.mark.parametrize(
    ("shape", "car", "short_side", "crop"),
    [
        ((400, 1200), 10, 591, [352, 640]),  # enlarged as far as 2²⁰ pixels allow
        ((400, 400), 10, 600, [480, 480]),  # by half at most
        ((200, 200), 10, 450, [480, 480]),  # or by half again, as it does not fill a crop
        ((600, 300), 30, 360, [640, 352]),  # until the car is 36 pixels
        ((480, 640), 200, 480, [416, 544]),
        ((2048, 2048), 500, 1024, [480, 480]),
    ],
)
def test_sizes_follow_the_pictures_and_their_objects(tmp_path, shape, car, short_side, crop):
    cfg = planned(one_car(tmp_path, *shape, car))
    assert (short_side, crop) == (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.CROP.SIZE)
    assert cfg.INPUT.MIN_SIZE_TRAIN[0] < short_side < cfg.INPUT.MIN_SIZE_TRAIN[1]
    limit = cfg.MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT
    assert limit == min(10 * shape[1], shape[0] * shape[1] // 200, 2048)


def test_small_stuff_lowers_the_area_limit_and_max_side_the_size(tmp_path):
    cfg = planned(one_car(tmp_path, 4000, 100, 50), **{"SUNET.INPUT.MAX_SIDE": 2000})
    assert (cfg.MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT, cfg.INPUT.MIN_SIZE_TEST) == (1000, 50)


def test_steps_follow_the_images_and_the_batch(tmp_path):
    data = write_panoptic(tmp_path, count=60)
    steps = [planned(data, **{"SOLVER.IMS_PER_BATCH": n}).SOLVER.MAX_ITER for n in (1, 2, 8)]
    assert steps == [2400, 1200, 1000]


def test_validation_takes_at_most_a_tenth_of_the_run(tmp_path):
    data = write_panoptic(tmp_path, count=60)
    settings = {"DATASETS.TEST": write_panoptic(tmp_path / "val", count=42)}
    periods = [
        planned(data, **settings, **{"SOLVER.MAX_ITER": steps}).TEST.EVAL_PERIOD
        for steps in (50, 330, 10_000)
    ]
    assert periods == [0, 83, 1000]  # A validation costs as much as ten steps.


def test_what_the_user_sets_is_kept_even_if_it_equals_the_stand_in(tmp_path):
    data, mine = write_panoptic(tmp_path), tmp_path / "mine.yaml"
    mine.write_text("_BASE_: sunet_R50_finetune.yaml\nINPUT:\n  MIN_SIZE_TEST: 448")
    cfg = planned(data, mine, **{"SOLVER.MAX_ITER": 3000})
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.SOLVER.MAX_ITER) == (448, 3000)
    assert cfg.INPUT.MIN_SIZE_TRAIN == (314, 538)
    assert planned(data, **{"INPUT.MIN_SIZE_TRAIN": (100, 200)}).INPUT.MIN_SIZE_TEST == 150
    assert planned(data, "sunet_R50_coco", **{"DATASETS.TEST": ()}).INPUT.MIN_SIZE_TEST == 800


def test_a_later_base_a_schedule_and_values_per_set_are_kept(tmp_path):
    per_set = [["coco", "INPUT.MIN_SIZE_TEST", 99]]
    (tmp_path / "crop.yaml").write_text(
        "INPUT: {CROP: {SIZE: [8, 8]}}\nSOLVER: {WARMUP_ITERS: 500}"
    )
    mine = tmp_path / "mine.yaml"
    mine.write_text(
        f"_BASE_: [sunet_R50_finetune.yaml, crop.yaml]\nSUNET: {{DATA: {{PER_SET: {per_set}}}}}"
    )
    cfg = planned(write_panoptic(tmp_path), mine)
    assert (cfg.INPUT.CROP.SIZE, cfg.SOLVER.WARMUP_ITERS) == ([8, 8], 500)
    assert (per_set, 94) == (cfg.SUNET.DATA.PER_SET, cfg.INPUT.MIN_SIZE_TEST)


def test_a_resumed_run_keeps_its_choices_and_its_number_of_processes(tmp_path, run, attempt):
    out = tmp_path / "out"
    settings = {key: value for key, value in TINY.items() if "MIN_SIZE" not in key}
    settings |= {"SOLVER.REFERENCE_WORLD_SIZE": 1}
    options = ["--out", out, "--resume", "--config", "sunet_R50_finetune", *flags(settings)]
    run("train", write_panoptic(tmp_path), "--steps", 1, *options)
    other = one_car(tmp_path / "other", 200, 200, 10)
    assert "already taken 1 steps" in run("train", other, *options).out
    content = torch.load(out / "model_final.pth")
    assert content["config"]["INPUT.MIN_SIZE_TEST"] == 94

    content["trainer"]["processes"] = 2
    torch.save(content, out / "model_final.pth")
    assert "scaled its steps for 2" in attempt("train", other, *options).error


@pytest.mark.parametrize(
    ("key", "value"), [("INPUT.MIN_SIZE_TRAIN", (48, 56, 64)), ("INPUT.CROP.TYPE", "relative")]
)
def test_sizes_that_do_not_go_with_the_recipe_are_named(tmp_path, key, value):
    with pytest.raises(sunet.InputError, match=key):
        planned(write_panoptic(tmp_path), **{key: value})


def test_the_papers_config_keeps_learned_gains(tmp_path):
    ours = build_model(sunet.get_config("sunet_R50_finetune", pairs(TINY))).state_dict()
    torch.save({"model": ours}, tmp_path / "ours.pth")
    settings = {"DATASETS.TEST": (), "MODEL.WEIGHTS": tmp_path / "ours.pth"}
    assert planned(write_panoptic(tmp_path), "sunet_R50_cityscapes", **settings).SUNET.BLOCK.GAIN


def test_widths_follow_the_starting_weights_and_evaluation_follows_training(tmp_path, run):
    paper = build_model(sunet.get_config("sunet_R50_cityscapes", pairs(TINY))).state_dict()
    torch.save({"model": paper}, tmp_path / "paper.pth")
    data, out = write_panoptic(tmp_path), tmp_path / "out"
    unset = (*WIDTHS, "INPUT.MIN_SIZE_TEST", "INPUT.MIN_SIZE_TRAIN")
    settings = {key: value for key, value in TINY.items() if key not in unset}
    start = settings | {"MODEL.WEIGHTS": tmp_path / "paper.pth", "SOLVER.BASE_LR": 0}
    log = run("train", data, "--val", data, "--steps", 1, "--out", out, *flags(start)).out
    assert "INPUT.MIN_SIZE_TEST 94" in log and "SUNET.BLOCK.GAIN False" in log
    trained = torch.load(out / "model_final.pth")["model"]
    for name in ("backbone.rising_lateral3.weight", "roi_heads.mask_head.deconv.weight"):
        assert torch.equal(trained[name], paper[name])

    report = out / "inference" / "report.json"
    after_training = json.loads(report.read_text())["sem_seg"]
    settings |= {"MODEL.WEIGHTS": out / "model_final.pth", "DATASETS.TEST": data, "OUTPUT_DIR": out}
    run("--config-file", "sunet_R50_finetune", "--eval-only", *pairs(settings), entry=train_net)
    assert json.loads(report.read_text())["sem_seg"] == after_training


def test_small_objects_in_large_pictures_are_not_shrunk_away(tmp_path):
    cfg = planned(one_car(tmp_path, 2048, 2048, 12))
    assert cfg.SUNET.INPUT.SAME_SCALE and cfg.INPUT.MIN_SIZE_TEST == 3072
    assert cfg.SUNET.INPUT.TRAINED_ON == [[2048, 2048]] * 2


@pytest.mark.parametrize(
    ("data", "settings", "has_up", "objects"),
    [
        ("kitti/val", {}, True, 100),
        ("coco/annotations/panoptic_val2017.json", {}, True, 100),
        ("nuclei/train", {"SUNET.DATA.FORMAT": "instance_masks"}, False, 300),
        ("aerial/train", {}, False, 100),
    ],
)
def test_real_pictures_are_turned_only_if_they_have_no_up(
    real, tmp_path, data, settings, has_up, objects
):
    cfg = planned(real / data, OUTPUT_DIR=tmp_path, **settings)
    assert ("turns" not in cfg.SUNET.INPUT.AUGMENTATIONS) == has_up
    assert data.startswith("nuclei") == cfg.SUNET.INPUT.SAME_SCALE
    assert objects <= cfg.TEST.DETECTIONS_PER_IMAGE < 1.5 * objects


@pytest.mark.parametrize(
    ("data", "settings", "patches"),
    [
        ("kitti/val", {}, 4),
        ("nuclei/train", {"SUNET.DATA.FORMAT": "instance_masks"}, 0),
        ("nuclei/train", {"SUNET.DATA.FORMAT": "instance_masks", "SUNET.INPUT.PATCHES": 2}, 2),
    ],
)
def test_crowded_pictures_get_no_patches_unless_asked(real, tmp_path, data, settings, patches):
    cfg = planned(real / data, "sunet_finetune", OUTPUT_DIR=tmp_path, **settings)
    assert patches == cfg.SUNET.INPUT.PATCHES
