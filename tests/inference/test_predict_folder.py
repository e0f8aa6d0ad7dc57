"""The output folder and its writers, with a model that reads its segments off the colours."""

import csv
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from fractions import Fraction
from itertools import count
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools.coco import COCO

import sunet
from sunet.data.records import ReadOptions
from sunet.inference import job
from sunet.inference.batch import predict_files
from sunet.inference.writers import WRITERS
from sunet.io.drafts import is_draft
from sunet.io.files import one_writer
from sunet.io.video import VideoReader, VideoWriter
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.outlines import trace_polygons
from sunet.structures.segments import Meaning, Panoptic
from sunet.visualization import overlay
from tests.data.layouts import write_labelme
from tests.support import described, load_ids, read_all

LABELS = LabelSpace([Category.named(0, "=1+1", True), Category.named(4, "grass", False)])
ALL = tuple(WRITERS)
fork = multiprocessing.get_context("fork")


class ColorModel:
    """Green is grass, and each red piece is an object, but the last two are pieces of one."""

    labels, batch_size = LABELS, 1

    def __init__(self, weights="a"):
        self.identity = {"weights": weights}

    def prepare(self, picture, video):
        return picture

    def segment(self, pictures):
        return list(map(self._segment, pictures))

    def _segment(self, picture):
        pieces, ids = cv2.connectedComponents((picture[..., 0] > 128).astype(np.uint8))
        ids = np.where(picture[..., 1] > 128, pieces, ids.clip(max=max(pieces - 2, 1)))
        meanings = {
            id: Meaning(LABELS.things[0], score=0.75) for id in np.unique(ids).tolist() if id
        }
        meanings |= {pieces: Meaning(LABELS.stuff[0])} if pieces in meanings else {}
        return Panoptic(ids.astype(np.int32), meanings, confidence=round(picture.mean() / 255, 3))


def predict(inputs, out, save=ALL, model=None):
    predictor = SimpleNamespace(model=model or ColorModel(), labels=LABELS)
    return predict_files(predictor, [str(inputs)], out, ReadOptions(known=LABELS), save)


def lawn(shift=0):
    """On grass: a ring, an object in two pieces, and a black patch."""
    picture = np.full((61, 121, 3), (0, 255, 0), np.uint8)
    cv2.circle(picture, (25 + shift, 26), 15, (255, 0, 0), 10)
    picture[35:55, 70:85] = picture[35:55, 95:110] = 255, 0, 0
    picture[5:20, 80:100] = 0
    return picture


def write_video(path, frames):
    with closing(VideoWriter(path, 10)) as video:
        for shift in range(frames):
            video.add(lawn(shift))
    return path


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for shift, name in enumerate(("a.png", "é b.png")):
        Image.fromarray(lawn(shift)).save(folder / name)
    return folder


@pytest.fixture
def mixed(photos):
    """Six pictures: two photos, two pages and two frames."""
    first, second = (Image.fromarray(lawn(shift)) for shift in (5, 6))
    first.save(photos / "stack.tif", save_all=True, append_images=[second])
    write_video(photos / "clip.mp4", 2)
    return photos


