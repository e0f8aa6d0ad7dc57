import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from cityscapesscripts.preparation.createPanopticImgs import convert2panoptic
from PIL import Image

import sunet
from sunet.io.naming import unique_names
from tests.data.layouts import put
from tests.support import load_ids, official_pq, read_all, save_picture, write_panoptic


def image_ids(out):
    return sorted(
        a["image_id"] for a in json.loads((out / "panoptic.json").read_text())["annotations"]
    )


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_official_evaluator_score_and_eval_agree(checkpoint, scenes, tmp_path, run):
    convert2panoptic(str(scenes / "gtFine"), str(tmp_path), setNames=["val"])
    run("predict", checkpoint, scenes, "--out", tmp_path)
    run("eval", checkpoint, scenes, "--out", tmp_path)
    official = official_pq(
        tmp_path / "cityscapes_panoptic_val.json", tmp_path / "panoptic.json", tmp_path
    )
    scored = json.loads(run("score", scenes, tmp_path / "panoptic.json", "--json").out)
    assert scored["PQ"] == pytest.approx(100 * official["All"]["pq"], abs=1e-9)
    assert scored == json.loads((tmp_path / "report.json").read_text())["panoptic_seg"]


def test_unlabelled_test_splits_keep_their_ids(checkpoint, scenes, tmp_path, run):
    shutil.copytree(scenes / "leftImg8bit" / "val", tmp_path / "leftImg8bit" / "test")
    run("predict", checkpoint, tmp_path / "leftImg8bit" / "test", "--out", tmp_path / "cityscapes")
    assert image_ids(tmp_path / "cityscapes") == [f"synthetic_000323_00000{n}" for n in range(4)]
    listing = write_panoptic(tmp_path / "coco", edit=lambda content: content.pop("annotations"))
    run("predict", checkpoint, listing, "--out", tmp_path / "out")
    assert image_ids(tmp_path / "out") == [0, 1, 2]


def test_a_file_with_no_labels_does_not_narrow_the_classes(checkpoint, scene, tmp_path, run):
    image = {"id": 5, "file_name": scene.name, "height": 128, "width": 256}
    content = {"images": [image], "categories": [{"id": 7, "name": "car"}]}
    (listing := tmp_path / "image_info_test.json").write_text(json.dumps(content))
    run("predict", checkpoint, listing, "--images", scene.parent, "--out", tmp_path / "out")
    (predicted,) = read_all(tmp_path / "out" / "panoptic.json")[1]
    found = {segment.name: segment.category for segment in predicted.segments}
    assert (found["car"], found["sky"]) == (7, 23) and "road" in found


@pytest.mark.parametrize("shape", [{"bbox": [0, 0, 5, 5]}, {"segmentation": [[0, 0, 9, 0, 9, 9]]}])
def test_a_json_beside_photos_hides_none_of_them(checkpoint, tmp_path, run, shape):
    for name in "abc":
        save_picture(tmp_path / "in" / f"{name}.jpg")
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, **shape}],
        "categories": [{"id": 1, "name": "car"}],
    }
    (tmp_path / "in" / "annotations.json").write_text(json.dumps(content))
    run("predict", checkpoint, tmp_path / "in", "--out", tmp_path / "out")
    assert image_ids(tmp_path / "out") == ["a", "b", "c"]
    assert len(read_all(tmp_path / "out" / "panoptic.json")[0].labels) == 19


