"""Trains each variant under the small-data protocol, and prints the table of docs/results.md."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.harness import show
from benchmarks.peer import USUAL_WIDTHS
from sunet.utils.system import core_count
from sunet.utils.tables import format_score

PROTOCOL = {"SOLVER.IMS_PER_BATCH": 1, "INPUT.CROP.SIZE": "[352,640]"}
PLAIN_PYRAMID = {"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone"}
PANOPTIC_FPN = PLAIN_PYRAMID | {
    "SUNET.MERGED_THINGS": True,
    "SUNET.FUSION.NAME": "HeuristicMerge",
    "MODEL.PANOPTIC_FPN.COMBINE.OVERLAP_THRESH": 0.5,
}
# The usual widths, sizes and losses with AdamW: what the default recipe has to improve on.
PLAIN_RECIPE = USUAL_WIDTHS | {
    "SUNET.AUTO": [],
    "MODEL.WEIGHTS": "timm/resnet50.tv_in1k",
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32], [64], [128], [256], [512]],
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False,
    "MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": False,
    "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH": 0.6,
    "MODEL.PANOPTIC_FPN.COMBINE.STUFF_AREA_LIMIT": 512,
    "SUNET.BLOCK.GAIN": False,
    "SUNET.LOSS.DICE_WEIGHT": 0.0,
    "SUNET.FUSION.MIN_EXPECTED_IOU": 0.0,
    "SUNET.INPUT.OBJECT_CROPS": 0.0,
    "SUNET.SOLVER.BACKBONE_LR_FACTOR": 0.133,
    "SOLVER.BASE_LR": 0.0003,
    "DATALOADER.SAMPLER_TRAIN": "TrainingSampler",
    "INPUT.MIN_SIZE_TRAIN": [352, 560],
    "INPUT.MIN_SIZE_TEST": 0,
}
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "sunet": ("sunet_R50_finetune", {}),
    "without_modules": ("sunet_R50_finetune", PLAIN_PYRAMID),
    "panoptic_fpn": ("sunet_R50_finetune", PANOPTIC_FPN),
    "plain_recipe": ("sunet_R50_finetune", PLAIN_RECIPE),
    "efficientps": ("efficientps_B1_finetune", {}),
    "efficientps_rvc": ("efficientps_B1_rvc", {}),
}
SPLITS = {
    "kitti": ("kitti/train", "kitti/val"),
    "coco": ("coco/annotations/panoptic_train2017.json", "coco/annotations/panoptic_val2017.json"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("variants", nargs="*", default=list(VARIANTS), metavar="VARIANT")
    parser.add_argument("--data", type=Path, required=True, help="has kitti/ and coco/")
    parser.add_argument(
        "--out", type=Path, default=Path("output/accuracy"), help="runs are resumed"
    )
    parser.add_argument("--set", choices=SPLITS, default="kitti")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--parallel", type=int, default=1, help="runs that share the cores")
    args = parser.parse_args()
    runs = list(product(args.variants, args.seeds))
    with ThreadPoolExecutor(args.parallel) as pool:
        reports = dict(zip(runs, pool.map(lambda run: _train(*run, args), runs)))
    rows = [_row(name, [reports[name, seed] for seed in args.seeds]) for name in args.variants]
    show(f"PQ on {args.set} after {args.steps} steps, mean of seeds {args.seeds}", rows)


def _train(variant: str, seed: int, args: argparse.Namespace) -> dict[str, Any]:
    out = args.out / f"{args.set}_{variant}_{args.steps}_{seed}"
    report = out / "inference" / "report.json"
    if not report.exists():
        (config, changes), (train, val) = VARIANTS[variant], SPLITS[args.set]
        command = [sys.executable, "-m", "sunet", "train", args.data / train]
        command += ["--val", args.data / val, "--config", config, "--steps", args.steps]
        command += ["--out", out, "--resume"]
        for key, value in (PROTOCOL | changes | {"SEED": seed}).items():
            command += ["--set", key, value]
        threads = {"OMP_NUM_THREADS": str(max(core_count() // args.parallel, 1))}
        subprocess.run(
            list(map(str, command)), check=True, env=os.environ | threads, stdout=subprocess.DEVNULL
        )
    return json.loads(report.read_bytes())


def _row(name: str, reports: list[dict[str, Any]]) -> dict[str, str]:
    def mean(values: list[float | None]) -> str:
        known = [value for value in values if value is not None]
        return format_score(statistics.fmean(known) if known else None)

    row = {"": name, "each seed": ", ".join(format_score(r["panoptic_seg"]["PQ"]) for r in reports)}
    row |= {
        key: mean([r["panoptic_seg"][key] for r in reports]) for key in ("PQ", "PQ_th", "PQ_st")
    }
    for kind in ("things", "stuff"):
        bins = zip(*(report["by_size"][kind] for report in reports))
        row[f"{kind} by size"] = " / ".join(mean([own["PQ"] for own in size]) for size in bins)
    return row


if __name__ == "__main__":
    main()
