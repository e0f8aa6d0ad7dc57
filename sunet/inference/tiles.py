"""Predicting a large picture in overlapping tiles, and joining them into one panoptic map.

Each pixel belongs to the *core* of one tile, which reaches to the middle of its overlaps and
decides the pixel's stuff. An object is painted whole by the first tile whose core it touches. A
later tile that finds it too takes it over within its own core, under the same id.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from sunet.structures.box_masks import BoxMasks, Size, Window
from sunet.structures.runs import Runs
from sunet.structures.segments import VOID, check_segment_limit

Output = dict[str, Any]  # as `Evidence.decide` describes it

OVERLAP = 1 / 6  # of a tile's side
BAND = 2**22  # pixels of the id map that are renumbered at a time


class Tile(NamedTuple):
    """Attributes:
    window: its part of the picture.
    core: the part of the tile that it decides, in the tile's own pixels.
    shared: how many of its first rows, and of its first columns, earlier tiles have seen.
    """

    window: Window
    core: Window
    shared: Size


def tile_grid(size: Size, side: int) -> list[Tile]:
    """Row by row, the fewest tiles of at most `side` pixels a side that cover the picture."""
    overlap = 2 * math.ceil(OVERLAP * side / 2)

    def spans(length: int) -> Iterator[tuple[slice, slice, int]]:
        count = max(math.ceil((length - overlap) / max(side - overlap, 1)), 1)
        extent = math.ceil((length - overlap) / count) + overlap
        starts = [round(n * (length - extent) / max(count - 1, 1)) for n in range(count)]
        seams = [0, *((a + b + extent) // 2 for a, b in itertools.pairwise(starts)), length]
        for n, start in enumerate(starts):
            core = slice(seams[n] - start, seams[n + 1] - start)
            yield slice(start, start + extent), core, starts[n - 1] + extent - start if n else 0

    return [Tile(*zip(*pair)) for pair in itertools.product(*map(spans, size))]


def predict_in_tiles(predict: Callable[[Window], Output], size: Size, side: int) -> Output:
    """`predict` gives the output for a window of the picture, at the window's own size."""
    canvas, detections = _Canvas(size), []
    labels, confidence = None, 0.0
    for tile in tile_grid(size, side):
        output = predict(tile.window)
        ids, segments = output["panoptic_seg"]
        canvas.add(tile, ids.cpu().numpy(), segments)
        confidence += output["confidence"] * ids[tile.core].numel() / math.prod(size)
        if "sem_seg_labels" in output:
            labels = torch.empty(size, dtype=torch.int16) if labels is None else labels
            labels[tile.window][tile.core] = output["sem_seg_labels"][tile.core].cpu()
            detections.append(_detections_in_core(output["instances"], tile, size))
    joined = {"panoptic_seg": canvas.finish(), "confidence": confidence}
    if labels is None:
        return joined
    found = Instances.cat(detections)
    found.pred_masks = BoxMasks(found.pred_masks, found.pred_boxes.tensor, size, fade=True)
    return joined | {"sem_seg_labels": labels, "instances": found}


