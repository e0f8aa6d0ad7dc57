"""Mask AP: Cityscapes' official metric on Cityscapes, and COCO's elsewhere."""

import contextlib
import copy
import io
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling as cityscapes_ap
from cityscapesscripts.helpers.labels import labels as cityscapes_labels
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from sunet.data.formats.cityscapes import read_codes
from sunet.data.records import Dataset
from sunet.evaluation.evaluators import Samples, gather
from sunet.evaluation.pq import Results
from sunet.structures.box_masks import BoxMasks, Size, Window, to_windows
from sunet.structures.runs import Runs


def mask_ap_evaluator(dataset: Dataset) -> DatasetEvaluator:
    return (CityscapesAPEvaluator if dataset.layout == "cityscapes" else CocoAPEvaluator)(dataset)


class CocoAPEvaluator(DatasetEvaluator):
    """pycocotools' mask AP against the things of the panoptic labels."""

    def __init__(self, dataset: Dataset) -> None:
        self.things = dataset.labels.things
        self.reset()

    def reset(self) -> None:
        self.images: list[tuple[list[dict[str, Any]], list[dict[str, Any]]]] = []

    def process(self, inputs: Samples, outputs: Samples) -> None:
        for sample, output in zip(inputs, outputs):
            truth = sample["truth"]
            things = [segment for segment in truth.segments if segment.isthing]
            true = [
                _annotation(s.category, window, truth.ids[window] == s.id, truth.ids.shape)
                | {"iscrowd": int(s.iscrowd)}
                for s, window in zip(things, to_windows([s.box for s in things]))
            ]
            found = [
                _annotation(self.things[k].id, window, mask, truth.ids.shape) | {"score": score}
                for k, score, window, mask in _detections(output["instances"])
            ]
            self.images.append((true, found))

    def evaluate(self) -> Results | None:
        images = gather(self.images)
        if not comm.is_main_process():
            return None
        with contextlib.redirect_stdout(io.StringIO()):
            true, found = (self._index(side) for side in zip(*images))
            evaluation = COCOeval(true, found, "segm")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        names = ("AP", "AP50", "AP75", "APs", "APm", "APl")
        results = {
            n: 100 * float(v) if v >= 0 else math.nan for n, v in zip(names, evaluation.stats)
        }
        for index, category in enumerate(self.things):
            precision = evaluation.eval["precision"][:, :, index, 0, -1]
            if (precision >= 0).any():
                results[f"AP-{category.name}"] = 100 * float(precision.mean())
        return {"segm": results}

    def _index(self, per_image: tuple[list[dict[str, Any]], ...]) -> COCO:
        annotations = [{**a, "image_id": n} for n, image in enumerate(per_image) for a in image]
        coco = COCO()
        coco.dataset = {
            # The sizes are only looked up: every mask carries its own.
            "images": [{"id": n, "height": 0, "width": 0} for n in range(len(per_image))],
            "categories": [{"id": category.id} for category in self.things],
            "annotations": [{**a, "id": id} for id, a in enumerate(annotations, 1)],
        }
        coco.createIndex()
        return coco


