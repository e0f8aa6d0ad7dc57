import json
import os
import subprocess
import sys

import pytest
import torch
from detectron2.engine import DefaultTrainer
from detectron2.modeling import build_model
from PIL import Image

import sunet
from sunet.cli import train_net
from sunet.config import shipped_configs
from sunet.engine.solver import build_lr_scheduler, build_optimizer
from sunet.engine.trainer import Trainer
from tests.support import ROOT, SMALL_INPUT, TINY, flags, pairs, write_panoptic


def test_the_demo_learns_things_and_stuff(demo):
    scores = json.loads((demo / "inference" / "report.json").read_text())["panoptic_seg"]
    assert min(scores["PQ"], scores["PQ_th"], scores["PQ_st"]) >= 50
    assert Image.open(next((demo / "pictures").iterdir())).width > 3 * 256
    assert list(demo.glob("events.out.tfevents.*")) and issubclass(Trainer, DefaultTrainer)


def test_a_second_demo_replaces_the_first_but_no_other_run(tmp_path, run, attempt, monkeypatch):
    monkeypatch.setattr("sunet.demo.run.SCENES", {"train": 2, "val": 1})
    for _ in range(2):
        log = run("demo", "--out", tmp_path / "demo", "--set", "SOLVER.MAX_ITER", 1).out
    assert "synthetic" in log and "train YOUR_DATA" in log
    run("train", write_panoptic(tmp_path), "--steps", 1, "--out", tmp_path / "mine", *flags(TINY))
    assert "another run" in attempt("demo", "--out", tmp_path / "mine").error


@pytest.mark.parametrize("name", shipped_configs())
def test_every_config_takes_a_step(name, scenes, tmp_path, run):
    settings = SMALL_INPUT if "demo" in name else TINY
    run(
        "train",
        scenes,
        "--config",
        name,
        "--steps",
        2,
        "--out",
        tmp_path,
        *flags(settings | {"SUNET.DATA.HOLDOUT": 0}),
    )
    losses = json.loads((tmp_path / "metrics.json").read_text().splitlines()[0])
    assert (
        0 < losses["total_loss"] < 1000
        and torch.load(tmp_path / "model_final.pth")["iteration"] == 1
    )


@pytest.mark.parametrize("dataset", ["cityscapes", "coco"])
def test_train_net_trains_and_then_evaluates(dataset, scenes, tmp_path, request):
    root = scenes.parent if dataset == "cityscapes" else request.getfixturevalue("real")

    def script(*options, **settings):
        settings = SMALL_INPUT | {"SOLVER.MAX_ITER": 2, "OUTPUT_DIR": tmp_path} | settings
        command = [
            sys.executable,
            "train_net.py",
            "--config-file",
            f"configs/sunet_R50_{dataset}.yaml",
            *options,
            *pairs(settings),
        ]
        environment = os.environ | {"DETECTRON2_DATASETS": str(root)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
        return done.stdout, json.loads((tmp_path / "inference" / "report.json").read_text())

    _, after_training = script()
    output, report = script("--eval-only", **{"MODEL.WEIGHTS": tmp_path / "model_final.pth"})
    assert report["sem_seg"] == after_training["sem_seg"]
    assert ("45.471 M" if dataset == "cityscapes" else "47.073 M") in output and " ms " in output


def test_eval_only_refuses_incomplete_weights(scenes, tmp_path, attempt):
    def error(config, weights):
        settings = TINY | {
            "MODEL.WEIGHTS": weights,
            "DATASETS.TEST": scenes,
            "OUTPUT_DIR": tmp_path,
        }
        return attempt(
            "--config-file", config, "--eval-only", *pairs(settings), entry=train_net
        ).error

    baseline = build_model(sunet.get_config("upsnet_R50_cityscapes", pairs(TINY)))
    torch.save({"model": baseline.state_dict()}, tmp_path / "upsnet.pth")
    assert "backbone.rising_lateral" in error("sunet_R50_cityscapes", tmp_path / "upsnet.pth")
    assert "MODEL.WEIGHTS" in error("sunet_R50_cityscapes", "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--config", "upsnet_R101_cityscapes"], "set MODEL.WEIGHTS"),
        (["--config", "nope"], "sunet_R50_finetune"),
        (["--set", "MODEL.WEIGHTS", "absent.pth"], "absent.pth: no such"),
        (["--set", "MODEL.WEIGHTS", "", "--set", "MODEL.BACKBONE.NAME", "nope"], "nope"),
        (["--set", "MODEL.DEVICE", "cuda:99"], "cannot be used"),
        (["--val", "nowhere"], "nowhere: no such"),
    ],
)
def test_mistakes_get_a_short_message(scenes, tmp_path, attempt, options, cause):
    assert cause in attempt("train", scenes, "--out", tmp_path, *options).error


