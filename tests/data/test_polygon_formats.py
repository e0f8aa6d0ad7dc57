"""labelme and COCO instances, and KITTI's real labels through every format."""

import io
import json
import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from sunet.cli import main
from sunet.data.catalog import objects_per_image
from sunet.data.formats.stencils import trace_polygons, trace_run_lengths
from sunet.data.records import ReadOptions, read_record_picture
from sunet.data.survey import check_dataset
from sunet.evaluation.pq import match_segments
from sunet.io.drafts import as_draft
from sunet.structures.segments import BACKGROUND, VOID
from tests.data.conversions import DATUMARO_HEADER, base64_png, to_coco, to_labelme
from tests.data.layouts import rectangle, write_instances, write_labelme
from tests.support import TINY, described, flags, read_all, save_picture


@pytest.fixture(scope="module")
def kitti(real):
    dataset, truths = read_all(real / "kitti" / "val")
    return replace(dataset, records=dataset.records[::2]), truths[::2]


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
    assert len(copies) == 20
    for listed, copy in zip(objects_per_image(copied), copies):
        drawn = {s.category for s in copy.segments if s.isthing and not s.iscrowd}
        assert drawn <= set(listed) if "polygons" in form else drawn == set(listed)
    if "polygons" in form:  # outer contours fill holes, and miss slivers
        outcomes = [
            o for pair in zip(truths, copies) for o in match_segments(*pair) if o.area > 200
        ]
        assert np.mean([outcome.iou for outcome in outcomes if outcome.kind != "fp"]) > 0.96
    else:
        for truth, copy in zip(truths, copies):  # labelme and CVAT cannot mark crowds
            expected = [
                (n, thing, crowd and form in ("panoptic", "rle"), *rest)
                for n, thing, crowd, *rest in described(truth)
            ]
            assert described(copy) == sorted(expected)

    named = [] if form == "panoptic" else ["--stuff", ",".join(stuff)]
    log = run(
        "train", tmp_path / "data", "--out", tmp_path / "out", "--steps", 2, *named, *flags(TINY)
    ).out
    assert "holding out 2 of the 20" in log and "Training on 18 images" in log


EXPECTED = [
    ("car", True, False, 100, (40, 24, 50, 34)),
    ("car", True, False, 128, (4, 24, 24, 32)),
    ("road", False, False, 60 * 28 - 228, (0, 20, 64, 48)),
]


@pytest.mark.parametrize("write", [write_labelme, write_instances])
def test_things_cover_stuff_pieces_stay_one_and_only_hairline_gaps_are_void(
    tmp_path, attempt, write
):
    path = write(tmp_path)
    (truth,) = read_all(path, stuff=("road",))[1]
    assert described(truth) == EXPECTED
    assert (truth.ids[:20] == BACKGROUND).all() and (truth.ids[20:, 30:34] == VOID).all()
    error = attempt("train", path, "--out", tmp_path / "out").error
    assert (
        "--stuff" in error and ("labelme" if write is write_labelme else "instances JSON") in error
    )


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "ball", "shape_type": "circle", "points": [[30, 20], [36, 28]]},
        {"label": "box", "shape_type": "rectangle", "points": [[70, 9], [54, 0]]},
        {"label": "box", "shape_type": "Rectangle", "points": [[0, 40], [3, 43]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 40], [1, 47]]},
        {"label": "nose", "shape_type": "point", "points": [[1, 1]]},
    ]
    dataset, (truth,) = read_all(write_labelme(tmp_path, shapes), stuff=())
    assert [category.name for category in dataset.labels.things] == ["ball", "box"]
    assert dataset.notes[0].endswith("1 ('point' in a.json)")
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


def test_check_works_on_a_terminal_that_knows_only_ascii(tmp_path, monkeypatch):
    write_labelme(tmp_path, [{"label": "Fußweg", "points": rectangle(0, 0, 9, 9)}])
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    main(["check", str(tmp_path), "--stuff", ""])
    terminal.seek(0)
    assert "Fu\\xdfweg" in terminal.read()


def test_one_damaged_labelme_file_is_named(tmp_path, attempt):
    write_labelme(write_labelme(tmp_path), name="b")
    (tmp_path / "b.json").write_text('{"shapes": [')
    assert (
        "b.json: not valid JSON"
        in attempt("train", tmp_path, "--stuff", "road", "--out", tmp_path / "o").error
    )


