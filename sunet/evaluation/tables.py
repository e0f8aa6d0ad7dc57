"""Results as text tables, in the style of the papers."""

import math
from typing import Any

from sunet.evaluation.pq import Results
from sunet.evaluation.summary import Evaluation
from sunet.utils.tables import format_score, format_table

PER_CLASS = {
    "PQ": "panoptic_seg",
    "SQ": "panoptic_seg",
    "RQ": "panoptic_seg",
    "AP": "segm",
    "IoU": "sem_seg",
}
HEADLINES = {
    "PQ": "PQ",
    "SQ": "SQ",
    "RQ": "RQ",
    "PQ_th": "PQ things",
    "PQ_st": "PQ stuff",
    "AP": "mask AP",
    "mIoU": "mIoU",
}


def format_evaluation(evaluation: Evaluation) -> str:
    """The scores by class, their intervals or the comparison, and what they cannot tell."""
    parts, scores = [format_results(evaluation.results)], evaluation.scores
    if evaluation.against and (difference := evaluation.difference):
        rows = [
            [
                HEADLINES[name],
                *map(
                    format_score, (scores[name], evaluation.against.scores[name], d["difference"])
                ),
                _format_interval(d["low"], d["high"]),
                verdict(d),
            ]
            for name, d in difference.items()
        ]
        parts.append(format_table(rows, ["", "First", "Second", "Difference", "95% interval", ""]))
    elif len(evaluation.outcomes) > 1:
        rows = [
            [HEADLINES[name], format_score(scores[name]), _format_interval(*bounds)]
            for name, bounds in evaluation.intervals.items()
        ]
        parts.append(format_table(rows, ["", "Score", "95% interval"]))
    return "\n\n".join([*parts, "\n".join(evaluation.caveats(most=10))]).rstrip()


def verdict(difference: dict[str, float]) -> str:
    if difference["low"] > 0:
        return "the first is better"
    return "the second is better" if difference["high"] < 0 else "too close to call"


def format_results(results: Results) -> str:
    """A row for each class that occurs, then all, things and stuff."""
    panoptic = results["panoptic_seg"]
    columns = {metric: results[task] for metric, task in PER_CLASS.items() if task in results}
    names = [key.removeprefix("PQ-") for key in panoptic if key.startswith("PQ-")]
    means = [("Things", "_th"), ("Stuff", "_st"), ("All", "")]
    rows = [(name, f"-{name}") for name in names] + means

    def cell(metric: str, suffix: str) -> str:
        return format_score(
            columns[metric].get("mIoU" if metric + suffix == "IoU" else metric + suffix)
        )

    cells = [[name, *(cell(metric, suffix) for metric in columns)] for name, suffix in rows]
    table = format_table(cells, ["Class", *columns]).splitlines()
    return "\n".join([*table[:-3], table[1], *table[-3:]])


def _format_interval(low: float, high: float) -> str:
    return "-" if math.isnan(low) else f"{low:.1f} to {high:.1f}"


def without_nan(content: Any) -> Any:
    """Nested dicts and lists with None for NaN, which JSON lacks."""
    if isinstance(content, dict):
        return {key: without_nan(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [without_nan(value) for value in content]
    return None if isinstance(content, float) and math.isnan(content) else content
