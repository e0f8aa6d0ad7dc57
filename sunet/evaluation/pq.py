"""Panoptic quality (Kirillov et al., 2019): segments in, counts out."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from sunet.evaluation.bootstrap import Resampled, class_sums, mean_over_classes, percent
from sunet.structures.labels import LabelSpace
from sunet.structures.segments import BACKGROUND, VOID, Panoptic

Results = dict[str, dict[str, float]]  # scores by task, as Detectron2's evaluators return them

WORST_IMAGES = 8  # how many the report draws


class Outcome(NamedTuple):
    """What became of one segment: matched ("tp"), missed ("fn") or falsely predicted ("fp")."""

    kind: Literal["tp", "fn", "fp"]
    category: int
    segment: int  # the id of the predicted segment for "fp", and else of the true one
    area: int  # of that segment
    iou: float = 0.0
    match: int = VOID  # for "tp": the id of the predicted segment
    mistaken_for: int | None = None  # for "fn": another class predicted on over half of it
    on_background: bool = False  # for "fp": over half of it lies where none of the classes is


def match_segments(truth: Panoptic, prediction: Panoptic) -> list[Outcome]:
    """The official matching, with areas counted from the pixels.

    What is predicted on the truth's `VOID` is ignored, and on its `BACKGROUND` it is wrong.
    """
    overlaps = truth.runs.overlaps(prediction.runs)
    true = {segment.id: segment for segment in truth.segments if not segment.iscrowd}
    predicted = {segment.id: segment for segment in prediction.segments}
    outcomes = []
    matched_true, matched_predicted = set(), set()
    covered: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for (true_id, predicted_id), shared in overlaps.items():
        if true_id not in true or predicted_id not in predicted:
            continue
        t, p = true[true_id], predicted[predicted_id]
        if t.category != p.category:
            covered[t.id][p.category] += shared
            continue
        iou = shared / (t.area + p.area - shared - overlaps.get((VOID, p.id), 0))
        if iou > 0.5:
            outcomes.append(Outcome("tp", t.category, t.id, t.area, iou, p.id))
            matched_true.add(t.id)
            matched_predicted.add(p.id)

    for t in true.values():
        if t.id not in matched_true:
            rival = next((c for c, pixels in covered[t.id].items() if 2 * pixels > t.area), None)
            outcomes.append(Outcome("fn", t.category, t.id, t.area, mistaken_for=rival))

    # As in the official code, only the last listed crowd of a class excuses predictions.
    crowds = {segment.category: segment.id for segment in truth.segments if segment.iscrowd}
    for p in predicted.values():
        excuses = {VOID, crowds.get(p.category, VOID)}
        excused = sum(overlaps.get((id, p.id), 0) for id in excuses)
        if p.id not in matched_predicted and 2 * excused <= p.area:
            on_background = 2 * overlaps.get((BACKGROUND, p.id), 0) > p.area
            outcomes.append(Outcome("fp", p.category, p.id, p.area, on_background=on_background))
    return outcomes


@dataclass
class Tally:
    """The counts of one class, and its scores from 0 to 100."""

    tp: int = 0
    fp: int = 0
    fn: int = 0
    iou: float = 0.0

    @property
    def weight(self) -> float:
        return self.tp + (self.fp + self.fn) / 2

    @property
    def scores(self) -> dict[str, float]:
        return {
            "PQ": 100 * self.iou / self.weight,
            "SQ": 100 * self.iou / self.tp if self.tp else 0.0,
            "RQ": 100 * self.tp / self.weight,
        }


def tally(outcomes: Iterable[Outcome]) -> dict[int, Tally]:
    """Counts by category id, for the classes that occur in the truth or the prediction."""
    tallies: dict[int, Tally] = defaultdict(Tally)
    for outcome in outcomes:
        counts = tallies[outcome.category]
        counts.tp += outcome.kind == "tp"
        counts.fp += outcome.kind == "fp"
        counts.fn += outcome.kind == "fn"
        counts.iou += outcome.iou
    return dict(tallies)


def mean_scores(tallies: Iterable[Tally]) -> dict[str, float]:
    """PQ, SQ and RQ averaged over classes; NaN if there are none."""
    scores = [counts.scores for counts in tallies]
    return {
        metric: math.fsum(s[metric] for s in scores) / len(scores) if scores else math.nan
        for metric in ("PQ", "SQ", "RQ")
    }


def image_badness(outcomes: Iterable[Outcome]) -> float:
    """Orders images from best to worst by their own PQ. One with nothing to score is best."""
    pq = mean_scores(tally(outcomes).values())["PQ"]
    return -math.inf if math.isnan(pq) else -pq


def summarize(outcomes: Iterable[Outcome], labels: LabelSpace) -> dict[str, float]:
    """Detectron2's keys, PQ to RQ_st, and "PQ-road" and so on for each class that occurs."""
    tallies = tally(outcomes)
    results: dict[str, float] = {}
    for suffix, group in (("", labels.categories), ("_th", labels.things), ("_st", labels.stuff)):
        means = mean_scores(tallies[c.id] for c in group if c.id in tallies)
        results |= {metric + suffix: value for metric, value in means.items()}
    for c in labels.categories:
        if c.id in tallies:
            name = labels.unique_name(c)
            results |= {f"{metric}-{name}": v for metric, v in tallies[c.id].scores.items()}
    return results


def resampled_quality(
    outcomes: list[list[Outcome]], labels: LabelSpace, draws: np.ndarray
) -> Resampled:
    """The headline scores of `summarize` on each of (B, images) `draws`."""
    counts = [{id: (t.iou, t.tp, t.weight) for id, t in tally(image).items()} for image in outcomes]
    ids = [category.id for category in labels.categories]
    iou, matches, weight = class_sums(counts, ids, 3, draws)
    pq, first_thing = percent(iou, weight), len(labels.stuff)
    per_class = {
        "PQ": pq,
        "SQ": np.where(matches > 0, percent(iou, matches), 0 * pq),
        "RQ": percent(matches, weight),
        "PQ_th": pq[first_thing:],
        "PQ_st": pq[:first_thing],
    }
    return {name: mean_over_classes(scores) for name, scores in per_class.items()}
