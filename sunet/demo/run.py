"""`sunet demo`: generate street scenes, train on them, score the model and draw its results."""

import logging
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2

from sunet.checkpoint.sources import BEST, FINAL
from sunet.config import get_config
from sunet.data.catalog import open_dataset
from sunet.data.records import Dataset, read_truth
from sunet.demo.scenes import write_scenes
from sunet.engine.run_folder import RunFolder
from sunet.engine.trainer import train
from sunet.inference.predictor import Predictor
from sunet.io.files import one_writer
from sunet.io.pictures import write_picture
from sunet.visualization.overlay import draw_overlay, side_by_side

logger = logging.getLogger(__name__)

SCENES = {"train": 400, "val": 40}
PICTURES = 8
ZOOM = 2


def run_demo(out: Path, overrides: Sequence[Any] = ()) -> None:
    cfg, scenes = get_config("sunet_R18_demo", overrides), out / "scenes"
    cfg.OUTPUT_DIR = str(out)
    cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = (str(scenes.absolute()),)
    _clear_earlier_demo(RunFolder(out), scenes)
    logger.info(f"Generating {sum(SCENES.values())} synthetic street scenes in {scenes}")
    for split, count in SCENES.items():
        write_scenes(scenes, split, count)
    scores = train(cfg).scores
    _draw_comparisons(Predictor(out / FINAL), open_dataset(str(scenes)), out / "pictures")

    command = Path(sys.executable).with_name("sunet")
    logger.info(
        f"\nPQ {scores['PQ']:.1f} (things {scores['PQ_th']:.1f}, stuff {scores['PQ_st']:.1f}) on "
        f"{SCENES['val']} scenes that the model had not seen.\n"
        f"Image | truth | prediction: {out / 'pictures'}\n"
        f"Report: {out / 'inference' / 'report.html'}\n\n"
        "These scenes are synthetic, so the score says nothing about photographs. "
        "To train on real ones:\n\n"
        f"    {shlex.quote(str(command))} train YOUR_DATA --out output/mine\n"
    )


def _clear_earlier_demo(folder: RunFolder, scenes: Path) -> None:
    """A second demo replaces the first. The checkpoints of any other run are left alone."""
    trained_on = folder.paths().get("DATASETS.TRAIN", ())
    if [Path(name).resolve() for name in trained_on] == [scenes.resolve()]:
        records = [folder.path / "metrics.json", *folder.path.glob("events.out.tfevents.*")]
        with one_writer(folder.path):
            for file in (*folder.numbered(), folder.path / FINAL, folder.path / BEST, *records):
                file.unlink(missing_ok=True)
    folder.refuse_if_used()


def _draw_comparisons(predictor: Predictor, dataset: Dataset, folder: Path) -> None:
    for record in dataset.records[:PICTURES]:
        result = predictor(record["file_name"])
        picture = cv2.resize(result.picture, None, fx=ZOOM, fy=ZOOM)
        size = picture.shape[0], picture.shape[1]
        overlays = [
            draw_overlay(picture, panoptic.resized(size, dataset.labels), dataset.labels)
            for panoptic in (read_truth(record, dataset.labels), result.panoptic)
        ]
        write_picture(folder / f"{record['image_id']}.png", side_by_side([picture, *overlays]))