class CityscapesAPEvaluator(DatasetEvaluator):
    """cityscapesscripts' instance AP. Its scoring is given overlaps that are counted in memory."""

    VOID_LABELS = frozenset(label.id for label in cityscapes_labels if label.ignoreInEval)

    def __init__(self, dataset: Dataset) -> None:
        self.things = dataset.labels.things
        self.reset()

    def reset(self) -> None:
        self.images: list[dict[str, Any]] = []

    def process(self, inputs: Samples, outputs: Samples) -> None:
        for sample, output in zip(inputs, outputs):
            self.images.append(self._overlaps(read_codes(sample), output["instances"]))  # type: ignore[arg-type]

    def _overlaps(self, codes: np.ndarray, instances: Instances) -> dict[str, Any]:
        """What the official `assignGt2Preds` derives from a PNG for every mask."""
        runs = Runs(codes)
        true: dict[int, dict[int, dict[str, Any]]] = {category.id: {} for category in self.things}
        for code, area in zip(runs.ids.tolist(), runs.areas.tolist()):
            if (label := code // 1000 or code) in true:
                true[label][code] = {
                    "instID": code,
                    "pixelCount": area,
                    "medDist": -1,
                    "distConf": 0,
                }
                true[label][code]["matchedPred"] = []

        found: dict[int, list[dict[str, Any]]] = {category.id: [] for category in self.things}
        for k, score, window, mask in _detections(instances):
            if not mask.any():
                continue
            under = Runs(codes[window][mask][None])
            shared = dict(zip(under.ids.tolist(), under.areas.tolist()))
            label = self.things[k].id
            void = sum(pixels for code, pixels in shared.items() if code in self.VOID_LABELS)
            entry = _detection_entry(sum(shared.values()), score, void)
            for code in shared.keys() & true[label].keys():
                intersection = {"intersection": shared[code]}
                entry["matchedGt"].append(true[label][code] | intersection)
                true[label][code]["matchedPred"].append(entry | intersection)
            found[label].append(entry)
        return {
            "groundTruth": {c.name: list(true[c.id].values()) for c in self.things},
            "prediction": {c.name: found[c.id] for c in self.things},
        }

    def evaluate(self) -> Results | None:
        images = gather(self.images)
        if not comm.is_main_process():
            return None
        names = [category.name for category in self.things]
        # The official code fails on a class whose predictions are all ignored. A false positive
        # below every real score prevents that, and adds no area to the curve.
        last = {
            "groundTruth": {name: [] for name in names},
            "prediction": {name: [_detection_entry(1, -1.0, 0)] for name in names},
        }
        settings = copy.copy(cityscapes_ap.args)
        settings.instLabels = names
        with warnings.catch_warnings(), np.errstate(invalid="ignore"):
            warnings.simplefilter("ignore", RuntimeWarning)  # the mean over no classes is NaN
            scores = cityscapes_ap.evaluateMatches(dict(enumerate([*images, last])), settings)
            means = cityscapes_ap.computeAverages(scores, settings)
        results = {"AP": means["allAp"], "AP50": means["allAp50%"]}
        results |= {f"AP-{n}": c["ap"] for n, c in means["classes"].items() if c["ap"] >= 0}
        return {"segm": {name: 100 * float(value) for name, value in results.items()}}


def _detection_entry(area: int, score: float, void: int) -> dict[str, Any]:
    return {"pixelCount": area, "confidence": score, "voidIntersection": void, "matchedGt": []}


def _detections(instances: Instances) -> Iterator[tuple[int, float, Window, np.ndarray]]:
    """Class, score, window and the (h, w) bool mask within it, of each detection."""
    masks = instances.pred_masks
    if isinstance(masks, BoxMasks):
        local = ((window, (values >= 0.5).cpu().numpy()) for window, values in masks)
    else:
        height, width = instances.image_size
        local = (((slice(0, height), slice(0, width)), mask.cpu().numpy() > 0) for mask in masks)
    classes, scores = instances.pred_classes.tolist(), instances.scores.tolist()
    return ((k, score, *pair) for k, score, pair in zip(classes, scores, local))


def _annotation(category: int, window: Window, mask: np.ndarray, size: Size) -> dict[str, Any]:
    """A COCO annotation. Its run-length code, down the columns, is built from the window alone."""
    edges = np.diff(mask.T, axis=1, prepend=False, append=False)
    columns, rows = np.nonzero(edges)
    changes = (columns + window[1].start) * size[0] + rows + window[0].start
    # A run that goes on from the foot of one column to the head of the next is not a change.
    positions, uses = np.unique(changes, return_counts=True)
    counts = np.diff(positions[uses == 1], prepend=0, append=size[0] * size[1])
    counts = np.trim_zeros(counts, "b")
    segmentation = rle.frPyObjects({"size": list(size), "counts": counts.tolist()}, *size)
    return {"category_id": category, "segmentation": segmentation, "area": int(mask.sum())}
