import json
import re

import pytest

from tests.support import load_ids, save_ids, write_panoptic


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
