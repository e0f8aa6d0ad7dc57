"""Results as text tables, in the style of the papers."""

import math
from typing import Any

from sunet.evaluation.pq import Results
from sunet.utils.tables import format_score, format_table

PER_CLASS = {
    "PQ": "panoptic_seg",
    "SQ": "panoptic_seg",
    "RQ": "panoptic_seg",
    "AP": "segm",
    "IoU": "sem_seg",
}


def format_results(results: Results) -> str:
    """A row for each class that occurs, then all, things and stuff."""
    panoptic = results["panoptic_seg"]
    columns = {metric: results[task] for metric, task in PER_CLASS.items() if task in results}
    names = [key.removeprefix("PQ-") for key in panoptic if key.startswith("PQ-")]
    rows = [(name, f"-{name}") for name in names] + [
        ("Things", "_th"),
        ("Stuff", "_st"),
        ("All", ""),
    ]

    def cell(metric: str, suffix: str) -> str:
        return format_score(
            columns[metric].get("mIoU" if metric + suffix == "IoU" else metric + suffix)
        )

    cells = [[name, *(cell(metric, suffix) for metric in columns)] for name, suffix in rows]
    table = format_table(cells, ["Class", *columns]).splitlines()
    return "\n".join([*table[:-3], table[1], *table[-3:]])


def without_nan(content: Any) -> Any:
    """Nested dicts and lists with None for NaN, which JSON lacks."""
    if isinstance(content, dict):
        return {key: without_nan(value) for key, value in content.items()}
    if isinstance(content, list):
        return [without_nan(value) for value in content]
    return None if isinstance(content, float) and math.isnan(content) else content
