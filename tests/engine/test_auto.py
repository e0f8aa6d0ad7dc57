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
        ((200, 200), 10, 300, [480, 480]),  # by half at most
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
    assert limit == 10 * shape[1] and cfg.SUNET.AUTO == []


def test_steps_follow_the_images_and_the_batch(tmp_path):
    data = write_panoptic(tmp_path, count=60)
    steps = [planned(data, **{"SOLVER.IMS_PER_BATCH": n}).SOLVER.MAX_ITER for n in (1, 2, 8)]
    assert steps == [2400, 1200, 1000]


def test_what_the_user_sets_is_kept_even_if_it_equals_the_stand_in(tmp_path):
    data, mine = write_panoptic(tmp_path), tmp_path / "mine.yaml"
    mine.write_text("_BASE_: sunet_R50_finetune.yaml\nINPUT:\n  MIN_SIZE_TEST: 448")
    cfg = planned(data, mine, **{"SOLVER.MAX_ITER": 3000})
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.SOLVER.MAX_ITER) == (448, 3000)
    assert cfg.INPUT.MIN_SIZE_TRAIN == (314, 538)
    assert planned(data, **{"INPUT.MIN_SIZE_TRAIN": (100, 200)}).INPUT.MIN_SIZE_TEST == 150
    assert planned(data, "sunet_R50_coco", **{"DATASETS.TEST": ()}).INPUT.MIN_SIZE_TEST == 800


def test_widths_follow_the_starting_weights_and_evaluation_follows_training(tmp_path, run):
    paper = build_model(sunet.get_config("sunet_R50_cityscapes", pairs(TINY))).state_dict()
    torch.save({"model": paper}, tmp_path / "paper.pth")
    data, out = write_panoptic(tmp_path), tmp_path / "out"
    unset = (*WIDTHS, "INPUT.MIN_SIZE_TEST", "INPUT.MIN_SIZE_TRAIN")
    settings = {key: value for key, value in TINY.items() if key not in unset}
    start = settings | {"MODEL.WEIGHTS": tmp_path / "paper.pth", "SOLVER.BASE_LR": 0}
    log = run("train", data, "--val", data, "--steps", 1, "--out", out, *flags(start)).out
    assert "from the data: INPUT.MIN_SIZE_TEST 72" in log and "SUNET.BLOCK.GAIN False" in log
    trained = torch.load(out / "model_final.pth")["model"]
    for name in ("backbone.rising_lateral3.weight", "roi_heads.mask_head.deconv.weight"):
        assert torch.equal(trained[name], paper[name])

    report = out / "inference" / "report.json"
    after_training = json.loads(report.read_text())["sem_seg"]
    settings |= {"MODEL.WEIGHTS": out / "model_final.pth", "DATASETS.TEST": data, "OUTPUT_DIR": out}
    run("--config-file", "sunet_R50_finetune", "--eval-only", *pairs(settings), entry=train_net)
    assert json.loads(report.read_text())["sem_seg"] == after_training
