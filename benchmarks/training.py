"""A training step with its data loading: one 352×640 crop of KITTI, in the same process."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import SimpleTrainer
from detectron2.modeling import build_model
from detectron2.solver import build_optimizer
from detectron2.structures import BoxMode
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage
from PIL import Image
from pycocotools import mask as rle
from torch.utils.flop_counter import FlopCounterMode

import sunet
from benchmarks.harness import (
    Setup,
    flops_per_second,
    format_seconds,
    isolated,
    peak_megabytes,
    seconds,
    show,
)
from benchmarks.peer import USUAL_WIDTHS, peer_config, prepare_peer
from sunet.data.augmentation import build_augmentations
from sunet.data.catalog import open_dataset
from sunet.data.records import read_truth
from sunet.engine.plan import plan_run
from sunet.engine.trainer import Trainer
from sunet.utils.devices import choose_precision, default_workers
from sunet.utils.system import keep_freed_memory

# The peer is timed once for each group, with as many RoIs as the group's configs take.
GROUPS = [
    {
        "sunet_finetune": {},
        "sunet_finetune_fast": {},
        "sunet_finetune_large": {},
        "sunet_R50_finetune": {},
        "sunet_R50_finetune at the peer's widths": USUAL_WIDTHS,
    },
    {"sunet_R50_cityscapes": {}},
]
WORKERS = default_workers()  # Both sides get them. There are none on a machine of two cores.
SAME_INPUT = {
    "INPUT.MIN_SIZE_TRAIN": (352, 560),
    "INPUT.MIN_SIZE_TRAIN_SAMPLING": "range",
    "INPUT.CROP.ENABLED": True,
    "INPUT.CROP.TYPE": "absolute",
    "INPUT.CROP.SIZE": [352, 640],
    "SOLVER.IMS_PER_BATCH": 1,
    "DATALOADER.NUM_WORKERS": WORKERS,
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS": False,
    "DATASETS.TEST": (),
    "SUNET.FIT_IMAGES": 0,
    "SEED": 0,
}


def run(setup: Setup) -> None:
    rows = []
    for variants in GROUPS:
        config = next(iter(variants))
        rois = sunet.get_config(config).MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE
        peer, tuned = (isolated(_time_step, s, config, {}, setup) for s in ("peer", "tuned peer"))
        for name, changes in variants.items():
            own, peak, floor = isolated(_time_step, "ours", name.split()[0], changes, setup)
            rows.append(
                {"": name, "RoIs": rois}
                | {"peer": format_seconds(peer[0]), "tuned peer": format_seconds(tuned[0])}
                | {"ours": f"{format_seconds(own)} ({peer[0] / own:.1f}×, {tuned[0] / own:.1f}×)"}
                | {
                    "our floor": format_seconds(floor),
                    "peak MB: peer, ours": f"{peer[1]:.0f}, {peak:.0f}",
                }
            )
    show("Seconds per training step (and speed against the peer, the tuned peer)", rows)


def _time_step(
    side: str, config: str, changes: dict[str, int], setup: Setup
) -> tuple[float, float, float]:
    """Seconds, peak megabytes, and the floor in seconds."""
    settings = (
        SAME_INPUT
        | changes
        | {
            "DATASETS.TRAIN": [str(setup.data / "kitti" / "train")],
            "OUTPUT_DIR": setup.scratch / "run",
        }
    )
    cfg = sunet.get_config(config, settings)
    seed_all_rng(0)
    step = our_step(cfg) if side == "ours" else _peer_step(cfg, side == "tuned peer", setup.scratch)
    with EventStorage():
        times = [seconds(step) for _ in range(5 + 4 * setup.repeats)]
        peak = peak_megabytes()
        with FlopCounterMode(display=False) as counter:
            step()
    floor = counter.get_total_flops() / flops_per_second(
        choose_precision("auto", torch.device(cfg.MODEL.DEVICE))
    )
    return statistics.median(times[5:]), peak, floor


def our_step(cfg: Any) -> Callable[[], None]:
    keep_freed_memory()
    trainer = Trainer(plan_run(cfg))

    def step() -> None:
        trainer.run_step()
        trainer.iter += 1

    return step


def _peer_step(ours: Any, tuned: bool, scratch: Path) -> Callable[[], None]:
    cfg = peer_config()
    cfg.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE = ours.MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE
    cfg.SOLVER.BASE_LR = 1e-5  # as during its warm-up
    model = build_model(cfg)
    model.forward = prepare_peer(model, tuned)(model.forward)
    mapper = DatasetMapper(
        True,
        augmentations=build_augmentations(ours, is_train=True),
        image_format="RGB",
        use_instance_mask=True,
        instance_mask_format="bitmask",
        recompute_boxes=True,
    )
    records = _separated_records(ours.DATASETS.TRAIN[0], scratch)
    loader = build_detection_train_loader(
        records, mapper=mapper, total_batch_size=1, num_workers=WORKERS
    )
    return SimpleTrainer(model, loader, build_optimizer(cfg, model)).run_step


def _separated_records(name: str, scratch: Path) -> list[dict[str, Any]]:
    """The peer needs instance annotations and semantic PNGs, prepared beforehand."""
    dataset, records = open_dataset(name), []
    channel, first_thing = dataset.labels.channel, len(dataset.labels.stuff)
    for record in dataset.records:
        truth, png = read_truth(record, dataset.labels), scratch / f"{record['name']}.png"
        classes = {s.id: 0 if s.isthing else channel[s.category] + 1 for s in truth.segments}
        Image.fromarray(truth.paint(classes, 255, np.uint8)).save(png, compress_level=1)
        annotations = [
            {
                "bbox": s.box,
                "bbox_mode": BoxMode.XYXY_ABS,
                "category_id": channel[s.category] - first_thing,
            }
            | {"segmentation": rle.encode(np.asfortranarray(truth.ids == s.id))}
            for s in truth.segments
            if s.isthing and not s.iscrowd
        ]
        records.append({**record, "sem_seg_file_name": str(png), "annotations": annotations})
    return records
