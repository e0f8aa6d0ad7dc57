"""No lost work: kills, signals, full disks and divergence."""

import itertools
import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest
import torch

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

    monkeypatch.setattr("sunet.engine.trainer.evaluate_all", endless_evaluation)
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


def test_the_best_checkpoint_is_kept_across_a_resume(scenes, tmp_path, run, monkeypatch):
    scores = itertools.chain([10.0, 30.0], itertools.repeat(20.0))
    monkeypatch.setattr(
        "sunet.engine.trainer.evaluate_all", lambda *_: {"panoptic_seg": {"PQ": next(scores)}}
    )
    command = (
        "train",
        scenes,
        "--val",
        scenes,
        "--out",
        tmp_path,
        "--resume",
        *flags(SETTINGS | {"TEST.EVAL_PERIOD": 1}),
    )
    for steps in (3, 5):
        run(*command, "--steps", steps)
    best = torch.load(tmp_path / "model_best.pth")
    assert (best["iteration"], best["pq"]) == (1, 30)


def test_moments_follow_their_parameters_when_the_groups_change(scenes, undisturbed):
    cfg = RunFolder(undisturbed).latest().config
    moments = []
    for factor in (cfg.SUNET.SOLVER.BACKBONE_LR_FACTOR, 1.0):
        cfg.SUNET.SOLVER.BACKBONE_LR_FACTOR = factor
        trainer = Trainer(plan_run(cfg, resume=True))
        state, parameters = trainer.optimizer.state, trainer.network.named_parameters()
        moments.append({name: state[p]["exp_avg"] for name, p in parameters if p.requires_grad})
    torch.testing.assert_close(*moments)


def test_an_error_in_a_worker_ends_the_process(scenes, tmp_path):
    program = "import sunet.cli, sunet.data.mapper as m; m.read_truth = None; sunet.cli.main()"
    process = start(arguments(scenes, tmp_path, **{"DATALOADER.NUM_WORKERS": 2}), ("-c", program))
    assert "TypeError" in process.communicate(timeout=60)[0] and process.returncode == 1
