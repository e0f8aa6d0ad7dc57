"""Where PQ is won and lost: one self-contained HTML page, and the same figures as JSON."""

import math
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2

from sunet.data.records import Record
from sunet.evaluation.curves import History
from sunet.evaluation.panels import ERROR_COLORS, draw_panels
from sunet.evaluation.pq import WORST_IMAGES, Outcome, image_badness, mean_scores, tally
from sunet.evaluation.summary import Evaluation
from sunet.evaluation.tables import HEADLINES, verdict, without_nan
from sunet.io.files import replacing, write_json
from sunet.io.naming import without_private_path
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.utils.tables import format_score

# Sides of the squares that bound the size bins: COCO's two, and one more for street-scene stuff.
SIZE_BINS = {"small": (0, 32), "medium": (32, 96), "large": (96, 288), "huge": (288, math.inf)}
BINNING = (
    "Sizes are areas in pixels of the original image. A match or a miss goes by the area of the "
    "true segment, and a false positive by its own. Within a bin, PQ is averaged over the classes "
    "that occur there."
)
MOST_CONFUSED = 15


def write_report(
    out: Path,
    evaluation: Evaluation,
    model: dict[str, Any] | None = None,
    history: History | None = None,
) -> Path:
    """Write report.html and report.json, which are meant to be shared and so hold no paths.

    Args:
        model: its "parameters", "ms_per_image" and "precision".
        history: of the run that made the model.
    """
    dataset, outcomes, labels = evaluation.dataset, evaluation.outcomes, evaluation.dataset.labels
    ranking = sorted(range(len(outcomes)), key=lambda n: image_badness(outcomes[n]), reverse=True)
    figures = {
        "dataset": without_private_path(dataset.name),
        **evaluation.results,
        "intervals": evaluation.intervals,
        "difference": evaluation.difference,
        "model": model,
        "history": history and {**asdict(history), "overfitting": history.overfitting()},
        "classes": _classes(evaluation.all_outcomes, labels),
        "rare_classes": evaluation.rare_classes,
        "by_size": {"binning": BINNING, **_by_size(evaluation.all_outcomes, labels)},
        "confusions": _confusions(evaluation.all_outcomes, labels),
        "images": [_image_row(dataset.records[n], outcomes[n]) for n in ranking],
    }
    figures = {key: value for key, value in figures.items() if value is not None}
    panels = [
        draw_panels(dataset.records[n], labels, outcomes[n], evaluation.prediction_of(n))
        for n in ranking[:WORST_IMAGES]
    ]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"score": format_score, "verdict": verdict}
    template = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        report=figures,
        evaluation=evaluation,
        headlines=HEADLINES,
        charts=history.charts() if history else [],
        panels=panels,
        legend=ERROR_COLORS,
    )
    write_json(out / "report.json", without_nan(figures), indent=2)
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
    """Missed segments that were mostly taken for one class, and false ones on the background."""
    areas: dict[tuple[int, int], list[int]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.mistaken_for is not None:
            areas[outcome.category, outcome.mistaken_for].append(outcome.area)
        elif outcome.on_background:
            areas[UNLABELLED.id, outcome.category].append(outcome.area)
    names = {c.id: labels.unique_name(c) for c in (*labels.categories, UNLABELLED)}
    rows: list[dict[str, Any]] = [
        {"truth": names[true], "predicted": names[taken], "segments": len(own), "pixels": sum(own)}
        for (true, taken), own in areas.items()
    ]
    return sorted(rows, key=lambda row: -row["segments"])[:MOST_CONFUSED]


def _image_row(record: Record, outcomes: list[Outcome]) -> dict[str, Any]:
    id = record["image_id"]
    return {
        "image_id": without_private_path(id) if isinstance(id, str) else id,
        "name": without_private_path(record["name"]),
        **_scores(outcomes),
    }
