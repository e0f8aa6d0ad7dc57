"""Whole commands against the bare `Predictor`."""

import contextlib
from dataclasses import replace

import cv2

import sunet
from benchmarks.harness import Setup, isolated, seconds, show
from sunet.data.catalog import open_dataset
from sunet.data.records import ReadOptions, read_record_picture
from sunet.engine.evaluation import evaluate_all
from sunet.inference.batch import predict_files
from sunet.inference.writers import WRITERS
from sunet.io.video import VideoWriter

IMAGES = 16


def run(setup: Setup) -> None:
    times = isolated(_time_commands, setup)
    rows = [
        {
            "": name,
            "ms per image": f"{1000 * own / IMAGES:.0f}",
            "throughput": f"{times['Predictor'] / own:.0%}",
        }
        for name, own in times.items()
    ]
    show(f"{IMAGES} KITTI images, after the model is loaded", rows)


def _time_commands(setup: Setup) -> dict[str, float]:
    predictor, out = sunet.Predictor(setup.checkpoints[0], reuse_memory=True), setup.scratch
    dataset = open_dataset(str(setup.data / "kitti" / "val"))
    dataset = replace(dataset, records=dataset.records[:IMAGES])
    pictures = [read_record_picture(record) for record in dataset.records]
    with contextlib.closing(VideoWriter(out / "drive.mp4", 10)) as video:
        for picture in pictures:
            video.add(cv2.resize(picture, (1242, 376)))
    files = [record["file_name"] for record in dataset.records]
    predictor(pictures[:6])
    times = {
        "Predictor": seconds(lambda: [predictor(picture) and None for picture in pictures]),
        "predict, pictures": seconds(
            lambda: predict_files(predictor, files, out / "a", ReadOptions())
        ),
        "predict, video": seconds(
            lambda: predict_files(predictor, [str(out / "drive.mp4")], out / "b", ReadOptions())
        ),
        "predict, all six kinds": seconds(
            lambda: predict_files(predictor, files, out / "c", ReadOptions(), list(WRITERS))
        ),
        "eval": seconds(lambda: evaluate_all(predictor.model, [dataset])),
    }
    return times
