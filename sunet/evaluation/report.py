"""Where PQ is won and lost: one self-contained HTML page, and the same figures as JSON."""

import base64
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np

from sunet.data.records import Dataset, read_record_picture, read_truth
from sunet.evaluation.pq import WORST_IMAGES, Outcome, Results, image_badness, mean_scores, tally
from sunet.evaluation.tables import without_nan
from sunet.io.files import replacing, write_json
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import Panoptic
from sunet.utils.errors import InputError
from sunet.utils.tables import format_score
from sunet.visualization.overlay import draw_overlay

# Sides of the squares that bound the size bins: COCO's two, and one more for street-scene stuff.
SIZE_BINS = {"small": (0, 32), "medium": (32, 96), "large": (96, 288), "huge": (288, math.inf)}
BINNING = (
    "Sizes are areas in pixels of the original image. A match or a miss goes by the area of the "
    "true segment, and a false positive by its own. Within a bin, PQ is averaged over the classes "
    "that occur there."
)
ERROR_COLORS = {
    "missed": (230, 40, 40),
    "false positive": (40, 110, 255),
    "both": (200, 60, 220),
    "outline": (255, 200, 0),
}
MOST_CONFUSED = 15
PANEL_SIDE = 520


def write_report(
    out: Path,
    dataset: Dataset,
    outcomes: list[list[Outcome]],
    prediction_of: Callable[[int], Panoptic],
    results: Results,
) -> Path:
    """Write report.html and report.json. `prediction_of` is asked for the worst images only."""
    everything = [outcome for image in outcomes for outcome in image]
    ranking = sorted(range(len(outcomes)), key=lambda n: image_badness(outcomes[n]), reverse=True)
    figures = {
        "dataset": dataset.name,
        **results,
        "classes": _classes(everything, dataset.labels),
        "by_size": {"binning": BINNING, **_by_size(everything, dataset.labels)},
        "confusions": _confusions(everything, dataset.labels),
        "images": [_image_row(dataset, n, outcomes[n]) for n in ranking],
    }
    write_json(out / "report.json", without_nan(figures), indent=2)

    panels = [_panels(dataset, n, outcomes[n], prediction_of(n)) for n in ranking[:WORST_IMAGES]]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["score"] = format_score
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        report=figures, panels=panels, legend=ERROR_COLORS
    )
    with replacing(out / "report.html") as file:
        file.write(page.encode(errors="replace"))
    return out / "report.html"


def _scores(outcomes: list[Outcome]) -> dict[str, Any]:
    kinds = Counter(outcome.kind for outcome in outcomes)
    return mean_scores(tally(outcomes).values()) | {k: kinds[k] for k in ("tp", "fn", "fp")}


def _classes(outcomes: list[Outcome], labels: LabelSpace) -> list[dict[str, Any]]:
    tallies = tally(outcomes)
    return [
        {"id": c.id, "name": labels.unique_name(c), "isthing": c.isthing, "color": list(c.color)}
        | tallies[c.id].scores
        | {kind: getattr(tallies[c.id], kind) for kind in ("tp", "fn", "fp")}
        for c in labels.categories
        if c.id in tallies
    ]


def _by_size(outcomes: list[Outcome], labels: LabelSpace) -> dict[str, list[dict[str, Any]]]:
    rows: dict[str, list[dict[str, Any]]] = {"things": [], "stuff": []}
    for kind in rows:
        own = [o for o in outcomes if labels.by_id[o.category].isthing == (kind == "things")]
        for size, (low, high) in SIZE_BINS.items():
            bounds = {"min_area": low**2, "max_area": high**2 - 1 if high < math.inf else None}
            scores = _scores([outcome for outcome in own if low**2 <= outcome.area < high**2])
            rows[kind].append({"size": size, **bounds, **scores})
    return rows


def _confusions(outcomes: list[Outcome], labels: LabelSpace) -> list[dict[str, Any]]:
    """Missed segments of which over half was predicted as one other class."""
    segments: Counter[tuple[int, int]] = Counter()
    pixels: Counter[tuple[int, int]] = Counter()
    for outcome in outcomes:
        if outcome.mistaken_for is not None:
            segments[outcome.category, outcome.mistaken_for] += 1
            pixels[outcome.category, outcome.mistaken_for] += outcome.area
    return [
        dict(zip(("truth", "predicted"), (labels.unique_name(labels.by_id[id]) for id in pair)))
        | {"segments": count, "pixels": pixels[pair]}
        for pair, count in segments.most_common(MOST_CONFUSED)
    ]


def _image_row(dataset: Dataset, index: int, outcomes: list[Outcome]) -> dict[str, Any]:
    record = dataset.records[index]
    return {"image_id": record["image_id"], "name": record["name"], **_scores(outcomes)}


def _panels(
    dataset: Dataset, index: int, outcomes: list[Outcome], prediction: Panoptic
) -> dict[str, str]:
    """Image, truth, prediction and errors, each a base64 JPEG."""
    record, labels = dataset.records[index], dataset.labels
    truth = read_truth(record, labels)
    scale = PANEL_SIDE / max(truth.ids.shape)
    height, width = (max(round(side * scale), 1) for side in truth.ids.shape)
    try:
        picture = cv2.resize(
            read_record_picture(record), (width, height), interpolation=cv2.INTER_AREA
        )
    except InputError:  # scoring needs no pictures, so they may be absent
        picture = np.full((height, width, 3), 128, np.uint8)
    truth, prediction = (side.resized((height, width), labels) for side in (truth, prediction))
    panels = {
        "image": picture,
        "truth": draw_overlay(picture, truth, labels),
        "prediction": draw_overlay(picture, prediction, labels),
        "errors": _draw_errors(picture, truth, prediction, outcomes),
    }
    return {
        name: base64.b64encode(
            cv2.imencode(".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])[1].data
        ).decode()
        for name, rgb in panels.items()
    }


def _draw_errors(
    picture: np.ndarray, truth: Panoptic, prediction: Panoptic, outcomes: list[Outcome]
) -> np.ndarray:
    missed = truth.paint({o.segment: True for o in outcomes if o.kind == "fn"}, False, bool)
    false = prediction.paint({o.segment: True for o in outcomes if o.kind == "fp"}, False, bool)
    partner = truth.paint({o.segment: o.match for o in outcomes if o.kind == "tp"}, 0, np.int32)
    outline = (partner != 0) & (partner != prediction.ids)
    canvas = np.repeat(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None] // 2, 3, axis=2)
    regions = {
        "outline": outline,
        "missed": missed,
        "false positive": false,
        "both": missed & false,
    }
    for name, region in regions.items():
        canvas[region] = canvas[region] // 3 + np.array(ERROR_COLORS[name]) * 2 // 3
    return canvas
