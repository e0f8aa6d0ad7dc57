"""Whole commands against the bare `Predictor`, and how the other commands grow with their job."""

import contextlib
import io
from dataclasses import replace
from pathlib import Path

import cv2

import sunet
from benchmarks.harness import Setup, isolated, peak_megabytes, seconds, show
from benchmarks.labels import repeat_coco
from sunet.cli import main
from sunet.data.catalog import open_dataset
from sunet.data.records import ReadOptions, read_record_picture
from sunet.demo.scenes import write_scenes
from sunet.engine.evaluation import evaluate
from sunet.inference.backends.onnx_export import export_onnx
from sunet.inference.batch import predict_files
from sunet.io.video import VideoWriter

IMAGES = 24


def run(setup: Setup) -> None:
    if setup.checkpoint is None:
        print("\n`commands` and `scaling` need --checkpoint")
        return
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
    predictor, out = sunet.Predictor(setup.checkpoint, reuse_memory=True), setup.scratch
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
        "eval": seconds(lambda: evaluate(predictor.model, dataset)),
    }
    export_onnx(str(setup.checkpoint), out / "model.onnx", None, [])
    for name, other in {
        "Predictor, fp32": sunet.Predictor(setup.checkpoint, ["SUNET.PRECISION", "fp32"]),
        "Predictor, ONNX (fp32)": sunet.Predictor(out / "model.onnx"),
    }.items():
        other(pictures[0])
        times[name] = 4 * seconds(lambda other=other: other(pictures[: IMAGES // 4]))
    return times


def run_scaling(setup: Setup) -> None:
    if setup.checkpoint is None:
        return
    jobs = {
        "check": 100,
        "score with its report": 100,
        "demo scenes": 440,
        "demo steps": 30,
        "predict --tta": 1,
    }
    rows = []
    for job, usual in jobs.items():
        (first, memory), (second, large_memory) = isolated(_time_job, job, usual, setup)
        rows.append(
            {
                "": job,
                "usual size": usual,
                "seconds": f"{first:.1f}",
                "at ten times": f"{second:.1f}",
            }
            | {"peak MB": f"{memory:.0f}, {large_memory:.0f}"}
        )
    show("Growth with the size of the job, in images or steps", rows)


def _time_job(job: str, usual: int, setup: Setup) -> list[tuple[float, float]]:
    return [
        (_run_job(job, size, setup, setup.scratch / f"{job} {size}"), peak_megabytes())
        for size in (usual, 10 * usual)
    ]


def _run_job(job: str, size: int, setup: Setup, out: Path) -> float:
    if job == "demo scenes":
        return seconds(lambda: write_scenes(out, "train", size))
    truth, prediction = (
        repeat_coco(setup, size) if job in ("check", "score with its report") else ("", "")
    )
    pictures = sorted((setup.data / "kitti" / "val" / "image_2").iterdir())[:size]
    arguments = {
        "check": ["check", truth, "--images", setup.data / "coco" / "train2017"],
        "score with its report": ["score", truth, prediction, "--out", out],
        "demo steps": ["demo", "--out", out, "--set", "SOLVER.MAX_ITER", size],
        "predict --tta": ["predict", setup.checkpoint, *pictures, "--tta", "--out", out],
    }[job]
    with contextlib.redirect_stdout(io.StringIO()):
        return seconds(lambda: main([str(argument) for argument in arguments]))
