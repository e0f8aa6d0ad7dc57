"""The notebook, the plug-in, and the loop from a first prediction to the next model."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import sunet
from tests.support import ROOT, TINY, flags, save_picture


def test_the_notebook_runs(checkpoint, tmp_path, monkeypatch):
    """It starts from the demo's weights here, so that two steps are enough to find objects."""
    monkeypatch.chdir(tmp_path)
    cells = json.loads((ROOT / "examples" / "train_and_count.ipynb").read_text())["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    code = code.replace("200, 300", "20, 2").replace(", resume=True", ", start=START")
    names = {"START": checkpoint}
    exec(code, names)
    assert names["scores"]["PQ"] == names["run"].scores["PQ"] > 30
    assert "car" in {row["class"] for row in names["objects"]}


def test_the_plug_ins_five_parts_train_and_its_model_names_what_it_needs(tmp_path, attempt):
    for n in range(4):
        save_picture(tmp_path / "data" / f"{n}.png", seed=n)
        np.save(
            tmp_path / "data" / f"{n}.npy", np.pad(np.ones((18, 24), int), ((15,) * 2, (20,) * 2))
        )
    # In a process of its own, since what it registers would stay in this one.
    command = [sys.executable, "-m", "sunet", "train", tmp_path / "data", "--out", tmp_path / "run"]
    command += [
        "--import",
        "examples/plugin.py",
        "--config",
        "examples/plugin.yaml",
        "--steps",
        "2",
    ]
    done = subprocess.run([*command, *flags(TINY)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "RandomBrightness" in (tmp_path / "run" / "log.txt").read_text()
    assert "panoptic_seg/PQ-soil" in json.loads((tmp_path / "run" / "latest.json").read_text())
    content = torch.load(tmp_path / "run" / "model_final.pth")
    assert content["parts"] == {"OneLayerHead": "plugin", "WithoutSpecks": "plugin"}
    assert content["model"]["sem_seg_head.predictor.weight"].shape == (2, 32, 1, 1)

    error = attempt("predict", tmp_path / "run", tmp_path / "data", "--out", tmp_path / "out").error
    assert "--import plugin" in error and "plugin" not in sys.modules
    assert "no such module" in attempt("check", tmp_path, "--import", "absent.module").error


def test_predict_correct_train_and_look(checkpoint, demo, tmp_path, run):
    photos, labels = tmp_path / "photos", tmp_path / "predicted" / "labelme"
    photos.mkdir()
    for picture in sorted((demo / "scenes" / "leftImg8bit" / "val").rglob("*.png"))[:10]:
        shutil.copy(picture, photos)
    run("predict", checkpoint, photos, "--out", labels.parent, "--save", "labelme")
    for file in sorted(labels.glob("*.json"))[:3]:
        content = json.loads(file.read_text())
        content["shapes"].append({"label": "kite", "points": [[5, 5], [40, 5], [20, 30]]})
        file.write_text(json.dumps(content))
    assert "kite" in run("check", labels).out

    settings = flags({"SOLVER.BASE_LR": 1e-5, "TEST.EVAL_PERIOD": 2})
    log = run(
        "train", labels, "--from", demo, "--out", tmp_path / "next", "--steps", 4, *settings
    ).out
    assert "Classes new: kite (thing)" in log and "validation PQ" in log
    report = json.loads((tmp_path / "next" / "inference" / "report.json").read_text())
    assert report["panoptic_seg"]["PQ-road"] > 80 and "PQ-kite" in report["panoptic_seg"]
    assert "Validation PQ" in (tmp_path / "next" / "inference" / "report.html").read_text()


def test_the_functions_raise_and_a_command_shows_a_traceback_on_request(
    tmp_path, attempt, monkeypatch
):
    for function in (sunet.check, lambda path: sunet.train(path, tmp_path / "out", overrides=TINY)):
        with pytest.raises(sunet.InputError, match="absent"):
            function(tmp_path / "absent")
    monkeypatch.setenv("SUNET_DEBUG", "1")
    with pytest.raises(sunet.InputError, match="absent"):
        attempt("check", tmp_path / "absent")


def test_an_int8_export_is_scored_beside_its_checkpoint(checkpoint, scenes, tmp_path, run):
    log = run("export", checkpoint, "--out", tmp_path / "small.onnx", "--int8", scenes).out
    rows = [
        line.split()
        for line in log.splitlines()
        if line.split()[1:2] in (["int8"], ["bf16"], ["fp32"])
    ]
    expected = [
        sunet.evaluate(model, scenes)["PQ"] for model in (checkpoint, tmp_path / "small.onnx")
    ]
    assert [float(row[2]) for row in rows] == pytest.approx(expected, abs=0.051)
