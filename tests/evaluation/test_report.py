import json
import re

import pytest
import torch

import sunet
from sunet.data.records import ReadOptions
from sunet.evaluation.curves import History
from sunet.evaluation.evaluators import PanopticEvaluator
from sunet.evaluation.report import write_report
from sunet.evaluation.scoring import score_files
from sunet.evaluation.tables import format_evaluation
from tests.support import load_ids, read_all, save_ids, street_ids, write_panoptic


@pytest.fixture
def report(tmp_path, run):
    """Of three images: one perfect, one with a car taken for road, one with a small false car."""

    def name_in_markup(content):
        content["categories"][0]["name"] = "<b>x</b>"

    def mistakes(content):
        name_in_markup(content)
        del content["annotations"][1]["segments_info"][2]
        content["annotations"][2]["segments_info"].append({"id": 8, "category_id": 3})

    truth = write_panoptic(tmp_path / "truth", edit=name_in_markup)
    prediction = write_panoptic(tmp_path / "prediction", edit=mistakes)
    lost, invented = (prediction.with_suffix("") / name for name in ("1.png", "2.png"))
    ids = load_ids(lost)
    save_ids(lost, ids + (ids == 300) * (2 - 300))
    ids[:4, :4] = 8
    save_ids(invented, ids)
    run("score", truth, prediction, "--out", tmp_path / "out")
    figures = json.loads((tmp_path / "out" / "report.json").read_text())
    return figures, (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def test_figures(report):
    figures, _ = report
    small, medium, *_ = figures["by_size"]["things"]
    assert (small["tp"], small["fn"], small["fp"], small["PQ"]) == (5, 1, 1, pytest.approx(500 / 6))
    assert medium["PQ"] is None
    assert [row["tp"] for row in figures["by_size"]["stuff"]] == [0, 6, 0, 0]
    assert figures["confusions"] == [
        {"truth": "<b>x</b>", "predicted": "road", "segments": 1, "pixels": 300}
    ]
    assert [image["name"] for image in figures["images"]] == ["1", "2", "0"]


def test_page_is_self_contained_and_shows_names_as_text(report):
    figures, page = report
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>x" not in page
    assert [source[:15] for source in re.findall(r'(?:src|href)="([^"]*)', page)] == [
        "data:image/jpeg"
    ] * 12
    assert f"<b>{figures['panoptic_seg']['PQ']:.1f}</b>" in page


def test_eval_reports_the_same_worst_images_as_score(checkpoint, demo, tmp_path, run):
    run("predict", checkpoint, demo / "scenes", "--out", tmp_path)
    run("score", demo / "scenes", tmp_path / "panoptic.json", "--out", tmp_path / "score")
    run("eval", checkpoint, demo / "scenes", "--out", tmp_path / "eval")
    pages = [
        (tmp_path / name / "report.html").read_text(encoding="utf-8") for name in ("score", "eval")
    ]
    assert pages[0].count("<img") == 32
    assert pages[0].partition("By class")[2] == pages[1].partition("By class")[2]


def test_a_report_holds_no_absolute_path(tmp_path):
    def absolute_names(content):
        for image in content["images"]:
            image["file_name"] = str(tmp_path / "private" / "set" / image["file_name"])

    truth = write_panoptic(tmp_path / "private", edit=absolute_names)
    sunet.score(truth, truth, out=tmp_path / "out")
    for name in ("report.html", "report.json"):
        text = (tmp_path / "out" / name).read_text(encoding="utf-8")
        assert "panoptic_set.json" in text and "private" not in text


def test_two_predictions_are_compared_on_the_same_draws(tmp_path):
    """The images differ widely, but the second prediction is a little worse on each of them."""
    truth, *predictions = (write_panoptic(tmp_path / name, 8) for name in ("truth", "a", "b"))
    for prediction, more in zip(predictions, (0, 1)):
        for n in range(8):
            ids = street_ids()
            ids[25:40, 35 : 35 + n + more] = 2
            save_ids(prediction.with_suffix("") / f"{n}.png", ids)
    first = score_files(str(truth), predictions[0], ReadOptions(), against=predictions[1])
    assert first.intervals["PQ_th"][0] < first.against.intervals["PQ_th"][1]
    expected = {"difference": 2, "low": 2, "high": 2}  # a column of 25, in one car of two
    assert first.difference["PQ_th"] == pytest.approx(expected)
    assert "the first is better" in format_evaluation(first)
    assert "the first is better" in write_report(tmp_path, first).read_text(encoding="utf-8")


def test_absent_and_rare_classes_are_named(tmp_path):
    def add_a_class(content):
        content["categories"].append({"id": 4, "name": "tram", "isthing": 1})

    truth = write_panoptic(tmp_path, 5, add_a_class)
    scored = score_files(str(truth), truth, ReadOptions())
    assert scored.rare_classes == {"tram": 0, "road": 5, "sky": 5}
    for text in (format_evaluation(scored), write_report(tmp_path, scored).read_text("utf-8")):
        assert "have no tram" in text and "road (5), sky (5)" in text


@pytest.mark.parametrize(
    ("scores", "slope", "overfits"),
    [((20, 40, 33), -1, True), ((20, 40, 39.5), -1, False), ((20, 40, 33), 1, False)],
)
def test_curves_and_the_word_on_overfitting(tmp_path, scores, slope, overfits):
    loss = [(step, 2 + slope * step / 600) for step in range(600)] + [(600, float("nan"))]
    history, truth = History(loss, list(zip((200, 400, 600), scores))), write_panoptic(tmp_path, 1)
    scored = score_files(str(truth), truth, ReadOptions())
    page = write_report(tmp_path, scored, history=history).read_text(encoding="utf-8")
    assert ("begun to overfit" in page) == ("at step 400" in page) == overfits
    _, pq = re.findall(r'<polyline[^>]* points="([^"]*)"', page)
    (_, first), (x, best), (last_x, _) = (map(float, point.split(",")) for point in pq.split())
    assert (x / last_x, (180 - first) / (180 - best)) == pytest.approx((2 / 3, 1 / 2), abs=0.01)


def test_a_set_with_no_things_is_evaluated_and_reported(tmp_path):
    def only_stuff(content):
        content["categories"][0]["isthing"] = 0

    dataset, (truth,) = read_all(
        write_panoptic(tmp_path, 1, only_stuff), stuff=("car", "road", "sky")
    )
    channel_of = truth.channels(dataset.labels.channel)
    segments = [{"id": id, "isthing": False, "category_id": c} for id, c in channel_of.items()]
    output = {"panoptic_seg": (torch.tensor(truth.ids), segments)}
    output["sem_seg_labels"] = torch.tensor(truth.paint(channel_of, 0, int))
    evaluator = PanopticEvaluator(dataset)
    evaluator.process([{"truth": truth}], [output])
    results = evaluator.evaluate()
    assert list(results) == ["panoptic_seg", "sem_seg"] and results["sem_seg"]["mIoU"] == 100
    page = write_report(tmp_path, evaluator.evaluation).read_text(encoding="utf-8")
    assert "mIoU" in page and "things" not in page and "mask AP" not in page
