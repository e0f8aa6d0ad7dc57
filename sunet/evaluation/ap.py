"""Mask AP: Cityscapes' metric on Cityscapes, and COCO's elsewhere.

True segments do not overlap, so a detection is compared only with the few that lie under it, and
the cost follows the number of objects. Every detection counts: the detector's limit is the only
one. Shapes are A size ranges, T thresholds of IoU, D detections and B draws of the images.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
from cityscapesscripts.helpers.labels import labels as cityscapes_labels
from detectron2.structures import Instances

from sunet.data.formats.cityscapes import read_codes
from sunet.data.records import Dataset
from sunet.evaluation.bootstrap import Resampled, mean_over_classes
from sunet.structures.box_masks import BoxMasks
from sunet.structures.labels import LabelSpace
from sunet.structures.runs import Runs

HIT, FALSE, IGNORED = 1, 0, -1
MOST_DRAWS = 200  # Other scores get more, but here each draw traces every curve again.


class Detection(NamedTuple):
    score: float
    area: int
    shared: dict[int, int]  # its pixels on each id of the truth


class Target(NamedTuple):
    area: int
    iscrowd: bool


class Verdicts(NamedTuple):
    """What became of one class's detections in one image."""

    scores: np.ndarray  # (D,), descending
    verdicts: np.ndarray  # (A, T, D) of HIT, FALSE and IGNORED
    wanted: np.ndarray  # (A,) how many objects there are to find


Targets = dict[int, dict[int, Target]]  # of one image, by category id and then segment id
Judged = dict[int, Verdicts]  # of one image, by category id


