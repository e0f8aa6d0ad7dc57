"""No lost work: kills, signals, full disks and divergence."""

import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import sunet
from sunet.engine.plan import plan_run
from sunet.engine.run_folder import RunFolder
from sunet.engine.trainer import Trainer
from tests.support import ROOT, TINY, flags

SETTINGS = TINY | {
    "SEED": 5,
    "SOLVER.CHECKPOINT_PERIOD": 3,
    "SUNET.KEEP_CHECKPOINTS": 2,
    "SUNET.DATA.HOLDOUT": 0,
}
STEPS = 40

# The command, which kills itself halfway through writing its second checkpoint.
DIES_WHILE_SAVING = """
import itertools, os, signal, torch, sunet.cli
real_save, saves = torch.save, itertools.count()
def save(content, file):
    real_save(content, file)
    if next(saves):
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save
sunet.cli.main()
"""


def arguments(scenes, out, **settings):
    return [
        "train",
        scenes,
        "--out",
        out,
        "--steps",
        STEPS,
        "--resume",
        *flags(SETTINGS | settings),
    ]


def start(arguments, program=("-m", "sunet")):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_a_new_checkpoint(process, out):
    known = set(RunFolder(out).numbered())
    while not set(RunFolder(out).numbered()) - known:
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def assert_same_weights(*folders):
    first, second = (torch.load(folder / "model_final.pth")["model"] for folder in folders)
    assert all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture(scope="module")
def undisturbed(scenes, tmp_path_factory, run):
    out = tmp_path_factory.mktemp("undisturbed")
    run(*arguments(scenes, out))
    return out


