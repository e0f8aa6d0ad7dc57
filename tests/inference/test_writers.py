"""The kinds of output that `--save` names."""

import csv
import json
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools.coco import COCO

import sunet
from sunet.data.records import ReadOptions
from sunet.inference.batch import predict_files
from sunet.io.drafts import is_draft
from sunet.structures.labels import LabelSpace
from sunet.structures.outlines import trace_polygons
from sunet.visualization import overlay
from tests.data.layouts import write_labelme
from tests.inference.color_model import ALL, LABELS, ColorModel, lawn, predict
from tests.support import described, read_all


def test_each_kind_reads_back(mixed, tmp_path, run):
    predict(mixed, out := tmp_path / "out")
    original = read_all(out / "panoptic.json")[1]
    for_datumaro = "annotations/instances_default.json"
    assert (out / for_datumaro).read_bytes() == (out / "instances.json").read_bytes()
    for path in ("labelme", "instances.json", for_datumaro, ".", "yolo/data.yaml"):
        run("check", out / path)
        scores = sunet.score(out / path, out)
        assert scores["RQ"] == 100 and scores["SQ"] > 88, path
        assert ("PQ-grass" in scores) == (path != "yolo/data.yaml")
    assert list(map(described, read_all(out / "instances.json")[1])) == list(
        map(described, original)
    )

    coco = COCO(out / "instances.json")
    assert list(coco.imgs) == [1, 2, 3, 4, 5, 6] and min(coco.cats) == 1
    assert np.array_equal(coco.annToMask(coco.anns[1]), original[0].segments[0].mask)


def test_the_photos_own_folder_may_be_the_output(photos):
    assert [predict(photos, photos, ALL) for _ in range(2)] == [(2, 0), (0, 2)]


def test_outputs_among_labelme_files_are_not_taken_for_unlabelled_pictures(tmp_path):
    predict(write_labelme(tmp_path), tmp_path / "out", ("overlay", "coco", "yolo"))
    assert len(read_all(tmp_path, stuff=())[0].records) == 1


def test_a_panoptic_folder_reads_back_with_its_pictures(photos, tmp_path):
    predict(photos, out := tmp_path / "out", ("panoptic",))
    assert not sunet.check(out, images=photos).problems


def test_labelme_files_can_be_edited_and_are_then_never_overwritten(photos, tmp_path):
    predict(photos, out := tmp_path / "out", ("labelme",))
    edited, untouched = (out / "labelme" / name for name in ("a.json", "é b.json"))
    content = json.loads(edited.read_text())
    grass, _, ring, *pieces = content["shapes"]
    assert (edited.parent / content["imagePath"]).read_bytes() == (photos / "a.png").read_bytes()
    assert (grass["flags"], ring["flags"]) == ({"stuff": True}, {"stuff": False})
    assert len(ring["points"]) < 50 and [piece["group_id"] for piece in pieces] == [2, 2]
    assert is_draft(content) and not is_draft(content | {"flags": {"model-labelled": False}})
    ring["label"] = "tyre"
    assert not is_draft(content)
    edited.write_text(json.dumps(content))
    before = untouched.stat().st_mtime_ns
    predict(photos, out, ("labelme",), ColorModel("b"))
    assert json.loads(edited.read_text()) == content and untouched.stat().st_mtime_ns != before


def test_a_class_added_to_the_yolo_yaml_is_kept(photos, tmp_path):
    predict(photos, out := tmp_path / "out", ("yolo",))
    listing = out / "yolo" / "data.yaml"
    listing.write_text(edited := listing.read_text() + "  9: tyre\n")
    predict(photos, out, ("yolo",), ColorModel("b"))
    other = SimpleNamespace(model=ColorModel("c"), labels=LabelSpace(LABELS.things))
    with pytest.raises(sunet.InputError, match=r"data\.yaml: numbers the classes of another"):
        predict_files(other, [str(photos)], out, ReadOptions(), ("yolo",))
    assert listing.read_text() == edited


def test_the_table_keeps_names_as_text_and_says_how_sure_the_model_is(photos, tmp_path):
    Image.new("RGB", (9, 9)).save(photos / "-empty.png")
    predict(photos, out := tmp_path / "out", ("csv",))
    with (out / "segments.csv").open(encoding="utf-8", newline="") as file:
        empty, _, pieces, grass, *_ = csv.DictReader(file)
    assert (empty["picture"], empty["class"], empty["confidence"]) == ("'-empty.png", "", "0.0")
    assert list(pieces.values())[:8] == ["a.png", "'=1+1", "0.75", "600", "70", "35", "110", "55"]
    assert (grass["score"], float(grass["confidence"])) == ("", round(lawn().mean() / 255, 3))
    assert predict(photos, out, ("panoptic",)) == (3, 0)
    image = json.loads((out / "panoptic.json").read_text())["images"][1]
    assert image["confidence"] == float(grass["confidence"])
    with pytest.raises(sunet.InputError, match="choose from"):
        predict(photos, out, ("cvs",))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)).filter(np.any))
def test_polygons_fill_to_their_mask(mask):
    drawn = np.zeros(mask.shape, np.uint8)
    for polygon in trace_polygons(mask):
        cv2.fillPoly(drawn, [polygon], 1)
    assert np.array_equal(drawn, mask)
    assert all(len(polygon) >= 3 for polygon in trace_polygons(mask, simplify=True))


def test_names_hide_no_small_object_and_bands_leave_no_seam(monkeypatch):
    picture = np.full((1000, 1000, 3), (0, 255, 0), np.uint8)
    for y, x in np.ndindex(12, 24):
        picture[80 * y + 9 : 80 * y + 43, 40 * x + 9 : 40 * x + 43] = 255, 0, 0
    (panoptic,) = ColorModel().segment([picture])
    named = overlay.draw_overlay(picture, panoptic, LABELS)
    monkeypatch.setattr(overlay, "BAND_PIXELS", 9_000)
    monkeypatch.setattr(overlay, "_write_names", lambda *_: None)
    changed = (named != overlay.draw_overlay(picture, panoptic, LABELS)).any(axis=2)
    assert changed.sum() > 10_000 and not changed[picture[..., 0] > 0].any()
    banded = overlay.draw_overlay(picture, panoptic, LABELS)
    monkeypatch.setattr(overlay, "BAND_PIXELS", 10**9)
    assert np.array_equal(banded, overlay.draw_overlay(picture, panoptic, LABELS))