def test_random_weights_under_frozen_norms_are_warned_of(scenes, tmp_path, run):
    result = run("train", scenes, "--steps", 1, "--out", tmp_path, *flags(TINY))
    assert "norms are frozen" in result.err and "validating on the val split" in result.out


def test_training_and_evaluation_on_each_device(checkpoint, scenes, tmp_path, device):
    settings = {"MODEL.DEVICE": device, "SOLVER.BASE_LR": 1e-5, "SOLVER.AMP.ENABLED": True}
    assert (
        sunet.train(scenes, tmp_path, steps=2, start=checkpoint, overrides=settings).scores["PQ"]
        > 50
    )


def test_fp16_scales_the_loss_until_the_gradients_fit(tmp_path, device):
    """With plain SGD a step's size shows whether its gradient was scaled back."""
    data, moves = write_panoptic(tmp_path), []
    settings = TINY | {"MODEL.DEVICE": device, "SUNET.DATA.HOLDOUT": 0, "MODEL.RESNETS.NORM": "BN"}
    settings |= {"SOLVER.BASE_LR": 1e-4, "SOLVER.WARMUP_ITERS": 0, "SOLVER.STEPS": ()}
    for precision in ("fp32", "fp16"):
        changes = settings | {"SUNET.PRECISION": precision}
        run = sunet.train(
            data, tmp_path / precision, None, 12, "sunet_R50_cityscapes", None, changes
        )
        content = torch.load(run.checkpoint, "cpu")
        moves.append(float(content["model"]["sem_seg_head.predictor.bias"].norm()))
    assert content["trainer"]["scaler"]["scale"] > 1 and 0.1 < moves[1] / moves[0] < 1.2


def rates_and_decays(name):
    cfg = sunet.get_config(name, pairs(TINY))
    model = build_model(cfg)
    optimizer = build_optimizer(cfg, model)
    groups = {
        p: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for p in group["params"]
    }
    return cfg, model, optimizer, {name: groups.get(p) for name, p in model.named_parameters()}


def test_the_papers_optimiser():
    cfg, _, optimizer, groups = rates_and_decays("sunet_R50_cityscapes")
    assert (
        isinstance(optimizer, torch.optim.SGD)
        and groups["backbone.bottom_up.res2.0.conv1.weight"] is None
    )
    assert (groups["backbone.fpn_output2.weight"], groups["backbone.fpn_output2.bias"]) == (
        (0.0025, 1e-4),
        (0.005, 0),
    )
    multiplier = build_lr_scheduler(cfg, optimizer)._multiplier
    assert [multiplier(step / 96000) for step in (0, 750, 1500, 72000)] == pytest.approx(
        [0.1, 0.55, 1, 0.1]
    )


def test_the_fine_tuning_optimiser_clips_the_whole_model():
    cfg, model, optimizer, groups = rates_and_decays("sunet_R50_finetune")
    ratio = (
        groups["backbone.bottom_up.res4.0.conv1.weight"][0]
        / groups["backbone.fpn_output2.weight"][0]
    )
    assert ratio == pytest.approx(cfg.SUNET.SOLVER.BACKBONE_LR_FACTOR)
    assert build_lr_scheduler(cfg, optimizer)._multiplier(0.5) == pytest.approx(0.5**0.9)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    assert float(
        torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm()
    ) == pytest.approx(10, rel=1e-3)