def snapshot(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


def listed(out):
    """The names in panoptic.json, after checking that the PNGs agree with it."""
    annotations = json.loads((out / "panoptic.json").read_text())["annotations"]
    for annotation in annotations:
        ids = load_ids(out / "panoptic" / annotation["file_name"])
        boxes = {id: cv2.boundingRect(np.uint8(ids == id)) for id in np.unique(ids) if id}
        assert boxes == {s["id"]: tuple(s["bbox"]) for s in annotation["segments_info"]}
    return [annotation["image_id"] for annotation in annotations]


def predict_until_killed(inputs, out, moment, number):
    """In another process, which gets a signal at its `moment`-th change to the disk."""

    def child():
        changes = count()

        def watch(event, _):
            if event in ("os.rename", "os.remove") and next(changes) == moment:
                os.kill(os.getpid(), number)

        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # as the command does
        sys.addaudithook(watch)
        job.LISTING_SHARE = 1
        predict(inputs, out)

    (process := fork.Process(target=child, daemon=True)).start()
    process.join(60)
    assert process.exitcode in (0, 143, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.parametrize("over_an_earlier_run", [False, True])
def test_a_killed_run_is_whole_and_continues_to_the_same_end(mixed, tmp_path, over_an_earlier_run):
    if over_an_earlier_run:
        predict(mixed, tmp_path / "earlier")
        Image.fromarray(lawn(9)).save(mixed / "a.png")
        write_video(mixed / "clip.mp4", 1)
    total = predict(mixed, tmp_path / "undisturbed").labelled
    killed, repeated = 0, []
    for moment in random.Random(0).sample(range(60 if over_an_earlier_run else 150), 8):
        out = tmp_path / str(moment)
        if over_an_earlier_run:
            shutil.copytree(tmp_path / "earlier", out)
        killed += predict_until_killed(
            mixed, out, moment, (signal.SIGKILL, signal.SIGTERM)[moment % 3 == 0]
        )
        if (out / "panoptic.json").exists():
            listed(out)
        finished = {f: f.stat().st_mtime_ns for f in out.glob(".sunet/pictures/**/*.json")}
        tally = predict(mixed, out)
        assert snapshot(out) == snapshot(tmp_path / "undisturbed") and sum(tally) == total
        repeated += [
            f for f, time in finished.items() if not f.exists() or f.stat().st_mtime_ns != time
        ]
    assert killed == 8
    assert {f.stem for f in repeated} <= (
        {"a", "clip", "000000", "000001"} if over_an_earlier_run else set()
    )


def test_only_new_changed_and_lost_pictures_are_done_again(mixed, tmp_path):
    out = tmp_path / "out"
    assert predict(mixed, out) == (6, 0)
    (mixed / "a.png").touch()
    assert predict(mixed, out) == (0, 6)
    Image.fromarray(lawn(9)).save(mixed / "a.png")
    (out / "panoptic" / "é b.png").unlink()
    write_video(mixed / "clip.mp4", 1)
    assert predict(mixed, out) == (3, 2)
    assert listed(out) == ["a", "clip/000000", "stack/000000", "stack/000001", "é b"]
    predict(mixed, tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh")


def test_a_folder_records_its_model_and_never_mixes_two(photos, tmp_path):
    predict(photos, out := tmp_path / "out")
    before = snapshot(out)
    with pytest.raises(sunet.InputError, match="another model"):
        predict(photos / "a.png", out, model=ColorModel("b"))
    assert snapshot(out) == before
    assert predict(photos, out, model=ColorModel("b")) == (2, 0)
    assert json.loads((out / "panoptic.json").read_text())["info"]["model"] == {"weights": "b"}


def test_a_folder_of_the_first_release_is_kept_or_replaced_whole(photos, tmp_path):
    predict(photos, out := tmp_path / "out", ("panoptic", "overlay"))
    expected, listing = snapshot(out), out / "panoptic.json"
    shutil.rmtree(out / ".sunet")
    listing.write_text(listing.read_text().replace(', "model": {"weights": "a"}', ""))
    with pytest.raises(sunet.InputError, match="does not record"):
        predict(photos / "a.png", out, ("panoptic",))
    assert listed(out) == ["a", "é b"] and sunet.score(listing, out)["PQ"] == 100
    assert predict(photos, out, ("panoptic",)) == (2, 0) and snapshot(out) == expected


def test_awkward_names_are_written(photos, tmp_path):
    for name in ("é" * 124 + "1.png", "é" * 124 + "2.png", os.fsdecode(b"caf\xe9.png"), "a.b.png"):
        shutil.copy(photos / "a.png", photos / name)
    assert predict(photos, tmp_path / "out") == (6, 0) and len(listed(tmp_path / "out")) == 6


def test_listings_are_rewritten_ever_more_rarely_as_they_grow(photos, tmp_path, monkeypatch):
    """On a clock by which a picture takes a second, and listing a hundred takes one more."""
    clock = SimpleNamespace(pictures=0, listed=0)
    clock.monotonic = lambda: clock.pictures + clock.listed / 100
    monkeypatch.setattr(job, "time", clock)
    folder = job.PredictionFolder
    monkeypatch.setattr(folder, "add", lambda *_: setattr(clock, "pictures", clock.pictures + 1))
    monkeypatch.setattr(
        folder, "publish", lambda _: setattr(clock, "listed", clock.listed + clock.pictures)
    )
    for n in range(298):
        os.link(photos / "a.png", photos / f"{n}.png")
    predict(photos, tmp_path / "out")
    assert clock.pictures == 300 and 2 * 300 < clock.listed < 10 * 300


def test_a_second_writer_is_refused_at_its_start(photos, tmp_path):
    with one_writer(tmp_path / "out"), pytest.raises(sunet.InputError, match="another run"):
        predict(photos, tmp_path / "out")
    assert not any(snapshot(tmp_path / "out").values())


def test_a_full_disk_keeps_the_finished_pictures(photos, tmp_path, monkeypatch):
    def fail_on_the_second(picture, *_):
        if np.array_equal(picture, lawn(1)):
            raise OSError(28, "No space left on device")
        return picture.copy()

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("sunet.inference.writers.overlay.draw_overlay", fail_on_the_second)
        predict(photos, tmp_path / "out")
    assert listed(tmp_path / "out") == ["a"] and predict(photos, tmp_path / "out") == (1, 1)


def test_two_processes_and_batches_write_exactly_what_one_does(mixed, tmp_path):
    def child(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=rank, world_size=2)
        with pytest.raises(sunet.InputError, match="1 of 5"):
            predict(mixed, tmp_path / "two")

    (mixed / "b.jpg").write_text("no picture")
    batched = ColorModel()
    batched.batch_size = 3
    for out, model in {"one": None, "batches": batched}.items():
        with pytest.raises(sunet.InputError, match="1 of 5"):
            predict(mixed, tmp_path / out, model=model)
    processes = [fork.Process(target=child, args=(rank,), daemon=True) for rank in range(2)]
    for process in processes:
        process.start()
    assert [process.join(60) or process.exitcode for process in processes] == [0, 0]
    assert (
        snapshot(tmp_path / "one") == snapshot(tmp_path / "two") == snapshot(tmp_path / "batches")
    )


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


def encode(path, times, codec="mpeg4", audio_seconds=0, degrees=0):
    """Noise at the given tenths of a second."""
    with av.open(path, "w") as container:
        video = container.add_stream(codec, 10, width=64, height=48)
        video.set_display_rotation(degrees)
        audio = audio_seconds and container.add_stream("aac", 8000, layout="mono")
        for time in times:
            noise = np.random.default_rng(time).integers(256, size=(48, 64, 3), dtype=np.uint8)
            frame = av.VideoFrame.from_ndarray(noise)
            frame.pts, frame.time_base = time, Fraction(1, 10)
            container.mux(video.encode(frame))
        container.mux(video.encode())
        if audio:
            silence = np.zeros((1, 8000 * audio_seconds), np.float32)
            sound = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            sound.sample_rate, sound.pts = 8000, 0
            container.mux([*audio.encode(sound), *audio.encode()])
    return path


def test_a_video_with_uneven_frames_and_longer_audio_is_whole_and_keeps_its_times(tmp_path):
    clip = encode(tmp_path / "clip.mkv", [0, 1, 7, 8, 20], audio_seconds=9)
    assert predict(clip, tmp_path / "out", ("overlay",)) == (5, 0)
    with av.open(tmp_path / "out" / "overlays" / "clip.mp4") as drawn:
        assert drawn.streams.video[0].codec.name == "vp9" and drawn.duration == 2.1e6
        assert [frame.time for frame in drawn.decode()] == pytest.approx([0, 0.1, 0.7, 0.8, 2])


@pytest.mark.parametrize("suffix", [".avi", ".mkv"])
def test_a_video_cut_by_a_twelfth_is_reported_on_every_run(tmp_path, suffix):
    content = (clip := encode(tmp_path / f"clip{suffix}", range(24))).read_bytes()
    clip.write_bytes(content[: len(content) * 11 // 12])
    for _ in range(2):
        with pytest.raises(sunet.InputError, match="1 of 1"):
            predict(clip, tmp_path / "out", ("panoptic", "overlay"))
    frames = len(list(VideoReader(tmp_path / "out" / "overlays" / "clip.mp4")))
    assert 15 < frames == len(listed(tmp_path / "out")) < 24


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")
def test_a_video_cut_without_encoding_is_whole(tmp_path):
    clip, cut = encode(tmp_path / "clip.mp4", range(30), "libx264"), tmp_path / "cut.mp4"
    subprocess.run(
        ["ffmpeg", "-v", "error", "-ss", "2.5", "-i", clip, "-c", "copy", cut], check=True
    )
    whole, kept = ([frame.pixels() for frame in VideoReader(path)] for path in (clip, cut))
    assert VideoReader(cut).length > 5 and np.array_equal(kept, whole[25:])


def test_a_phones_video_is_turned_as_a_player_turns_it(tmp_path):
    (plain,), (turned,) = (
        VideoReader(encode(tmp_path / f"{d}.mp4", [0], degrees=d)) for d in (0, 90)
    )
    assert np.array_equal(turned.pixels(), np.rot90(plain.pixels()))
