"""How each command's cost grows with its job: at a usual size, and at ten times that."""

import contextlib
import io
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from detectron2.utils.events import EventStorage

import sunet
from benchmarks.harness import Setup, isolated, peak_megabytes, seconds, show
from benchmarks.labels import repeat_coco
from benchmarks.training import our_step
from sunet.cli import main
from sunet.inference.folder import PredictionFolder
from sunet.inference.writers import WRITERS
from sunet.inference.writers.base import Labelled
from sunet.io.pictures import read_picture, write_picture
from sunet.structures.labels import Category, LabelSpace
from sunet.structures.segments import Meaning, Panoptic

Job = Callable[[int, Setup, Path], Callable[[], Any]]  # It prepares the work, and returns it.
LABELS = LabelSpace([Category.named(1, "cell", isthing=True)])
SPACING = 20  # pixels between the centres of generated objects


def run(setup: Setup) -> None:
    jobs: dict[str, tuple[int, Job]] = {
        "check, COCO images": (100, _check_images),
        "score with its report, images": (100, _score),
        "a training step, objects in its crop": (200, _step),
        "predict, megapixels in tiles": (10, _tiles),
    }
    rows = [
        _row(name, usual, isolated(_time, job, usual, setup)) for name, (usual, job) in jobs.items()
    ]
    for name, times in isolated(_time_formats, setup).items():
        rows.append(_row(name, 200, times))
    show("Growth with the size of the job", rows)


def _row(name: str, usual: int, measured: list[tuple[float, float]]) -> dict[str, Any]:
    (small, _), (large, memory) = measured
    times = {"seconds": f"{small:.2f}", "at ten times": f"{large:.2f}"}
    return {"": name, "usual size": usual, **times, "peak MB": f"{memory:.0f}"}


def _time(job: Job, usual: int, setup: Setup) -> list[tuple[float, float]]:
    folders = {size: setup.scratch / f"{job.__name__}{size}" for size in (usual, 10 * usual)}
    return [(seconds(job(size, setup, out)), peak_megabytes()) for size, out in folders.items()]


def _command(*arguments: Any) -> Callable[[], None]:
    def work() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            main([str(argument) for argument in arguments])

    return work


def _check_images(size: int, setup: Setup, out: Path) -> Callable[[], None]:
    truth, _ = repeat_coco(setup, size)
    return _command("check", truth, "--images", setup.data / "coco" / "train2017")


def _score(size: int, setup: Setup, out: Path) -> Callable[[], None]:
    return _command("score", *repeat_coco(setup, size), "--out", out)


def _tiles(megapixels: int, setup: Setup, out: Path) -> Callable[[], None]:
    """A square mosaic of KITTI's pictures, through the first of the checkpoints."""
    files = sorted((setup.data / "kitti" / "val" / "image_2").iterdir())
    strip = np.vstack([read_picture(file)[:370, :1224] for file in files])
    side = round(1000 * math.sqrt(megapixels))
    columns = [np.roll(strip, 1110 * n, axis=0)[:side] for n in range(side // 1224 + 1)]
    write_picture(out / "mosaic.jpg", np.hstack(columns)[:, :side])
    return _command("predict", setup.checkpoints[0], out / "mosaic.jpg", "--out", out / "out")


def _step(objects: int, setup: Setup, out: Path) -> Callable[[], None]:
    """One picture of the crop's size, whose objects are the closer the more they are."""
    _write(_crowd(objects, 474), out, "panoptic")
    settings = {"INPUT.MIN_SIZE_TRAIN": (474, 474), "SOLVER.IMS_PER_BATCH": 1}
    settings |= {"DATASETS.TRAIN": out / "panoptic.json", "OUTPUT_DIR": out / "run"}
    step = our_step(sunet.get_config("sunet_finetune", settings | {"SUNET.FIT_IMAGES": 0}))
    EventStorage().__enter__()
    step()
    return step


def _time_formats(setup: Setup) -> dict[str, list[tuple[float, float]]]:
    """Each kind of output is written, and read back, with 200 and 2,000 objects of one size."""
    times: dict[str, list[tuple[float, float]]] = {}
    read_back = {
        "panoptic": "panoptic.json",
        "coco": "instances.json",
        "labelme": "labelme",
        "yolo": "yolo",
    }
    for objects in (200, 2000):
        item = _crowd(objects, SPACING * math.ceil(math.sqrt(objects)))
        for kind in WRITERS:
            out = setup.scratch / f"{kind}{objects}"
            work = {f"--save {kind}, objects": lambda: _write(item, out, kind)}  # noqa: B023
            if kind in read_back:
                work[f"check, {kind}, objects"] = _command("check", out / read_back[kind])
            for name, function in work.items():
                times.setdefault(name, []).append((seconds(function), peak_megabytes()))
    return times


def _crowd(objects: int, side: int) -> Labelled:
    ids, across = np.zeros((side, side), np.int32), math.ceil(math.sqrt(objects))
    for n in range(objects):
        centre = [round((position + 0.5) * side / across) for position in divmod(n, across)]
        cv2.circle(ids, centre, round(0.35 * side / across), n + 1, thickness=-1)
    panoptic = Panoptic(
        ids, dict.fromkeys(range(1, objects + 1), Meaning(LABELS.things[0], score=1.0))
    )
    return Labelled(
        panoptic, np.dstack([(ids > 0).astype(np.uint8) * 200] * 3), "crowd", 1, "crowd.png"
    )


def _write(item: Labelled, out: Path, kind: str) -> None:
    if kind == "panoptic":  # The other kinds that can be read back bring their pictures.
        write_picture(out / "images" / "crowd.png", item.picture)
    folder = PredictionFolder(out, LABELS, {}, [kind])
    folder.add(item, "crowd", "")
    folder.publish()
