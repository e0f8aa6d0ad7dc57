"""Scoring and opening large COCO panoptic files, made by repeating the real ones."""

import itertools
import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

import numpy as np
from detectron2.data.datasets.coco_panoptic import load_coco_panoptic_json

import sunet
from benchmarks.harness import Setup, isolated, megabytes, seconds, show
from sunet.data.catalog import open_dataset
from sunet.data.loaders import train_batches
from sunet.data.records import ReadOptions
from sunet.io.coco_panoptic import ids_to_rgb, read_id_png
from sunet.io.pictures import write_picture
from sunet.structures.standard_labels import coco_labels

# Each is a whole program, which takes the two JSON files and prints PQ last.
PREAMBLE = "import json, pathlib, sys; t, p = sys.argv[1:]\n"
SCORERS = {
    "cityscapesscripts": """
from cityscapesscripts.evaluation.evalPanopticSemanticLabeling import evaluatePanoptic
print(100 * evaluatePanoptic(t, t[:-5], p, p[:-5], p + ".results")["All"]["pq"])""",
    "sunet score": """
from sunet.cli import main
import contextlib, io
with contextlib.redirect_stdout(io.StringIO()) as out:
    main(["score", t, p, "--json"])
print(json.loads(out.getvalue())["PQ"])""",
    "hotcoco": """
from hotcoco.panoptic import pq_compute
print(100 * pq_compute(t, p)["All"]["pq"])""",
    "vernier": """
import os, vernier.panoptic
truth, prediction = (json.loads(pathlib.Path(f).read_bytes()) for f in (t, p))
def read(f, a):
    png = pathlib.Path(f[:-5], a["file_name"])
    return png.read_bytes(), json.dumps(a["segments_info"]).encode()
categories = json.dumps(truth["categories"]).encode()
with vernier.panoptic.Evaluator().background(categories, num_threads=os.cpu_count()) as scorer:
    for a, b in zip(truth["annotations"], prediction["annotations"]):
        scorer.submit_png(a["image_id"], *read(t, a), *read(p, b))
    print(100 * scorer.finalize().pq)""",
}


def repeat_coco(setup: Setup, count: int) -> tuple[Path, Path]:
    """A truth of `count` images, and a prediction whose maps are shifted by a few pixels."""
    source = setup.data / "coco" / "annotations" / "panoptic_train2017.json"
    content, folder = json.loads(source.read_bytes()), setup.scratch / f"coco{count}"
    truth, prediction = folder / "truth.json", folder / "prediction.json"
    if not folder.exists():
        folder.mkdir()
        truth.with_suffix("").symlink_to(source.with_suffix(""))
        for png in source.with_suffix("").iterdir():
            shifted = np.roll(read_id_png(png), 3, axis=1)
            write_picture(prediction.with_suffix("") / png.name, ids_to_rgb(shifted))
        images = {image["id"]: image for image in content["images"]}
        chosen = list(itertools.islice(itertools.cycle(content["annotations"]), count))
        content["images"] = [images[a["image_id"]] | {"id": n} for n, a in enumerate(chosen)]
        content["annotations"] = [a | {"image_id": n} for n, a in enumerate(chosen)]
        for file in (truth, prediction):
            file.write_text(json.dumps(content))
    return truth, prediction


def run_score(setup: Setup) -> None:
    files, rows, times = repeat_coco(setup, 5000), [], {}
    for name, program in SCORERS.items():
        output: list[bytes] = []
        command = [sys.executable, "-c", PREAMBLE + program, *files]
        times[name] = own = seconds(
            lambda c=command, o=output: o.append(
                subprocess.check_output(c, stderr=subprocess.DEVNULL)
            )
        )
        speed = times["cityscapesscripts"] / own
        rows.append(
            {
                "": name,
                "seconds": f"{own:.1f}",
                "speed": f"{speed:.1f}×",
                "PQ": f"{float(output[0].split()[-1]):.6f}",
            }
        )
    show("Scoring 5,000 COCO label files, start-up included", rows)


def run_open(setup: Setup) -> None:
    truth, _ = repeat_coco(setup, 118_000)
    rows = [
        {"": side, **isolated(_time_open, side, truth, setup)} for side in ("Detectron2", "ours")
    ]
    show("Opening a panoptic JSON of 118,000 images", rows)


def _time_open(side: str, truth: Path, setup: Setup) -> dict[str, str]:
    pictures = setup.data / "coco" / "train2017"
    if side == "Detectron2":
        own = seconds(
            lambda: load_coco_panoptic_json(
                str(truth), str(pictures), str(truth.with_suffix("")), coco_labels().metadata()
            )
        )
        return {"seconds": f"{own:.1f}", "peak MB": f"{megabytes():.0f}"}
    opened = []
    own = seconds(lambda: opened.append(open_dataset(str(truth), ReadOptions(images=pictures))))
    row = {"seconds": f"{own:.1f}", "peak MB": f"{megabytes():.0f}"}

    cfg = sunet.get_config("sunet_R50_finetune", ["SEED", 0, "DATALOADER.NUM_WORKERS", 2])
    batches = train_batches(cfg, opened, opened[0].labels)
    for _ in itertools.islice(batches, 200):
        pass
    private = (
        megabytes("Private_Dirty", f"/proc/{w.pid}/smaps_rollup")
        for w in multiprocessing.active_children()
    )
    row["private MB of a worker"] = f"{max(private):.0f}"
    batches.close()
    return row
