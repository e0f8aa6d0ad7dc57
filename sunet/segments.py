"""A panoptic segmentation: one id per pixel, and what each id stands for."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sunet.errors import InputError, name_some
from sunet.labels import UNLABELLED, Category, LabelSpace

VOID = 0
MAX_SEGMENTS = 10_000


class Runs:
    """An (H, W) id map as its R horizontal runs of equal ids.

    Label maps have about a hundred times fewer runs than pixels, so areas, boxes and overlaps are
    all counted on runs.

    Attributes:
        starts, lengths: (R,) where each run begins in the flattened map, and how long it is.
        ids: (U,) the distinct ids, ascending.
        owners: (R,) each run's position in `ids`.
    """

    def __init__(self, id_map: np.ndarray) -> None:
        self.shape = id_map.shape
        begins = np.ones(self.shape, dtype=bool)
        np.not_equal(id_map[:, 1:], id_map[:, :-1], out=begins[:, 1:])
        self.starts = np.flatnonzero(begins)
        self.lengths = np.diff(self.starts, append=id_map.size)
        values = id_map.ravel()[self.starts]
        self.ids = np.unique(values)
        self.owners = np.searchsorted(self.ids, values)

    @cached_property
    def areas(self) -> np.ndarray:
        """(U,) pixels of each id."""
        return np.bincount(self.owners, self.lengths).astype(np.int64)

    @cached_property
    def boxes(self) -> np.ndarray:
        """(U, 4) tight boxes x0, y0, x1, y1, with x1 and y1 one past the last pixel."""
        rows, columns = np.divmod(self.starts, self.shape[1])
        boxes = np.zeros((4, len(self.ids)), dtype=np.int64)
        boxes[:2] = max(self.shape)
        np.minimum.at(boxes[0], self.owners, columns)
        np.minimum.at(boxes[1], self.owners, rows)
        np.maximum.at(boxes[2], self.owners, columns + self.lengths)
        np.maximum.at(boxes[3], self.owners, rows + 1)
        return boxes.T

    def paint(self, values: np.ndarray) -> np.ndarray:
        """(U, ...) a value for each id -> (H, W, ...) that value at each of its pixels."""
        pixels = np.repeat(values[self.owners], self.lengths, axis=0)
        return pixels.reshape(self.shape + values.shape[1:])

    def overlaps(self, other: "Runs") -> dict[tuple[int, int], int]:
        """Pixels shared by each (id here, id there) pair that shares any."""
        starts = np.sort(np.concatenate([self.starts, other.starts]), kind="stable")
        lengths = np.diff(starts, append=self.shape[0] * self.shape[1])
        here = self.owners[np.searchsorted(self.starts, starts, side="right") - 1]
        there = other.owners[np.searchsorted(other.starts, starts, side="right") - 1]
        shared = lengths > 0
        pairs, which = np.unique((here * len(other.ids) + there)[shared], return_inverse=True)
        here, there = np.divmod(pairs, len(other.ids))
        counts = np.bincount(which, lengths[shared]).astype(np.int64)
        return dict(zip(zip(self.ids[here].tolist(), other.ids[there].tolist()), counts.tolist()))


class Meaning(NamedTuple):
    """What an id stands for, before its pixels are measured."""

    category: Category
    iscrowd: bool = False
    score: float | None = None


@dataclass(frozen=True)
class Segment:
    """One object, or one class of stuff, in one image."""

    id: int
    category: int  # the data set's own id
    name: str
    isthing: bool
    iscrowd: bool
    score: float | None  # predicted things only
    box: tuple[int, int, int, int]  # x0, y0, x1, y1
    area: int


def check_segment_limit(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise InputError(
            f"{count:,} segments in one image are over the limit of {MAX_SEGMENTS:,}. Cut it up"
        )


def id_mismatches(runs: Runs, listed: Iterable[int]) -> list[str]:
    """What is wrong, if the ids in a map are not the listed ones."""
    found, listed = set(runs.ids.tolist()) - {VOID}, set(listed) - {VOID}
    faults = []
    if unlisted := sorted(found - listed):
        faults.append(
            f"id {name_some(unlisted)} is in the PNG but not in the JSON's segments_info. "
            "List it, or paint it black; label PNGs must not be resized or saved lossily"
        )
    if absent := sorted(listed - found):
        faults.append(
            f"id {name_some(absent)} is in the JSON's segments_info but not in the PNG. "
            "Remove the entry, or export the labels again"
        )
    return faults


class Panoptic:
    """One image's segments, true or predicted.

    Attributes:
        ids: (H, W) int32 segment ids, 0 for void.
        segments: one entry for each other id in the map, and no more.
    """

    def __init__(
        self, ids: np.ndarray, meanings: Mapping[int, Meaning], runs: Runs | None = None
    ) -> None:
        check_segment_limit(len(meanings))
        self.ids = ids
        self.runs = runs or Runs(ids)
        if faults := id_mismatches(self.runs, meanings):
            raise InputError("\n".join(faults))
        found = {id: position for position, id in enumerate(self.runs.ids.tolist())}
        boxes, areas = self.runs.boxes.tolist(), self.runs.areas.tolist()
        self.segments = [
            Segment(
                id, c.id, c.name, c.isthing, crowd, score, tuple(boxes[found[id]]), areas[found[id]]
            )
            for id, (c, crowd, score) in meanings.items()
        ]

    @classmethod
    def from_output(cls, output: dict[str, Any], labels: LabelSpace) -> "Panoptic":
        """Read `output["panoptic_seg"]` of a Detectron2 model whose classes are `labels`."""
        ids, segments_info = output["panoptic_seg"]
        meanings = {
            info["id"]: Meaning(labels.predicted_category(info), score=info.get("score"))
            for info in segments_info
        }
        ids = ids.cpu().numpy()
        for id in [id for id, meaning in meanings.items() if meaning.category == UNLABELLED]:
            ids = np.where(ids == id, VOID, ids)
            del meanings[id]
        return cls(ids, meanings)

    @classmethod
    def from_codes(
        cls, codes: np.ndarray, decode: Callable[[int], tuple[int, Meaning] | None]
    ) -> "Panoptic":
        """From an (H, W) map of a data set's own codes; `decode` gives id and meaning, or None."""
        runs = Runs(codes)
        decoded = [decode(code) for code in runs.ids.tolist()]
        ids = np.array([VOID if entry is None else entry[0] for entry in decoded], dtype=np.int32)
        return cls(runs.paint(ids), dict(entry for entry in decoded if entry is not None))

    def resized(self, size: tuple[int, int], labels: LabelSpace) -> "Panoptic":
        """At another height and width, for drawing. Segments that vanish are dropped."""
        ids = np.asarray(Image.fromarray(self.ids).resize(size[::-1], Image.Resampling.NEAREST))
        meanings = {
            s.id: Meaning(labels.by_id[s.category], s.iscrowd, s.score) for s in self.segments
        }
        return self.from_codes(ids, lambda id: None if id == VOID else (id, meanings[id]))

    def paint(self, values: Mapping[int, Any], default: Any, dtype: Any) -> np.ndarray:
        """(H, W, ...) each pixel's entry in `values`, by segment id, or else `default`."""
        table = [values.get(id, default) for id in self.runs.ids.tolist()]
        return self.runs.paint(np.array(table, dtype=dtype))

    def channels(self, channel_of_category: Mapping[int, int]) -> dict[int, int]:
        """The semantic channel of each segment id; of void too, where that is a class to learn."""
        categories = {VOID: UNLABELLED.id} | {s.id: s.category for s in self.segments}
        return {
            id: channel_of_category[c] for id, c in categories.items() if c in channel_of_category
        }
