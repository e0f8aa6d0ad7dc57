"""The output folder: one writer, whole at every moment, and resumed."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist
from PIL import Image

import sunet
from sunet.inference import job
from sunet.io.files import one_writer
from tests.inference.color_model import ColorModel, lawn, listed, predict, write_video

fork = multiprocessing.get_context("fork")


def snapshot(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }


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
