"""Trained models on real pictures beside the peer, in each precision and runtime."""

import statistics
from pathlib import Path
from typing import Any

import cv2
import torch

import sunet
from benchmarks.harness import Setup, format_seconds, isolated, seconds, show
from benchmarks.inference import peer_predictor
from benchmarks.load import Imposed, Load
from sunet.data.catalog import open_dataset
from sunet.inference.backends.onnx_export import export_onnx
from sunet.io.pictures import read_picture
from sunet.utils.devices import choose_precision, default_device

KITTI, CITYSCAPES = (375, 1242), (1024, 2048)
PEER_DETECTIONS = 20
RUNTIMES = {"cpu": ("fp32", "ONNX", "int8"), "cuda": ("fp16", "fp32")}


def run(setup: Setup) -> None:
    """The papers' models get a Cityscapes-sized picture, and our recipes a KITTI one."""
    peers, rows, device = {}, [], default_device()
    native = choose_precision("auto", torch.device(device))
    for checkpoint in setup.checkpoints:
        is_papers = sunet.Predictor(checkpoint).model.cfg.SUNET.SOLVER.OPTIMIZER == "SGD"
        size = CITYSCAPES if is_papers else KITTI
        if size not in peers:
            peers[size] = isolated(_time_peer, size, setup)
        row = {
            "": checkpoint.name,
            "picture": f"{size[0]}×{size[1]}",
            "peer": format_seconds(peers[size]),
        }
        for runtime in dict.fromkeys((native, *RUNTIMES[device])):
            own = isolated(_time_ours, checkpoint, runtime, size, setup)
            row[runtime] = f"{format_seconds(own)} ({peers[size] / own:.1f}×)"
        rows.append(row)
    show("Seconds for a picture (and speed against the peer)", rows)


def _median_time(predict: Any, size: tuple[int, int], setup: Setup) -> float:
    files = sorted((setup.data / "kitti" / "val" / "image_2").iterdir())
    count = setup.repeats * (3 if size == KITTI else 1)
    pictures = [cv2.resize(read_picture(file), size[::-1]) for file in files[: count + 1]]
    return statistics.median([seconds(lambda p=picture: predict(p)) for picture in pictures][1:])


def _time_peer(size: tuple[int, int], setup: Setup) -> float:
    predict, model, _ = peer_predictor(tuned=False)
    Imposed(model).load = Load(setup.data, size, PEER_DETECTIONS, default_device())
    return _median_time(predict, size, setup)


def _time_ours(model: Path, runtime: str, size: tuple[int, int], setup: Setup) -> float:
    overrides: dict[str, Any] = {}
    if size == CITYSCAPES:  # The network sees the picture whole, as the peer's does.
        overrides = {"INPUT.MIN_SIZE_TEST": 0, "SUNET.INPUT.TRAINED_ON": [size, size]}
    if runtime in ("ONNX", "int8"):
        file, pictures = setup.scratch / "model.onnx", setup.data / "kitti" / "train"
        calibration = open_dataset(str(pictures)).records if runtime == "int8" else None
        export_onnx(str(model), file, None, overrides, calibration)
        model, overrides = file, {}
    else:
        overrides["SUNET.PRECISION"] = runtime
    return _median_time(sunet.Predictor(model, overrides, reuse_memory=True), size, setup)
