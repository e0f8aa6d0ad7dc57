"""Scores and tables as text."""

import math
from typing import Any

from tabulate import tabulate


def format_score(value: float | None) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.1f}"


def format_table(rows: list[list[Any]], headers: list[str]) -> str:
    alignment = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(rows, headers, colalign=alignment if rows else None, disable_numparse=True)