class MaskAP(ABC):
    """The part that the two metrics share: ranking detections, and averaging over classes."""

    THRESHOLDS: ClassVar[np.ndarray]
    MEANS: ClassVar[dict[str, tuple[int, Any]]]  # each score's size range and thresholds

    def __init__(self, labels: LabelSpace) -> None:
        self.things = labels.things

    @staticmethod
    def for_dataset(dataset: Dataset) -> "MaskAP":
        return (CityscapesAP if dataset.kind == "cityscapes" else CocoAP)(dataset.labels)

    def count(self, sample: dict[str, Any], instances: Instances) -> Judged:
        ids, targets = self._read_truth(sample)
        found = defaultdict(list)
        for k, detection in _detections(instances, ids):
            found[self.things[k].id].append(detection)
        judged = {}
        for category in found.keys() | targets.keys():
            ranked = sorted(found[category], key=lambda detection: -detection.score)
            scores = np.array([detection.score for detection in ranked])
            judged[category] = Verdicts(scores, *self._judge(ranked, targets.get(category, {})))
        return judged

    def summarize(self, images: list[Judged]) -> dict[str, float]:
        once = np.ones((1, len(images)))
        aps = {size: self._by_class(images, size, once) for size, _ in self.MEANS.values()}
        means = {
            name: float(mean_over_classes(aps[size][:, thresholds].mean(axis=1))[0])
            for name, (size, thresholds) in self.MEANS.items()
        }
        by_class = zip(self.things, aps[0].mean(axis=(1, 2)).tolist())
        return means | {f"AP-{c.name}": ap for c, ap in by_class if not np.isnan(ap)}

    def resample(self, images: list[Judged], draws: np.ndarray) -> Resampled:
        return {"AP": mean_over_classes(self._by_class(images, 0, draws[:MOST_DRAWS]).mean(axis=1))}

    def _by_class(self, images: list[Judged], size: int, draws: np.ndarray) -> np.ndarray:
        """(classes, T, B) AP in one size range; NaN where a class has no object to find."""
        aps = np.full((len(self.things), len(self.THRESHOLDS), len(draws)), np.nan)
        for class_aps, category in zip(aps, self.things):
            own = {n: image[category.id] for n, image in enumerate(images) if category.id in image}
            wanted = draws[:, list(own)] @ np.array([v.wanted[size] for v in own.values()], float)
            if not wanted.any():
                continue
            scores = np.concatenate([v.scores for v in own.values()])
            order = np.argsort(-scores, kind="stable")
            verdicts = np.hstack([v.verdicts[size] for v in own.values()])[:, order]
            image_of = np.repeat(list(own), [len(v.scores) for v in own.values()])[order]
            scores, occurs = scores[order], wanted > 0
            weights = draws[np.ix_(occurs, image_of)]
            for ap, row in zip(class_aps, verdicts):
                kept = row != IGNORED
                curve = scores[kept], row[kept] == HIT, weights[:, kept], wanted[occurs, None]
                ap[occurs] = 100 * self._area_under_curve(*curve)
        return aps

    @abstractmethod
    def _read_truth(self, sample: dict[str, Any]) -> tuple[np.ndarray, Targets]:
        """The (H, W) id map, and its things."""

    @abstractmethod
    def _judge(
        self, ranked: list[Detection], targets: dict[int, Target]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `verdicts` and `wanted` of one class in one image."""

    @abstractmethod
    def _area_under_curve(
        self, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        """(D,) ranked scores and hits, (B, D) weights and (B, 1) objects -> (B,) from 0 to 1."""


class CocoAP(MaskAP):
    """pycocotools' mask AP, against the things of the panoptic labels."""

    THRESHOLDS = np.linspace(0.5, 0.95, 10)
    RECALLS = np.linspace(0, 1, 101)
    SIZES = ((0, np.inf), (0, 32**2), (32**2, 96**2), (96**2, np.inf))
    MEANS: ClassVar = {"AP": (0, np.s_[:]), "AP50": (0, [0]), "AP75": (0, [5])} | {
        f"AP{letter}": (size, np.s_[:]) for size, letter in enumerate("sml", 1)
    }

    def _read_truth(self, sample: dict[str, Any]) -> tuple[np.ndarray, Targets]:
        targets: Targets = defaultdict(dict)
        for segment in sample["truth"].segments:
            if segment.isthing:
                targets[segment.category][segment.id] = Target(segment.area, segment.iscrowd)
        return sample["truth"].ids, targets

    def _judge(
        self, ranked: list[Detection], targets: dict[int, Target]
    ) -> tuple[np.ndarray, np.ndarray]:
        verdicts = np.empty((len(self.SIZES), len(self.THRESHOLDS), len(ranked)), np.int8)
        areas, wanted = np.array([detection.area for detection in ranked]), []
        near = [
            (n, {id: iou for id, iou in _ious(d, targets, crowds_absorb=True) if iou >= 0.5})
            for n, d in enumerate(ranked)
        ]
        near = [(n, ious) for n, ious in near if ious]
        for (low, high), rows in zip(self.SIZES, verdicts):
            counts = {id: not t.iscrowd and low <= t.area <= high for id, t in targets.items()}
            wanted.append(sum(counts.values()))
            rows[:] = np.where((low <= areas) & (areas <= high), FALSE, IGNORED)
            for threshold, row in zip(self.THRESHOLDS.tolist(), rows):
                taken = set()
                for n, ious in near:
                    free = [
                        (counts[id], iou, id)
                        for id, iou in ious.items()
                        if iou >= threshold and (targets[id].iscrowd or id not in taken)
                    ]
                    if free:
                        is_hit, _, id = max(free)
                        row[n] = HIT if is_hit else IGNORED
                        taken.add(id)
        return verdicts, np.array(wanted)

    def _area_under_curve(
        self, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        found = weights[:, hits].cumsum(axis=1)
        precision = found / weights.cumsum(axis=1)[:, hits].clip(min=1)
        best_ahead = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        reached = np.searchsorted(self.RECALLS, found / wanted, side="right")
        return (best_ahead * np.diff(reached, prepend=0)).sum(axis=1) / len(self.RECALLS)


class CityscapesAP(MaskAP):
    """cityscapesscripts' instance AP, which reads the label files' own codes."""

    THRESHOLDS = np.arange(0.5, 1, 0.05)
    MEANS: ClassVar = {"AP": (0, np.s_[:]), "AP50": (0, [0])}
    LEAST_AREA = 100
    VOID_LABELS = frozenset(label.id for label in cityscapes_labels if label.ignoreInEval)

    def _read_truth(self, sample: dict[str, Any]) -> tuple[np.ndarray, Targets]:
        codes = read_codes(sample)  # type: ignore[arg-type]
        runs = Runs(codes)
        targets: Targets = {category.id: {} for category in self.things}
        for code, area in zip(runs.ids.tolist(), runs.areas.tolist()):
            if (label := code // 1000 or code) in targets:
                targets[label][code] = Target(area, iscrowd=code < 1000)
        return codes, targets

    def _judge(
        self, ranked: list[Detection], targets: dict[int, Target]
    ) -> tuple[np.ndarray, np.ndarray]:
        # The official code excuses a pixel twice if its segment is both a crowd and too small.
        excuses = {id: t.iscrowd + (t.area < self.LEAST_AREA) for id, t in targets.items()}
        excuses |= dict.fromkeys(self.VOID_LABELS, 1)
        verdicts = np.full((len(self.THRESHOLDS), len(ranked)), IGNORED, np.int8)
        best_so_far: dict[int, float] = defaultdict(float)
        for column, detection in zip(verdicts.T, ranked):
            if not detection.area:
                continue
            excused = sum(excuses.get(id, 0) * pixels for id, pixels in detection.shared.items())
            column[excused / detection.area <= self.THRESHOLDS] = FALSE
            for id, iou in _ious(detection, targets, crowds_absorb=False):
                is_first = best_so_far[id] <= self.THRESHOLDS
                verdict = IGNORED if excuses[id] else np.where(is_first, HIT, FALSE)
                np.copyto(column, verdict, where=iou > self.THRESHOLDS)
                best_so_far[id] = max(best_so_far[id], iou)
        return verdicts[None], np.array([sum(not excuses[id] for id in targets)])

    def _area_under_curve(
        self, scores: np.ndarray, hits: np.ndarray, weights: np.ndarray, wanted: np.ndarray
    ) -> np.ndarray:
        last_of_ties = np.diff(scores, append=-np.inf) != 0
        found, given = (
            np.pad(counts.cumsum(axis=1)[:, last_of_ties], ((0, 0), (1, 0)))
            for counts in (weights * hits, weights)
        )
        precision = np.where(given > 0, found / given.clip(min=1), 1)
        return ((precision[:, 1:] + precision[:, :-1]) / 2 * np.diff(found / wanted)).sum(axis=1)


def _ious(
    detection: Detection, targets: dict[int, Target], *, crowds_absorb: bool
) -> Iterator[tuple[int, float]]:
    """With each target that it touches. A crowd that absorbs adds nothing to the union."""
    for id in detection.shared.keys() & targets.keys():
        target, shared = targets[id], detection.shared[id]
        rest = 0 if crowds_absorb and target.iscrowd else target.area - shared
        yield id, shared / (detection.area + rest)


def _detections(instances: Instances, ids: np.ndarray) -> Iterator[tuple[int, Detection]]:
    """Each detection with its class, measured against an (H, W) id map."""
    masks = instances.pred_masks
    if isinstance(masks, BoxMasks):
        covered = (ids[window][(values >= 0.5).cpu().numpy()] for window, values in masks)
    else:
        covered = (ids[mask.cpu().numpy() > 0] for mask in masks)
    for k, score, under in zip(instances.pred_classes.tolist(), instances.scores.tolist(), covered):
        runs = Runs(under[None])
        yield k, Detection(score, under.size, dict(zip(runs.ids.tolist(), runs.areas.tolist())))