def test_old_checkpoints_are_pruned(undisturbed):
    names = sorted(path.name for path in undisturbed.glob("*.pth"))
    assert names == ["model_0000035.pth", "model_0000038.pth", "model_final.pth"]


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_weights(
    scenes, undisturbed, tmp_path, run
):
    assert start(arguments(scenes, tmp_path), ("-c", DIES_WHILE_SAVING)).wait() == -signal.SIGKILL
    assert list(tmp_path.glob(".*.partial"))
    moments = random.Random(0)
    for _ in range(3):
        process = start(arguments(scenes, tmp_path))
        wait_for_a_new_checkpoint(process, tmp_path)
        time.sleep(moments.uniform(0, 0.15))
        process.kill()
        process.wait()
    assert "Resuming" in run("train", scenes, "--out", tmp_path, "--resume").out
    assert_same_weights(tmp_path, undisturbed)
    assert not list(tmp_path.glob(".*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_signals_save_and_then_exit(scenes, undisturbed, tmp_path, run, number):
    process = start(arguments(scenes, tmp_path, **{"DATALOADER.NUM_WORKERS": 1}))
    wait_for_a_new_checkpoint(process, tmp_path)
    os.killpg(process.pid, number)  # as a terminal or a scheduler does: workers get it too
    output = process.communicate(timeout=60)[0]
    step = torch.load(RunFolder(tmp_path).numbered()[-1])["iteration"] + 1
    assert (
        process.returncode == 128 + number
        and f"saved after step {step}" in output
        and "Traceback" not in output
    )
    run(*arguments(scenes, tmp_path))
    assert_same_weights(tmp_path, undisturbed)


def test_a_signal_during_evaluation_does_not_wait_for_it(scenes, tmp_path, attempt, monkeypatch):
    def endless_evaluation(*_):
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("the evaluation went on")

    monkeypatch.setattr("sunet.engine.trainer.validation_pq", endless_evaluation)
    assert (
        attempt(*arguments(scenes, tmp_path, **{"TEST.EVAL_PERIOD": 2}), "--val", scenes).error
        == "143"
    )
    assert [path.name for path in RunFolder(tmp_path).numbered()] == ["model_0000001.pth"]


def test_a_full_disk_is_named_and_the_last_checkpoint_survives(scenes, tmp_path, run, attempt):
    run("train", scenes, "--out", tmp_path, "--steps", 3, *flags(SETTINGS))
    before = {path: path.read_bytes() for path in tmp_path.glob("*.pth")}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (min(map(len, before.values())) // 2, limits[1]))
    try:
        error = attempt("train", scenes, "--out", tmp_path, "--steps", 4, "--resume").error
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "model_final.pth: File too large" in error
    assert {path: path.read_bytes() for path in tmp_path.glob("*model*")} == before


@pytest.mark.parametrize("step", [4, 5])
def test_divergence_is_named_and_never_saved(scenes, tmp_path, attempt, monkeypatch, step):
    real_step = Trainer.run_step

    def poisoned_step(self):
        real_step(self)
        if self.iter == step:
            self.network.sem_seg_head.predictor.weight.data.fill_(torch.nan)

    monkeypatch.setattr(Trainer, "run_step", poisoned_step)
    assert "NaN" in attempt(*arguments(scenes, tmp_path)).error
    assert [path.name for path in tmp_path.glob("*.pth")] == ["model_0000002.pth"]


def test_another_runs_folder_is_refused_but_evaluation_there_is_not(
    scenes, undisturbed, attempt, run
):
    assert "--resume" in attempt("train", scenes, "--out", undisturbed, *flags(TINY)).error
    run("eval", undisturbed / "model_final.pth", scenes, "--out", undisturbed)


def test_the_best_checkpoint_is_kept_across_a_resume(checkpoint, scenes, tmp_path):
    """A huge rate ruins the second run's weights."""
    settings = {"TEST.EVAL_PERIOD": 1, "SOLVER.BASE_LR": 0}
    first = sunet.train(scenes, tmp_path, steps=2, start=checkpoint, overrides=settings)
    second = sunet.train(scenes, tmp_path, steps=4, overrides=["SOLVER.BASE_LR", 0.2], resume=True)
    best = torch.load(tmp_path / "model_best.pth")
    assert best["iteration"] < 2 and best["pq"] >= first.scores["PQ"] > second.scores["PQ"]
    history = torch.load(second.checkpoint)["trainer"]["history"]
    assert [step for step, _ in history["loss"]] == [1, 2, 3, 4]
    logged = map(json.loads, (tmp_path / "metrics.json").read_text().splitlines())
    assert any("panoptic_seg/PQ" in line for line in logged)


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(
    scenes, undisturbed, tmp_path, run
):
    shutil.copytree(undisturbed, tmp_path, dirs_exist_ok=True)
    for name in ("model_final.pth", "model_0000038.pth"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:9000])
    result = run(*arguments(scenes, tmp_path))
    assert "model_0000038.pth: damaged" in result.err and "model_0000035.pth instead" in result.err
    assert_same_weights(tmp_path, undisturbed)


def test_a_picture_that_goes_bad_costs_no_steps(
    scenes, undisturbed, tmp_path, run, attempt, monkeypatch
):
    data, real_step = shutil.copytree(scenes, tmp_path / "data"), Trainer.run_step
    pictures = data / "leftImg8bit" / "train"

    def step(self):
        if self.iter == 5:
            pictures.rename(tmp_path / "away")
        real_step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_step", step)
        result = attempt(*arguments(data, tmp_path / "out"))
    assert "leftImg8bit.png" in result.error and "Saved after step 5" in result.err
    (tmp_path / "away").rename(pictures)
    assert "model_0000004.pth" in run(*arguments(data, tmp_path / "out")).out
    assert_same_weights(tmp_path / "out", undisturbed)


def test_a_killed_worker_gives_one_line_and_a_checkpoint(scenes, tmp_path, attempt, monkeypatch):
    real_step = Trainer.run_step

    def step(self):
        real_step(self)
        if self.iter == 1:
            multiprocessing.active_children()[0].kill()

    monkeypatch.setattr(Trainer, "run_step", step)
    settings = {"DATALOADER.NUM_WORKERS": 1, "SOLVER.CHECKPOINT_PERIOD": 0}
    error = attempt(*arguments(scenes, tmp_path, **settings)).error
    assert "DataLoader worker" in error and "\n" not in error and RunFolder(tmp_path).numbered()


def test_a_full_gpu_is_named_with_what_to_lower(scenes, tmp_path, attempt, monkeypatch):
    def step(self):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(Trainer, "run_step", step)
    assert "Lower SOLVER.IMS_PER_BATCH" in attempt(*arguments(scenes, tmp_path)).error


def test_a_second_run_into_a_folder_is_refused_at_its_start(scenes, tmp_path, attempt, monkeypatch):
    errors = []

    def step(self):
        errors.append(attempt(*arguments(scenes, tmp_path)).error)
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "run_step", step)
    assert attempt(*arguments(scenes, tmp_path)).error == "130"
    assert len(errors) == 1 and "another run is writing" in errors[0]


def test_moments_follow_their_parameters_when_the_groups_change(scenes, undisturbed):
    cfg = sunet.get_config(undisturbed / "config.yaml")
    moments = []
    for factor in (cfg.SUNET.SOLVER.BACKBONE_LR_FACTOR, 1.0):
        cfg.SUNET.SOLVER.BACKBONE_LR_FACTOR = factor
        trainer = Trainer(plan_run(cfg, resume=True))
        state, parameters = trainer.optimizer.state, trainer.network.named_parameters()
        moments.append({name: state[p]["exp_avg"] for name, p in parameters if p.requires_grad})
    torch.testing.assert_close(*moments)


def test_an_error_in_a_worker_ends_the_process(scenes, tmp_path):
    """The workers see the program's changes, also under Python 3.14's default start method."""
    program = "import multiprocessing; multiprocessing.set_start_method('forkserver')\n"
    program += "import sunet.cli, sunet.data.mapper as m; m.read_truth = None; sunet.cli.main()"
    process = start(arguments(scenes, tmp_path, **{"DATALOADER.NUM_WORKERS": 2}), ("-c", program))
    assert "TypeError" in process.communicate(timeout=60)[0] and process.returncode == 1