def test_without_any_stuff_the_gaps_are_learned_and_predicted_as_void(tmp_path, run):
    path = write_labelme(tmp_path / "data", [{"label": "car", "points": rectangle(5, 5, 15, 15)}])
    settings = TINY | {"SOLVER.BASE_LR": 0.003}
    run("train", path, "--stuff", "", "--steps", 20, "--out", tmp_path, *flags(settings))
    run("predict", tmp_path / "model_final.pth", path / "a.jpg", "--out", tmp_path / "predicted")
    dataset, (prediction,) = read_all(tmp_path / "predicted" / "panoptic.json")
    assert (prediction.ids <= VOID).mean() > 0.8
    assert [category["name"] for category in dataset.labels.to_json()] == ["car"]


@pytest.mark.parametrize(
    ("header", "flags", "crowds"),
    [
        ({}, [1, 1, 0], [True, False]),
        (DATUMARO_HEADER, [1, 1, 0], [False] * 3),
        ({}, [1] * 3, [False] * 3),
    ],
)
def test_iscrowd_means_crowd_unless_it_only_marks_masks(tmp_path, header, flags, crowds):
    annotations = [
        {"category_id": 1, "iscrowd": flag, "segmentation": {"size": [48, 64], "counts": counts}}
        for flag, counts in zip(flags, ([n, 48, 48 * 63 - n] for n in (0, 480, 960)))
    ]
    path = write_instances(tmp_path, annotations, **header)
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
    assert "Labelled 2 images" in run("predict", model, tmp_path, "--out", tmp_path / "out").out
    assert len(read_all(tmp_path, stuff=("road",))[0].records) == 2
    assert [c.name for c in read_all(tmp_path / "out" / "panoptic.json")[0].labels.categories] == [
        "road",
        "car",
    ]
    assert "raod" in attempt("eval", model, tmp_path, "--stuff", "raod").error


def test_annotations_without_an_outline_are_skipped_and_counted(tmp_path):
    outlines = [[], [[]], [[1, 2, 30, 40]], None, [["4", "4", "14", "4", "14", "14", "4", "14"]]]
    annotations = [{"category_id": "1", "segmentation": outline} for outline in outlines]
    annotations.append({"category_id": 1, "segmentation": [], "bbox": [10, 10, 20, 10]})
    dataset, (truth,) = read_all(write_instances(tmp_path, annotations), stuff=())
    assert [segment.area for segment in truth.segments] == [100]
    assert "without an outline: 4" in dataset.notes[0] and "ignored: 1" in dataset.notes[1]
    assert np.count_nonzero(truth.ids == VOID) == 200 - 16  # an object there is not background


@pytest.mark.parametrize(
    ("outline", "cause"),
    [
        ([[0.1, 0.1, 0.9, 0.1, 0.5, 0.8]], "from 0 to 1"),
        ([[1, 1], [9, 1], [9, 9]], "in pairs"),
        ([[1, 1, 9, 1, 9, 9, 1]], "odd count"),
        ({"size": [48, 64], "counts": [5, 5]}, "RLE is damaged"),
        ({"size": [48, 64], "counts": "é!"}, "RLE is damaged"),
        ({"size": [2, 2], "counts": [1, 3]}, "mask's size"),
    ],
)
def test_outlines_that_cannot_be_meant_are_reported(tmp_path, outline, cause):
    path = write_instances(tmp_path, [{"category_id": 1, "segmentation": outline}])
    (problem,) = check_dataset(str(path), ReadOptions(stuff=())).problems
    assert str(problem.file) == str(path) and cause in problem.cause


def test_an_inner_polygon_wound_the_other_way_is_a_hole(tmp_path):
    outer, inner, apart = (
        rectangle(0, 0, 40, 40),
        rectangle(10, 10, 30, 30),
        rectangle(50, 0, 60, 9),
    )
    for pieces, area in [
        ([inner[::-1], outer], 1200),
        ([outer, inner], 1600),
        ([outer, apart[::-1]], 1690),
        ([outer, inner[::-1], rectangle(15, 15, 20, 20)], 1225),
    ]:
        outline = [np.ravel(piece).tolist() for piece in pieces]
        path = write_instances(tmp_path, [{"category_id": 1, "segmentation": outline}])
        assert read_all(path, stuff=())[1][0].segments[0].area == area


