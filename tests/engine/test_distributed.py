"""Two CPU processes on loopback."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from detectron2.utils import comm

import sunet
from sunet.engine.plan import plan_run
from sunet.engine.trainer import Trainer
from sunet.layers.norm_act import SyncBatchNorm
from tests.support import ROOT, TINY, pairs, write_panoptic

DRIVER = """
import sys
from functools import partial
from pathlib import Path
from sunet.engine.launch import Cluster, launch
from tests.engine import test_distributed as tests
launch(partial(tests.in_each_process, Path(sys.argv[1])), Cluster(2), "cpu")
"""


def in_each_process(folder):
    """Train both models on two images, of which one has no things: so each rank gets one."""
    for config in ("sunet_R50_coco", "efficientps_B1_rvc"):
        settings = {
            "DATASETS.TRAIN": folder / "annotations" / "panoptic_set.json",
            "DATASETS.TEST": (),
            "DATALOADER.FILTER_EMPTY_ANNOTATIONS": False,
            "SUNET.DATA.REPEAT": 1,
            "SUNET.RECOMPUTE_ACTIVATIONS": True,
            "SOLVER.IMS_PER_BATCH": 2,
            "SOLVER.MAX_ITER": 3,
            "OUTPUT_DIR": folder / config,
        }
        (folder / config).mkdir(exist_ok=True)
        cfg = sunet.get_config(config, pairs(TINY | settings))
        trainer = Trainer(plan_run(cfg))
        torch.save(trainer.network.state_dict(), folder / f"{config}.start{comm.get_rank()}")
        trainer.train()
        torch.save(trainer.network.state_dict(), folder / f"{config}.{comm.get_rank()}")

    torch.manual_seed(0)
    batch = torch.randn(3, 4, 5, 5) + 10
    own = slice(0, 1) if comm.is_main_process() else slice(1, 3)
    expected = torch.nn.BatchNorm2d(4)(batch)[own]
    torch.testing.assert_close(SyncBatchNorm(4)(batch[own]), expected, atol=1e-3, rtol=0)


def python(*arguments):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    for process in processes:
        output = process.communicate(timeout=300)[0]
        assert process.returncode == 0, output


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_both_models_end_with_equal_weights(tmp_path):
    def no_things(content):
        for segment in content["annotations"][0]["segments_info"][2:]:
            segment["category_id"] = 7

    write_panoptic(tmp_path, count=2, edit=no_things)
    finish(python("-c", DRIVER, tmp_path))
    for config in ("sunet_R50_coco", "efficientps_B1_rvc"):
        start, first, second = (
            torch.load(tmp_path / f"{config}.{end}") for end in ("start0", 0, 1)
        )
        assert all(torch.equal(first[name], second[name]) for name in first)
        assert not torch.equal(
            first["roi_heads.mask_head.deconv.weight"], start["roi_heads.mask_head.deconv.weight"]
        )


def test_two_processes_give_exactly_the_scores_of_one(checkpoint, scenes, tmp_path, run):
    run("eval", checkpoint, scenes, "--out", tmp_path / "1")
    finish(
        python(
            "-m",
            "sunet",
            "eval",
            checkpoint,
            scenes,
            "--out",
            tmp_path / "2",
            "--num-gpus",
            2,
            "--set",
            "MODEL.DEVICE",
            "cpu",
        )
    )
    one, two = (
        json.loads((tmp_path / n / "report.json").read_text()) | {"model": None} for n in "12"
    )
    assert one == two


@pytest.mark.parametrize("launcher", ["torchrun", "machines"])
def test_other_ways_to_start(scenes, tmp_path, launcher):
    """Detectron2's REFERENCE_WORLD_SIZE doubles the batch and halves the steps."""
    settings = TINY | {"DATASETS.TRAIN": scenes, "DATASETS.TEST": scenes, "OUTPUT_DIR": tmp_path}
    settings |= {"SOLVER.MAX_ITER": 4, "SOLVER.REFERENCE_WORLD_SIZE": 1}
    script, port = ["train_net.py", "--config-file", "configs/sunet_R50_finetune.yaml"], free_port()
    if launcher == "torchrun":
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            port,
        ]
        finish(python(*torchrun, *script, *pairs(settings)))
    else:
        cluster = ["--num-machines", 2, "--dist-url", f"tcp://127.0.0.1:{port}"]
        finish(
            *[
                python(*script, *cluster, "--machine-rank", rank, *pairs(settings))
                for rank in (0, 1)
            ]
        )
    saved = torch.load(tmp_path / "model_final.pth")
    assert (saved["iteration"], saved["config"]["SOLVER.IMS_PER_BATCH"]) == (
        1,
        1,
    )  # stored unscaled
    assert "IMS_PER_BATCH: 2" in (tmp_path / "config.yaml").read_text()
    assert len(json.loads((tmp_path / "inference" / "report.json").read_text())["images"]) == 4