def test_photos_are_labelled_the_way_round_that_their_labels_lie(checkpoint, scene, tmp_path, run):
    exif = Image.Exif()
    exif[274] = 3
    (tmp_path / "set" / "images").mkdir(parents=True)
    Image.open(scene).save(photo := tmp_path / "set" / "images" / "a.png", exif=exif)
    content = {
        "images": [{"id": 7, "file_name": "a.png"}],
        "annotations": [{"image_id": 7, "category_id": 1, "segmentation": [[0, 0, 9, 0, 9, 9]]}],
        "categories": [{"id": 1, "name": "sky"}],
    }
    (tmp_path / "set" / "annotations.json").write_text(json.dumps(content))
    run("predict", checkpoint, tmp_path / "set", "--exif", "ignore", "--out", tmp_path / "whole")
    assert image_ids(tmp_path / "whole") == [7]

    out, upright = tmp_path / "out", sunet.Predictor(checkpoint)(scene).ids
    for flags in ((), ("--exif", "ignore")):
        run("predict", checkpoint, photo, "--save", "panoptic,coco", "--out", out, *flags)
        run("check", out)
        assert np.array_equal(load_ids(out / "panoptic" / "a.png"), upright) == bool(flags)
        assert (274 in Image.open(out / "images" / "a.png").getexif()) != bool(flags)


def test_a_prediction_of_all_splits_is_scored_on_the_validation_split(
    checkpoint, scene, tmp_path, run
):
    root = tmp_path / "set"
    save_picture(root / "train" / "images" / "0.png")
    put(root / "valid" / "images" / "0.png", Image.open(scene))
    for split in ("train", "valid"):
        put(root / split / "labels" / "0.txt", "0 0 0 1 0 1 0.1")
    put(root / "data.yaml", "train: train\nval: valid\nnames: [car]")
    run("predict", checkpoint, root, "--out", tmp_path / "out")
    assert sunet.score(root, tmp_path / "out")["PQ"] == 0  # The other picture has another size.


def test_a_data_set_of_other_classes_is_labelled_in_the_models(checkpoint, tmp_path, run):
    def rename(content):
        for category, name in zip(content["categories"], ("cow", "grass", "barn")):
            category["name"] = name

    run("predict", checkpoint, write_panoptic(tmp_path, 1, rename), "--out", tmp_path / "out")
    dataset, (predicted,) = read_all(tmp_path / "out" / "panoptic.json")
    assert len(dataset.labels) == 19 and predicted.segments


