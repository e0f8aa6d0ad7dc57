"""Files that 0.1.0 wrote: a run of 700 steps on the `scenes`, its export and its prediction."""

import gzip
import json
import shutil

import pytest
import torch

import sunet
from sunet.checkpoint.seen import seen_pictures
from sunet.checkpoint.weights import read_weights
from tests.support import ROOT, load_ids

FIXTURES = ROOT / "tests" / "fixtures" / "format1"
PQ = 44.0  # as that release printed it


@pytest.fixture(autouse=True)
def old_run(tmp_path, scenes, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path / "run")
    for file in (tmp_path / "run").glob("*.gz"):
        file.with_suffix("").write_bytes(gzip.decompress(file.read_bytes()))
    (tmp_path / "scenes").symlink_to(scenes)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("model", ["run/model_final.pth", "run/model.onnx"])
def test_models_predict_the_same(model, scenes):
    predictor = sunet.Predictor(model)
    for picture in (scenes / "leftImg8bit" / "val").rglob("*.png"):
        expected = load_ids(FIXTURES / "predicted" / "panoptic" / picture.name)
        assert (predictor(picture).ids != expected).mean() < 1e-3
    assert sunet.evaluate(model, "scenes")["PQ"] == pytest.approx(PQ, abs=0.1)


def test_its_prediction_scores_the_same():
    assert sunet.score("scenes", "run/predicted")["PQ"] == pytest.approx(PQ, abs=0.05)


def test_the_run_resumes_with_its_optimisers_state():
    run = sunet.train("scenes", "run", steps=702, resume=True)
    content = torch.load(run.checkpoint)
    moments = content["trainer"]["_trainer"]["optimizer"]["state"]
    assert content["iteration"] == 701 and max(m["step"] for m in moments.values()) == 702
    assert run.scores["PQ"] == pytest.approx(PQ, abs=3)


def test_its_config_builds_the_same_model_and_trains():
    scores = sunet.evaluate("run/model_final.pth", "scenes", config="run/config.yaml")
    assert scores["PQ"] == pytest.approx(PQ, abs=0.1)
    run = sunet.train("scenes", "again", steps=1, config="run/config.yaml")
    assert json.loads((run.folder / "metrics.json").read_text().splitlines()[0])["total_loss"] > 0


def test_its_training_pictures_are_found_by_their_path():
    assert len(seen_pictures(read_weights("run").description)) == 6
