"""Trains recipes under the small-data protocols, and prints the tables of docs/results.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.engine import DefaultPredictor
from matplotlib.figure import Figure

import sunet
from benchmarks.harness import isolated, show
from benchmarks.peer import peer_config, prepare_peer
from sunet.io.pictures import read_picture
from sunet.utils.system import core_count
from sunet.utils.tables import format_score


class Protocol(NamedTuple):
    train: str
    val: str
    steps: int
    settings: dict[str, Any]


CROP = {"INPUT.CROP.SIZE": "[352,640]"}
COCO = "coco/annotations/panoptic_{}2017.json"
PROTOCOLS = {
    "kitti": Protocol("kitti/train", "kitti/val", 1500, CROP),
    "coco": Protocol(COCO.format("train"), COCO.format("val"), 750, CROP),
    "nuclei": Protocol("nuclei/train", "nuclei/val", 750, {"SUNET.DATA.FORMAT": "instance_masks"}),
    "aerial": Protocol("aerial/train", "aerial/val", 500, {}),
}
NO_MODULES = {"SUNET.NECK.NAME": "fpn", "SUNET.BACKBONE.DETAIL_BLOCKS": False}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("sunet_finetune", {}),
    "fast": ("sunet_finetune_fast", {}),
    "large": ("sunet_finetune_large", {}),
    "no_modules": ("sunet_finetune", NO_MODULES),
    "resnet": ("sunet_R50_finetune", {}),
    "efficientps": ("efficientps_B1_finetune", {}),
}
SCORES = {
    "PQ": ("panoptic_seg", "PQ"),
    "Things": ("panoptic_seg", "PQ_th"),
    "Stuff": ("panoptic_seg", "PQ_st"),
    "Cars": ("panoptic_seg", "PQ-car"),
    "Mask AP": ("segm", "AP"),
    "mIoU": ("sem_seg", "mIoU"),
}
# Detectron2's Panoptic FPN under the KITTI protocol. This program does not train it.
PEER_PQ, PEER_DETECTIONS = 27.5, 20
TIMED_PICTURES = 5

Report = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--data", type=Path, required=True, help="has a folder for each set")
    parser.add_argument("--out", type=Path, default=Path("output/accuracy"), help="runs resume")
    parser.add_argument("--set", choices=PROTOCOLS, default="kitti")
    parser.add_argument("--steps", type=int, help="in place of the protocol's")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--parallel", type=int, default=1, help="runs that share the cores")
    parser.add_argument("--plot", type=Path, help="draw KITTI's PQ against time into this file")
    args = parser.parse_args()
    if args.plot and args.set != "kitti":
        parser.error("--plot needs --set kitti")
    args.steps = args.steps or PROTOCOLS[args.set].steps
    runs = [(name, seed) for name, seed in product(args.variants, args.seeds)]
    # The large recipe is slow, and takes the first seed only.
    runs = [(name, seed) for name, seed in runs if name != "large" or seed == args.seeds[0]]
    with ThreadPoolExecutor(args.parallel) as pool:
        folders = list(pool.map(lambda run: _train(*run, args), runs))
    reports: dict[str, list[Report]] = {name: [] for name in args.variants}
    for (name, _), folder in zip(runs, folders):
        reports[name].append(json.loads((folder / "inference" / "report.json").read_bytes()))
    rows = [_row(name, own) for name, own in reports.items()]
    show(f"{args.set} after {args.steps} steps, mean of seeds {args.seeds}", rows)
    if args.plot:
        models = {name: folder for (name, _), folder in zip(runs, folders)}
        points = {
            name: (isolated(_seconds, folder, args.data), _mean(reports[name], "PQ") or 0)
            for name, folder in models.items()
        }
        points["Panoptic FPN R50"] = isolated(_seconds, None, args.data), PEER_PQ
        show("Seconds of one core", [{name: f"{x:.2f}" for name, (x, _) in points.items()}])
        _plot(points, args.plot)


def _train(variant: str, seed: int, args: argparse.Namespace) -> Path:
    out = args.out / f"{args.set}_{variant}_{args.steps}_{seed}"
    if not (out / "inference" / "report.json").exists():
        (config, changes), protocol = VARIANTS[variant], PROTOCOLS[args.set]
        command = [sys.executable, "-m", "sunet", "train", args.data / protocol.train]
        command += ["--val", args.data / protocol.val, "--config", config, "--steps", args.steps]
        command += ["--out", out, "--resume"]
        common = {"SOLVER.IMS_PER_BATCH": 1, "TEST.EVAL_PERIOD": 0, "SEED": seed}
        for key, value in (common | protocol.settings | changes).items():
            command += ["--set", key, value]
        threads = {"OMP_NUM_THREADS": str(max(core_count() // args.parallel, 1))}
        subprocess.run(
            list(map(str, command)), check=True, env=os.environ | threads, stdout=subprocess.DEVNULL
        )
    return out


def _mean(reports: list[Report], score: str) -> float | None:
    task, key = SCORES[score]
    values = [report.get(task, {}).get(key) for report in reports]
    return None if None in values else statistics.fmean(values)


def _row(name: str, reports: list[Report]) -> dict[str, str]:
    seeds = ", ".join(format_score(_mean([report], "PQ")) for report in reports)
    means = {score: format_score(_mean(reports, score)) for score in SCORES}
    return {"": name, "PQ of each seed": seeds, **means}


def _seconds(model: Path | None, data: Path) -> float:
    """One thread's processor time for a KITTI picture. Without a model, the peer's as shipped."""
    torch.set_num_threads(1)
    predict: Callable[[np.ndarray], Any]
    if model:
        predict = sunet.Predictor(model, ["MODEL.DEVICE", "cpu"], reuse_memory=True)
    else:
        cfg = peer_config()
        cfg.MODEL.DEVICE, cfg.INPUT.MIN_SIZE_TEST = "cpu", 0
        cfg.TEST.DETECTIONS_PER_IMAGE = PEER_DETECTIONS
        predict = peer = DefaultPredictor(cfg)
        prepare_peer(peer.model, tuned=False)
    times = []
    for file in sorted((data / "kitti" / "val" / "image_2").iterdir())[:TIMED_PICTURES]:
        picture, start = read_picture(file), time.process_time()
        predict(picture)
        times.append(time.process_time() - start)
    return statistics.median(times)


def _plot(points: dict[str, tuple[float, float]], file: Path) -> None:
    figure = Figure((5.2, 3), layout="constrained")
    axes = figure.subplots()
    for name, point in points.items():
        axes.plot(*point, "o", color="tab:blue" if name in VARIANTS else "tab:gray")
        axes.annotate(name, point, (0, 7), textcoords="offset points", ha="center")
    axes.margins(0.15)
    axes.set(xlabel="Seconds of one core for a 375×1242 picture", ylabel="PQ on KITTI")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    main()
