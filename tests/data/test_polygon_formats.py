"""labelme and COCO instances, and KITTI's real labels through every format."""

import json
import math

import numpy as np
import pytest
from PIL import Image

from sunet.data.records import read_record_picture
from sunet.data.statistics import objects_per_image
from sunet.evaluation.pq import match_segments
from tests.data.conversions import DATUMARO_HEADER, base64_png, to_coco, to_labelme
from tests.support import TINY, described, flags, read_all, save_picture


@pytest.fixture(scope="module")
def kitti(real):
    return read_all(real / "kitti" / "val")


@pytest.mark.parametrize(
    "form", ["panoptic", "cvat", "rle", "polygons", "labelme masks", "labelme polygons"]
)
def test_kitti_survives_each_format_and_trains(kitti, tmp_path, run, form):
    dataset, truths = kitti
    if "labelme" in form:
        path = to_labelme(dataset, truths, tmp_path / "data", as_masks="masks" in form)
    else:
        path = to_coco(dataset, truths, tmp_path / "data", form)
    stuff = tuple({s.name for truth in truths for s in truth.segments if not s.isthing})
    copied, copies = read_all(path, stuff=stuff, known=dataset.labels)
    assert len(copies) == 40
    for listed, copy in zip(objects_per_image(copied), copies):
        drawn = {s.category for s in copy.segments if s.isthing and not s.iscrowd}
        assert drawn <= set(listed) if "polygons" in form else drawn == set(listed)
    if "polygons" in form:  # outer contours fill holes, and miss slivers
        outcomes = [
            o for pair in zip(truths, copies) for o in match_segments(*pair) if o.area > 200
        ]
        assert np.mean([outcome.iou for outcome in outcomes if outcome.kind != "fp"]) > 0.96
    else:
        for truth, copy in zip(truths, copies):  # labelme cannot mark crowds
            expected = [
                (n, thing, crowd and "labelme" not in form, *rest)
                for n, thing, crowd, *rest in described(truth)
            ]
            assert described(copy) == sorted(expected)

    named = [] if form == "panoptic" else ["--stuff", ",".join(stuff)]
    log = run(
        "train", tmp_path / "data", "--out", tmp_path / "out", "--steps", 2, *named, *flags(TINY)
    ).out
    assert "holding out 4 of the 40" in log and "Training on 36 images" in log


def rectangle(x0, y0, x1, y1):
    return [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]


# A car in two pieces and another whole, listed before the road that they stand on.
LAYOUT = [
    ("car", 1, (4, 24, 12, 32)),
    ("car", 1, (16, 24, 24, 32)),
    ("car", 2, (40, 24, 50, 34)),
    ("road", 3, (0, 20, 30, 48)),
    ("road", 4, (34, 20, 64, 48)),
]
EXPECTED = [
    ("car", True, False, 100, (40, 24, 50, 34)),
    ("car", True, False, 128, (4, 24, 24, 32)),
    ("road", False, False, 60 * 28 - 228, (0, 20, 64, 48)),
]


def write_labelme(folder, shapes=None, name="a", **fields):
    save_picture(folder / f"{name}.jpg")
    shapes = shapes or [
        {"label": label, "group_id": group, "points": rectangle(x0, y0, x1 - 1, y1 - 1)}
        for label, group, (x0, y0, x1, y1) in LAYOUT
    ]
    content = {
        "shapes": shapes,
        "imagePath": f"{name}.jpg",
        "imageHeight": 48,
        "imageWidth": 64,
        **fields,
    }
    (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def write_instances(folder, annotations=None, **fields):
    save_picture(folder / "a.jpg")
    groups = {
        (label, g): [np.ravel(rectangle(*box)).tolist() for _, own, box in LAYOUT if own == g]
        for label, g, _ in LAYOUT
    }
    annotations = annotations or [
        {"category_id": 1 + (label == "road"), "segmentation": s}
        for (label, _), s in groups.items()
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "road"}],
        "annotations": [{"id": id, "image_id": 1, **a} for id, a in enumerate(annotations)],
    }
    (folder / "labels.json").write_text(json.dumps(content | fields))
    return folder / "labels.json"


@pytest.mark.parametrize("write", [write_labelme, write_instances])
def test_things_cover_stuff_pieces_stay_one_and_gaps_are_void(tmp_path, attempt, write):
    path = write(tmp_path)
    (truth,) = read_all(path, stuff=("road",))[1]
    assert described(truth) == EXPECTED
    assert not truth.ids[:20].any() and not truth.ids[:, 30:34].any()
    error = attempt("train", path, "--out", tmp_path / "out").error
    assert (
        "--stuff" in error and ("labelme" if write is write_labelme else "instances JSON") in error
    )


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "ball", "shape_type": "circle", "points": [[30, 20], [36, 28]]},
        {"label": "box", "shape_type": "rectangle", "points": [[70, 9], [54, 0]]},
        {"label": "box", "shape_type": "rectangle", "points": [[0, 40], [3, 43]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 40], [1, 47]]},
        {"label": "nose", "shape_type": "point", "points": [[1, 1]]},
    ]
    dataset, (truth,) = read_all(write_labelme(tmp_path, shapes), stuff=())
    assert [category.name for category in dataset.labels.things] == ["ball", "box"]
    assert [segment.area for segment in truth.segments] == [
        pytest.approx(math.pi * 10.5**2, rel=0.03),
        100,
        8,
    ]


