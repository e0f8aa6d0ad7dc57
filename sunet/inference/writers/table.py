"""One CSV with a row for each segment."""

import csv
import io
from collections.abc import Iterator

from sunet.inference.writers.base import Entries, Writer

COLUMNS = ("picture", "class", "score", "area", "x0", "y0", "x1", "y1", "id", "confidence")
FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


class TableWriter(Writer):
    """A picture with no segments has one row, which holds only its name and confidence."""

    listing, opening = "segments.csv", ",".join(COLUMNS)

    def list_all(self, entries: Entries) -> Iterator[str]:
        yield self.opening + "\r\n"
        for entry in entries():
            rows = [self._row(segment) for segment in entry["segments"]] or [{}]
            image, text = entry["image"], io.StringIO()
            own_file = image["file_name"].startswith(entry["name"])  # Frames and pages have none.
            picture = {
                "picture": _as_text(image["file_name"] if own_file else entry["name"]),
                "confidence": _rounded(image["confidence"]),
            }
            csv.DictWriter(text, COLUMNS).writerows(picture | row for row in rows)
            yield text.getvalue()

    def _row(self, segment: dict) -> dict:
        x, y, width, height = segment["bbox"]
        return {
            "class": _as_text(self.labels.by_id[segment["category_id"]].name),
            "score": _rounded(segment.get("score")),
            "area": segment["area"],
            "id": segment["id"],
        } | {"x0": x, "y0": y, "x1": x + width, "y1": y + height}


def _as_text(name: str) -> str:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(FORMULA_SIGNS) else name


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
