"""A panoptic segmentation: one id per pixel, and what each id stands for."""

from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from sunet.structures.labels import UNLABELLED, Category, LabelSpace
from sunet.structures.outlines import trace_polygons
from sunet.structures.runs import Runs
from sunet.utils.errors import InputError, name_some

VOID = 0  # the id of pixels that no score counts, and of those that a prediction leaves open
BACKGROUND = -1  # in true labels only: none of the classes is here, so a segment here is wrong
MAX_SEGMENTS = 10_000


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
    ids: InitVar[np.ndarray]  # the image's id map; no field, so that tables of segments omit it

    def __post_init__(self, ids: np.ndarray) -> None:
        object.__setattr__(self, "_ids", ids)

    def without_mask(self) -> "Segment":
        """A copy to keep for many images, as it does not hold the id map in memory."""
        return replace(self, ids=np.empty((0, 0), np.int32))

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and columns of its box."""
        x0, y0, x1, y1 = self.box
        return slice(y0, y1), slice(x0, x1)

    @property
    def mask(self) -> np.ndarray:
        """(H, W) bool."""
        mask = np.zeros(vars(self)["_ids"].shape, dtype=bool)
        mask[self.window] = self.mask_in_box
        return mask

    @property
    def mask_in_box(self) -> np.ndarray:
        """(h, w) bool, the part of `mask` within `window`."""
        return vars(self)["_ids"][self.window] == self.id

    @property
    def polygons(self) -> list[list[list[int]]]:
        """A list of x, y points for each piece. Filled, outlines included, they give `mask`."""
        return [(piece + self.box[:2]).tolist() for piece in trace_polygons(self.mask_in_box)]


def check_segment_limit(count: int) -> None:
    if count > MAX_SEGMENTS:
        raise InputError(
            f"{count:,} segments in one image are over the limit of {MAX_SEGMENTS:,}. Cut it up"
        )


def id_mismatches(runs: Runs, listed: Iterable[int]) -> list[str]:
    """What is wrong, if the ids in a map are not the listed ones."""
    found, listed = set(runs.ids.tolist()) - {VOID, BACKGROUND}, set(listed) - {VOID}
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
        ids: (H, W) int32 segment ids, or `VOID` or `BACKGROUND`.
        segments: one entry for each other id in the map, and no more.
        confidence: how sure the model is of the whole image, from 0 to 1; None for true labels.
    """

    def __init__(
        self,
        ids: np.ndarray,
        meanings: Mapping[int, Meaning],
        runs: Runs | None = None,
        confidence: float | None = None,
    ) -> None:
        check_segment_limit(len(meanings))
        self.ids = ids
        self.confidence = confidence
        self.runs = runs or Runs(ids)
        if faults := id_mismatches(self.runs, meanings):
            raise InputError("\n".join(faults))
        found = self.runs.ids.tolist()
        boxes = dict(zip(found, self.runs.boxes.tolist()))
        areas = dict(zip(found, self.runs.areas.tolist()))
        self.segments = [
            Segment(id, c.id, c.name, c.isthing, crowd, score, tuple(boxes[id]), areas[id], ids)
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
        return cls(ids, meanings, confidence=output.get("confidence"))

    def resized(self, size: tuple[int, int], labels: LabelSpace) -> "Panoptic":
        """At another height and width, for drawing. Segments that vanish are dropped."""
        ids = np.asarray(Image.fromarray(self.ids).resize(size[::-1], Image.Resampling.NEAREST))
        meanings = {
            s.id: Meaning(labels.by_id[s.category], s.iscrowd, s.score) for s in self.segments
        }
        runs = Runs(ids)
        return Panoptic(ids, {id: meanings[id] for id in runs.ids.tolist() if id in meanings}, runs)

    def paint(self, values: Mapping[int, Any], default: Any, dtype: Any) -> np.ndarray:
        """(H, W, ...) each pixel's entry in `values`, by segment id, or else `default`."""
        table = [values.get(id, default) for id in self.runs.ids.tolist()]
        return self.runs.paint(np.array(table, dtype=dtype))

    def channels(self, channel_of_category: Mapping[int, int]) -> dict[int, int]:
        """The semantic channel of each segment id, and of the background if that has one."""
        categories = {BACKGROUND: UNLABELLED.id} | {s.id: s.category for s in self.segments}
        return {
            id: channel_of_category[c] for id, c in categories.items() if c in channel_of_category
        }