class _Canvas:
    """The picture's id map, as tiles are added. An id is a position in `segments`."""

    def __init__(self, size: Size) -> None:
        self.ids = np.zeros(size, np.int32)
        self.segments: list[dict[str, Any]] = [{"isthing": False}]  # Position 0 is void.
        self.painter = [-1]  # The number of the tile that painted each id.
        self.same_as = [VOID]  # Each id points to an earlier one of the same segment, or to itself.
        self.stuff: dict[int, int] = {}
        self.tiles = self.objects = 0

    def add(self, tile: Tile, ids: np.ndarray, segments: list[dict[str, Any]]) -> None:
        """`ids` is the tile's own (h, w) map, and `segments` its `segments_info`."""
        before, in_core = self.ids[tile.window], np.zeros(ids.shape, bool)
        in_core[tile.core] = True
        wanted = set(Runs(ids[tile.core]).ids.tolist())
        table = np.zeros(max(s["id"] for s in [{"id": VOID}, *segments]) + 1, np.int32)
        for segment in segments:
            if segment["id"] in wanted:
                table[segment["id"]] = self._enter(segment)
        ours, confirmed = table[ids], np.zeros(len(self.segments), bool)
        is_thing = np.array([segment["isthing"] for segment in self.segments])
        for earlier, own in self._match(tile, before, ours, is_thing):
            confirmed[earlier] = True
            first, second = sorted((self._root(earlier), self._root(own)))
            self.same_as[second] = first
            self.objects -= first != second
        check_segment_limit(self.objects)

        # An earlier object that this tile does not find stays, unless another one covers it.
        was_thing = is_thing[before]
        yields = confirmed[before] | ~was_thing
        paints = np.where(is_thing[ours], in_core | ~was_thing, in_core & yields)
        before[paints] = ours[paints]
        self.tiles += 1

    def finish(self) -> tuple[torch.Tensor, list[dict[str, Any]]]:
        """Detectron2's `panoptic_seg`, with the things first and by falling score."""
        rows = max(BAND // self.ids.shape[1], 1)
        bands = [self.ids[top : top + rows] for top in range(0, len(self.ids), rows)]
        areas = np.zeros(len(self.segments), np.int64)
        for runs in map(Runs, bands):
            areas[runs.ids] += runs.areas
        pieces: dict[int, list[int]] = {}
        for id in np.flatnonzero(areas[1:]) + 1:
            pieces.setdefault(self._root(id), []).append(id)

        def joined(ids: list[int]) -> dict[str, Any]:
            """The largest piece names the segment, and scores it."""
            return self.segments[ids[areas[ids].argmax()]] | {"area": int(areas[ids].sum())}

        found = [(joined(ids), ids) for ids in pieces.values()]
        found.sort(key=lambda pair: (-pair[0].get("score", -1), pair[0]["category_id"]))
        table = np.zeros(len(self.segments), np.int32)
        for number, (segment, ids) in enumerate(found, 1):
            table[ids] = segment["id"] = number
        for band in bands:
            band[:] = table[band]
        return torch.from_numpy(self.ids), [segment for segment, _ in found]

    def _enter(self, segment: dict[str, Any]) -> int:
        id = len(self.segments)
        self.segments.append(segment)
        self.painter.append(self.tiles)
        self.objects += segment["isthing"]
        is_thing, category = segment["isthing"], segment["category_id"]
        self.same_as.append(id if is_thing else self.stuff.setdefault(category, id))
        return id

    def _root(self, id: int) -> int:
        while self.same_as[id] != id:
            id = self.same_as[id]
        return id

    def _match(
        self, tile: Tile, before: np.ndarray, ours: np.ndarray, is_thing: np.ndarray
    ) -> Iterator[tuple[int, int]]:
        """Pairs of an earlier id and one of this tile's that are one object.

        They share over half of the smaller one, where both tiles have looked. What one tile has
        told apart stays apart, so an object takes at most one partner from each other tile.
        """
        top, left = tile.shared
        shared: Counter[tuple[int, int]] = Counter()
        for strip in (np.s_[:top], np.s_[top:, :left]):
            if ours[strip].size:
                shared.update(Runs(before[strip]).overlaps(Runs(ours[strip])))
        areas: Counter[int] = Counter()
        for pair, pixels in shared.items():
            areas.update(dict.fromkeys(pair, pixels))
        taken: set[tuple[int, int]] = set()
        for (earlier, own), pixels in shared.most_common():
            claims = {(earlier, self.tiles), (own, self.painter[earlier])}
            agree = 2 * pixels > min(areas[earlier], areas[own])
            if is_thing[earlier] and is_thing[own] and agree and not claims & taken:
                taken |= claims
                yield earlier, own


def _detections_in_core(found: Instances, tile: Tile, size: Size) -> Instances:
    """Those whose centre is in the core, in the picture's pixels and with (N, M, M) masks."""
    boxes, (rows, columns) = found.pred_boxes, tile.core
    x, y = boxes.get_centers().unbind(dim=1)
    inside = (columns.start <= x) & (x < columns.stop) & (rows.start <= y) & (y < rows.stop)
    corner = boxes.tensor.new_tensor([span.start for span in reversed(tile.window)] * 2)
    return Instances(
        size,
        pred_boxes=Boxes(boxes.tensor[inside] + corner),
        scores=found.scores[inside],
        pred_classes=found.pred_classes[inside],
        pred_masks=found.pred_masks.masks[inside],
    )
