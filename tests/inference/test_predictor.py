import gc
import io
import json
import multiprocessing
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import asdict

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import sunet
from sunet.demo.scenes import write_scenes
from sunet.io.pictures import read_header, read_picture
from sunet.io.video import VideoWriter
from tests.support import read_all, save_picture, write_panoptic


@pytest.fixture(scope="module")
def predictor(checkpoint):
    return sunet.Predictor(checkpoint)


def test_results_describe_their_ids(predictor, scene):
    result = predictor(scene)
    assert result.ids.shape == (128, 256)
    assert {"car", "road", "sky"} <= {segment.name for segment in result.segments}
    for segment in result.segments:
        rows, columns = np.nonzero(result.ids == segment.id)
        assert segment.area == len(rows)
        assert segment.box == (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
        assert (segment.category == 26) == (segment.name == "car")
        assert (segment.score is not None) == segment.isthing
        assert np.array_equal(segment.mask, result.ids == segment.id)
        drawn = np.zeros(result.ids.shape, np.uint8)
        for polygon in segment.polygons:
            cv2.fillPoly(drawn, [np.array(polygon)], 1)
        assert np.array_equal(drawn, segment.mask)
    assert json.dumps([asdict(segment) for segment in result.segments])
    assert np.array_equal(Image.open(io.BytesIO(result._repr_png_())), result.draw())


def test_every_form_of_input_gives_the_same(predictor, scene):
    image, expected = Image.open(scene), predictor(scene).ids
    many = predictor([str(scene), image, np.asarray(image), np.asarray(image.convert("RGBA"))])
    many += predictor(np.stack([np.asarray(image)] * 2)) + predictor(path for path in [scene])
    assert len(many) == 7 and all(np.array_equal(result.ids, expected) for result in many)
    for wrong in (
        np.zeros((8,), np.uint8),
        torch.zeros(3, 8, 8),
        "absent.jpg",
    ):
        with pytest.raises(sunet.InputError):
            predictor(wrong)


@pytest.mark.parametrize("size", [(1, 1), (1, 6000), (700, 2)])
def test_extreme_shapes(predictor, size):
    assert predictor(np.zeros((*size, 3), np.uint8)).draw().size == size[::-1]


def test_pictures_are_read_as_a_viewer_shows_them(scene, tmp_path):
    image = Image.open(scene)
    grey, exif = np.asarray(image.convert("L")), Image.Exif()
    exif[0x0112] = 6
    see_through = image.convert("RGBA")
    see_through.paste((9, 9, 9, 0), (0, 0, 50, 50))
    on_white = image.copy()
    on_white.paste("white", (0, 0, 50, 50))
    cases = {
        "grey.png": (image.convert("L"), {}, image.convert("L")),
        "deep.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, image.convert("L")),
        "palette.png": (image.quantize(), {}, image.quantize()),
        "alpha.png": (see_through, {}, on_white),
        "float.tif": (Image.fromarray(grey.astype(np.float32) / 255), {}, image.convert("L")),
        "turned.tif": (image.rotate(90, expand=True), {"exif": exif}, image),
        "cmyk.tif": (image.convert("CMYK"), {}, image),
        "turned.png": (image.rotate(90, expand=True), {"exif": exif}, image),
    }
    for name, (stored, options, shown) in cases.items():
        stored.save(tmp_path / name, **options)
        assert np.array_equal(read_picture(tmp_path / name), shown.convert("RGB")), name
        assert read_header(tmp_path / name).size == (128, 256)
    image.save(tmp_path / "phone.jpg", exif=exif)
    assert np.array_equal(
        read_picture(tmp_path / "phone.jpg"),
        ImageOps.exif_transpose(Image.open(tmp_path / "phone.jpg")),
    )


def test_a_large_picture_is_scaled_for_the_network_and_labelled_at_full_size(predictor, scene):
    small, large = (
        predictor(scene),
        predictor(Image.open(scene).resize((2560, 1280), Image.BICUBIC)),
    )
    classes = [
        r.panoptic.paint({s.id: s.category for s in r.segments}, 0, int) for r in (small, large)
    ]
    assert (
        large.ids.shape == (1280, 2560) and (classes[0] == classes[1][5::10, 5::10]).mean() > 0.95
    )


def test_a_result_draws_and_saves_itself(predictor, scene, tmp_path):
    result = predictor(scene)
    result.save(tmp_path / "overlay.png")
    assert np.array_equal(Image.open(tmp_path / "overlay.png"), result.draw())
    result.save(tmp_path / "folder")
    (saved,) = read_all(next((tmp_path / "folder").glob("*.json")))[1]
    assert np.array_equal(saved.ids, result.ids) and saved.segments == result.segments
    with pytest.raises(sunet.InputError, match="picture itself"):
        result.save(scene)


def test_results_saved_into_one_place_all_survive(predictor, scene, tmp_path):
    array, namesake = np.asarray(Image.open(scene)), save_picture(tmp_path / "b" / scene.name)
    for result in predictor([array, array, array[::-1], scene, namesake, scene]):
        result.save(tmp_path / "folder")
        result.save(tmp_path / "all.json")
    assert (
        len(list(tmp_path.glob("folder/*.json"))) == len(list(tmp_path.glob("folder/*.jpg"))) == 5
    )
    assert len(read_all(tmp_path / "all.json")[1]) == 4  # one JSON lists a picture once


def test_conf_sets_the_score_threshold(checkpoint, predictor, scene, tmp_path):
    usual = predictor(scene)
    scores = sorted(segment.score for segment in usual.segments if segment.isthing)
    strict = sunet.Predictor(checkpoint, conf=(scores[0] + scores[1]) / 2)
    assert sorted(s.score for s in strict(scene).segments if s.isthing) == scores[1:]
    with pytest.raises(sunet.InputError, match="from 0 to 1"):
        sunet.Predictor(checkpoint, conf=50)
    usual.save(tmp_path / "labels.json")
    with pytest.raises(sunet.InputError, match="another model"):
        strict(usual.picture[::-1]).save(tmp_path / "labels.json")


def test_folders_videos_and_pages_give_lists(predictor, scene, tmp_path):
    image = Image.open(scene)
    image.save(tmp_path / "stack.tif", save_all=True, append_images=[image.rotate(180)])
    with closing(VideoWriter(tmp_path / "clip.mp4", 5)) as video:
        video.add(np.asarray(image))
    (frame,), pages = predictor(tmp_path / "clip.mp4"), predictor(tmp_path / "stack.tif")
    assert {"road", "sky"} <= {segment.name for segment in frame.segments}
    assert np.array_equal(pages[1].picture, image.rotate(180))
    found = [(result.source.name, result.frame) for result in predictor(tmp_path)]
    assert found == [("clip.mp4", 0), ("stack.tif", 0), ("stack.tif", 1)]


def test_a_first_prediction_is_silent(checkpoint, scene):
    code = "import sys, sunet; sunet.Predictor(sys.argv[1])(sys.argv[2])"
    done = subprocess.run([sys.executable, "-c", code, checkpoint, scene], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def scores(run, checkpoint, data, out, *options):
    run("eval", checkpoint, data, "--out", out, *options)
    report = json.loads((out / "report.json").read_text())
    return {task: report[task] for task in ("panoptic_seg", "segm", "sem_seg")}


@pytest.mark.parametrize("fusion", ["PanopticHead", "AdaptiveFusion"])
def test_augmentation(checkpoint, scenes, tmp_path, run, fusion):
    model = (run, checkpoint, scenes, tmp_path, "--set", "SUNET.FUSION.NAME", fusion)
    plain = scores(*model)
    for sizes in (("SUNET.INPUT.TTA_SCALES", "[1.0]"), ("TEST.AUG.MIN_SIZES", "(128,)")):
        assert scores(*model, "--tta", "--set", "TEST.AUG.FLIP", "False", "--set", *sizes) == plain
    augmented = scores(*model, "--tta")
    assert augmented != plain and augmented["panoptic_seg"]["PQ"] > plain["panoptic_seg"]["PQ"] - 8


def test_classes_that_a_data_set_lacks_are_never_predicted(predictor, scene, tmp_path):
    dataset, _ = read_all(write_panoptic(tmp_path))
    found = {(s.name, s.category) for s in predictor.adapted_to(dataset)(scene).segments}
    assert found == {("car", 3), ("road", 7), ("sky", 9)}


def test_many_evaluations_leave_nothing_behind(checkpoint, tmp_path, run):
    write_scenes(tmp_path, "val", 1)

    def leftovers(evaluations):
        for _ in range(evaluations):
            run("eval", checkpoint, tmp_path, "--set", "DATALOADER.NUM_WORKERS", 1)
        gc.collect()
        tensors = sum(type(item) in (torch.Tensor, torch.nn.Parameter) for item in gc.get_objects())
        threads = [t for t in threading.enumerate() if "QueueFeeder" not in t.name]
        return tensors, len(threads), len(multiprocessing.active_children())

    assert leftovers(1) == leftovers(4)