def test_a_picture_too_wide_for_a_jpeg_is_done(checkpoint, tmp_path, run):
    save_picture(tmp_path / "strip.png", 8, 76800)
    run("predict", checkpoint, tmp_path / "strip.png", "--out", tmp_path / "out")
    for folder in ("panoptic", "overlays"):
        assert Image.open(tmp_path / "out" / folder / "strip.png").size == (76800, 8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA may have started already")
@pytest.mark.parametrize("cause", ["The NVIDIA driver is too old", "CUDA error: out of memory"])
def test_a_gpu_that_cannot_be_used_is_named_with_the_cause(checkpoint, monkeypatch, cause):
    def initialise():
        raise RuntimeError(cause)

    monkeypatch.setattr("torch.cuda._lazy_init", initialise)
    with pytest.raises(sunet.InputError, match=cause):
        sunet.Predictor(checkpoint, ["MODEL.DEVICE", "cuda"])


def test_files_folders_and_globs(checkpoint, scene, tmp_path, run):
    photos, out = tmp_path / "photos [1]", tmp_path / "out"
    for name in ("a/x.jpg", "b/x.jpg", "b/x.PNG", "é.v2.jpg", "._junk.jpg"):
        save_picture(photos / name)
    (photos / "notes.txt").write_text("not a picture")
    save_picture(tmp_path / "more" / "y.jpg")
    run(
        "predict",
        checkpoint,
        photos,
        photos / "a" / "x.jpg",
        tmp_path / "more" / "*.jpg",
        scene,
        "--out",
        out,
    )
    assert len(set(image_ids(out))) == 6 and {"é.v2", "y", scene.stem} <= set(image_ids(out))
    assert len(list(out.glob("panoptic/**/*.png"))) == len(list(out.glob("overlays/**/*.jpg"))) == 6
    assert np.array_equal(
        load_ids(out / "panoptic" / scene.name), sunet.Predictor(checkpoint)(scene).ids
    )


def test_names_never_clash_or_leave_the_folder(tmp_path):
    paths = [
        tmp_path / name for name in ("a/x.jpg", "a/X.png", "a/x_jpg.jpg", "b/y.jpg", "b/z.jpg")
    ]
    names = unique_names(paths, ["x", "X", "a/x_jpg", "../y", "/etc/z"])
    assert len({name.casefold() for name in names}) == 5 and names[3:] == ["y", "z"]


def test_unreadable_files_are_reported_and_the_rest_are_done(checkpoint, tmp_path, attempt):
    save_picture(tmp_path / "in" / "good.jpg")
    for name in ("bad.jpg", "bad_clip.mp4"):
        (tmp_path / "in" / name).write_text("no picture")
    Image.new("1", (20_000, 10_000)).save(tmp_path / "in" / "huge.png")
    result = attempt(
        "predict", checkpoint, tmp_path / "in", tmp_path / "absent.png", "--out", tmp_path / "out"
    )
    assert "4 of 5" in result.error and image_ids(tmp_path / "out") == ["good"]
    assert all(
        name in result.err
        for name in ("bad.jpg", "bad_clip.mp4", "absent.png", "huge.png: over the limit")
    )


def test_inputs_and_other_peoples_files_are_never_overwritten(checkpoint, tmp_path, attempt):
    save_picture(tmp_path / "a" / "panoptic" / "x.png")
    save_picture(tmp_path / "b" / "x.jpg")
    (tmp_path / "b" / "panoptic.json").write_text('{"annotations": []}')
    before = snapshot(tmp_path)
    for source, out in (("a/panoptic", "a"), ("b/x.jpg", "a"), ("b/x.jpg", "b")):
        assert attempt("predict", checkpoint, tmp_path / source, "--out", tmp_path / out).error
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("out", ["", "results"])
def test_a_second_run_does_not_read_the_firsts_outputs(checkpoint, tmp_path, run, out):
    save_picture(tmp_path / "x.jpg")
    for folder in (out, out, "elsewhere"):
        run("predict", checkpoint, tmp_path, "--out", tmp_path / folder)
        assert image_ids(tmp_path / folder) == ["x"]


def test_a_video_gives_a_video(checkpoint, scenes, tmp_path, run):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (256, 128)
    )
    for path in sorted((scenes / "leftImg8bit" / "val").rglob("*.png")):
        writer.write(cv2.imread(str(path)))
    writer.release()
    run("predict", checkpoint, tmp_path / "clip.avi", "--out", tmp_path / "out")
    video = cv2.VideoCapture(str(tmp_path / "out" / "overlays" / "clip.mp4"))
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (4, 12)
    assert image_ids(tmp_path / "out") == [f"clip/00000{n}" for n in range(4)]
    first = json.loads((tmp_path / "out" / "panoptic.json").read_text())["annotations"][0]
    assert {7, 23} <= {segment["category_id"] for segment in first["segments_info"]}


def test_a_later_run_keeps_earlier_predictions(checkpoint, tmp_path, run, attempt):
    out = tmp_path / "out"
    for name in ("a", "b", "a"):
        run("predict", checkpoint, save_picture(tmp_path / f"{name}.jpg"), "--out", out)
    assert attempt("predict", checkpoint, tmp_path / "typo.jpg", "--out", out).error
    assert (
        "other classes"
        in attempt("predict", checkpoint, write_panoptic(tmp_path / "set"), "--out", out).error
    )
    assert image_ids(out) == ["a", "b"]


def test_a_folder_that_only_resembles_a_data_set_is_done_whole(checkpoint, tmp_path, run):
    for name in ("val/img/a.jpg", "cls/b.gif", "instance/c.png"):
        save_picture(tmp_path / "in" / name)
    run("predict", checkpoint, tmp_path / "in", "--out", tmp_path / "out")
    assert image_ids(tmp_path / "out") == ["a", "b", "c"]