def test_labelme_as_windows_saves_it_with_the_picture_inside(tmp_path, run):
    pixels = np.asarray(Image.open(save_picture(tmp_path / "x.png")))
    (tmp_path / "x.png").unlink()
    write_labelme(tmp_path, imagePath="..\\gone\\a.jpg", imageData=base64_png(pixels))
    (tmp_path / "a.jpg").unlink()
    text = json.dumps(json.loads((tmp_path / "a.json").read_text()), indent=2, sort_keys=True)
    (tmp_path / "a.json").write_bytes(
        text.replace("\n", "\r\n").replace("road", "道路").encode("utf-8-sig")
    )
    dataset, (truth,) = read_all(tmp_path, stuff=("道路",))
    assert described(truth)[2][0] == "道路"
    assert np.array_equal(read_record_picture(dataset.records[0]), pixels)
    run("check", tmp_path, "--stuff", "道路")


def test_one_damaged_labelme_file_is_named(tmp_path, attempt):
    write_labelme(write_labelme(tmp_path), name="b")
    (tmp_path / "b.json").write_text('{"shapes": [')
    assert (
        "b.json: not valid JSON"
        in attempt("train", tmp_path, "--stuff", "road", "--out", tmp_path / "o").error
    )


def test_a_labelme_validation_folder_takes_the_models_classes(tmp_path, run):
    train, val = write_labelme(tmp_path / "train"), tmp_path / "val"
    write_labelme(val, [{"label": "road", "points": rectangle(0, 0, 63, 47)}])
    run(
        "train",
        train,
        "--val",
        val,
        "--stuff",
        "road",
        "--steps",
        2,
        "--out",
        tmp_path,
        *flags(TINY),
    )
    run("predict", tmp_path / "model_final.pth", val, "--out", tmp_path / "predicted")
    scores = json.loads(run("score", val, tmp_path / "predicted" / "panoptic.json", "--json").out)
    assert (
        scores == json.loads((tmp_path / "inference" / "report.json").read_text())["panoptic_seg"]
    )


def test_without_any_stuff_the_gaps_are_learned_and_predicted_as_void(tmp_path, run):
    path = write_labelme(tmp_path / "data", [{"label": "car", "points": rectangle(5, 5, 15, 15)}])
    settings = TINY | {"SOLVER.BASE_LR": 0.003}
    run("train", path, "--stuff", "", "--steps", 20, "--out", tmp_path, *flags(settings))
    run("predict", tmp_path / "model_final.pth", path / "a.jpg", "--out", tmp_path / "predicted")
    dataset, (prediction,) = read_all(tmp_path / "predicted" / "panoptic.json")
    assert (prediction.ids == 0).mean() > 0.8
    assert [category["name"] for category in dataset.labels.to_json()] == ["car"]


@pytest.mark.parametrize(("header", "crowds"), [({}, [True]), (DATUMARO_HEADER, [False, False])])
def test_iscrowd_on_masks_means_crowd_except_from_cvat(tmp_path, header, crowds):
    masks = [{"size": [48, 64], "counts": [start, 48, 48 * 63 - start]} for start in (0, 480)]
    path = write_instances(
        tmp_path, [{"category_id": 1, "iscrowd": 1, "segmentation": m} for m in masks], **header
    )
    assert [segment.iscrowd for segment in read_all(path, stuff=("road",))[1][0].segments] == crowds


def test_a_small_object_is_not_hidden_by_a_large_one(tmp_path):
    shapes = [[np.ravel(rectangle(*box)).tolist()] for box in ((10, 10, 14, 14), (0, 0, 30, 30))]
    path = write_instances(
        tmp_path, [{"category_id": 1, "segmentation": shape} for shape in shapes]
    )
    assert sorted(s.area for s in read_all(path, stuff=("road",))[1][0].segments) == [16, 884]


def test_spellings_of_a_labelme_class_are_one_and_outputs_may_lie_in_its_folder(
    tmp_path, run, attempt
):
    shapes = [{"label": "Road ", "points": rectangle(0, 0, 63, 47)}]
    write_labelme(write_labelme(tmp_path), shapes, name="b")
    run("train", tmp_path, "--stuff", "ROAD", "--steps", 1, "--out", tmp_path / "run", *flags(TINY))
    (tmp_path / "run" / "metrics.json").write_text("{}\n{}")
    model = tmp_path / "run" / "model_final.pth"
    for _ in range(2):
        assert "Labelled 2 images" in run("predict", model, tmp_path, "--out", tmp_path / "out").out
    assert [c.name for c in read_all(tmp_path / "out" / "panoptic.json")[0].labels.categories] == [
        "road",
        "car",
    ]
    assert "raod" in attempt("eval", model, tmp_path, "--stuff", "raod").error


def test_polygons_without_pixels_are_reported(tmp_path, attempt):
    shapes = [[[]], [[1, 2, 30, 40]], [[0.1, 0.1, 0.9, 0.1, 0.5, 0.8]]]
    write_instances(tmp_path, [{"category_id": 1, "segmentation": shape} for shape in shapes])
    assert "3 problems" in attempt("check", tmp_path, "--stuff", "road").error


def test_a_damaged_file_is_named_even_if_it_alone_has_the_stuff_class(tmp_path, attempt):
    write_labelme(tmp_path, [{"label": "road", "points": rectangle(0, 0, math.nan, 9)}])
    assert "a.json" in attempt("check", tmp_path, "--stuff", "road").out
    assert "a.json" in attempt("train", tmp_path, "--stuff", "road", "--out", tmp_path / "o").error