def test_stencils_equal_pycocotools_masks_and_are_only_as_large_as_their_objects():
    def pasted(stencil):
        window, mask = stencil.over(canvas := np.zeros((48, 64), dtype=bool))
        window |= mask
        return canvas

    random = np.random.default_rng(0)
    for _ in range(200):
        points = random.uniform(-10, 70, 2) + random.normal(0, random.uniform(1, 30), (5, 2))
        (code,) = rle.frPyObjects([points.ravel().tolist()], 48, 64)
        expected = rle.decode(code) > 0
        assert (pasted(trace_polygons([points], (48, 64))) != expected).sum() <= 1  # a rounded tie
        stencil = trace_run_lengths((48, 64), code["counts"].decode(), (48, 64))
        assert np.array_equal(pasted(stencil), expected)
    square, size = np.ravel(rectangle(3000, 2000, 3010, 2010)).tolist(), (4000, 5000)
    counts = rle.frPyObjects([square], *size)[0]["counts"].decode()
    for stencil in (trace_polygons([square], size), trace_run_lengths(size, counts, size)):
        assert stencil.mask.sum() == 100 and stencil.mask.size < 200


def test_a_models_drafts_need_no_stuff_option_and_are_named_until_they_are_edited(tmp_path):
    shapes = [
        {"label": name, "group_id": None, "points": rectangle(*box), "flags": {"stuff": stuff}}
        for name, box, stuff in (("road", (0, 20, 63, 47), True), ("car", (5, 5, 9, 9), False))
    ]
    marks = as_draft({"shapes": shapes})
    write_labelme(tmp_path, name="kept", **marks)
    added = {"label": "dog", "group_id": None, "points": rectangle(20, 5, 29, 9)}
    write_labelme(tmp_path, name="edited", **marks | {"shapes": [*shapes, added]})
    write_labelme(tmp_path / "again", name="edited", **marks)
    write_labelme(tmp_path / "other", name="edited", **marks)
    save_picture(tmp_path / "other" / "edited.jpg", seed=1)
    dataset, truths = read_all(tmp_path)
    assert [category.name for category in dataset.labels.things] == ["car", "dog"]
    assert len(truths) == 3
    assert dataset.notes[0].endswith("still the model's own: 2 (kept.json, other/edited.json)")


@pytest.mark.parametrize("spell", [float, str, bool, lambda flag: f"{flag}.0"])
def test_flags_may_be_written_in_any_way(tmp_path, spell):
    annotations = [
        {"category_id": 1.0, "iscrowd": spell(n), "bbox": "", "segmentation": [outline]}
        for n, outline in enumerate(([0, 0, 9, 0, 9, 9, 0, 9], [20, 0, 25, 0, 25, 5, 20, 5]))
    ]
    categories = [{"id": id, "name": "ab"[id], "isthing": spell(id)} for id in (0, 1)]
    dataset, (truth,) = read_all(write_instances(tmp_path, annotations, categories=categories))
    assert [category.name for category in dataset.labels.things] == ["b"]
    assert [(s.area, s.iscrowd) for s in truth.segments] == [(81, False), (25, True)]


def test_a_damaged_file_is_named_even_if_it_alone_has_the_stuff_class(tmp_path, attempt):
    write_labelme(tmp_path, [{"label": "road", "points": rectangle(0, 0, math.nan, 9)}])
    assert "a.json" in attempt("check", tmp_path, "--stuff", "road").out
    assert "a.json" in attempt("train", tmp_path, "--stuff", "road", "--out", tmp_path / "o").error


def test_check_counts_objects_of_which_nothing_is_left(tmp_path):
    boxes = (5, 5, 9, 9), (0, 0, 20, 20), (100, 100, 120, 120)
    write_labelme(tmp_path, [{"label": "car", "points": rectangle(*box)} for box in boxes])
    assert "outside their picture: 2" in str(check_dataset(str(tmp_path), ReadOptions(stuff=())))
