"""Detectron2 evaluators for PQ and mIoU, which count in memory, one image at a time.

Their inputs come from `PanopticMapper`, with the "truth" in them. Their outputs are in the data
set's own classes, at either the "compact" or the "dense" level of detail.
"""

from typing import Any, TypeVar

import numpy as np
from detectron2.evaluation import COCOPanopticEvaluator, DatasetEvaluator
from detectron2.utils import comm

from sunet.data.records import Dataset
from sunet.data.registry import register_dataset
from sunet.evaluation.pq import (
    WORST_IMAGES,
    Outcome,
    Results,
    image_badness,
    match_segments,
    summarize,
)
from sunet.structures.runs import Runs
from sunet.structures.segments import Panoptic

Samples = list[dict[str, Any]]
T = TypeVar("T")


def gather(items: list[T]) -> list[T]:
    """All processes' items, in the data set's order, on the main process; elsewhere nothing."""
    return [item for share in comm.gather(items) for item in share]


class PanopticQualityEvaluator(COCOPanopticEvaluator):
    """PQ, SQ and RQ without panopticapi or temporary files. It leaves the outputs unchanged.

    Attributes:
        outcomes: after `evaluate`, what became of each image's segments.
        worst: after `evaluate`, the predictions of at least the worst images, by their position.
    """

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(register_dataset(dataset))
        self.labels = dataset.labels
        self.reset()

    def reset(self) -> None:
        self.outcomes: list[list[Outcome]] = []
        self.worst: dict[int, Panoptic] = {}
        self._badness: list[float] = []

    def process(self, inputs: Samples, outputs: Samples) -> None:
        for sample, output in zip(inputs, outputs):
            prediction = Panoptic.from_output(output, self.labels)
            self.outcomes.append(match_segments(sample["truth"], prediction))
            self._badness.append(image_badness(self.outcomes[-1]))
            self.worst[len(self.outcomes) - 1] = prediction
            if len(self.worst) > WORST_IMAGES:
                del self.worst[min(self.worst, key=lambda n: (self._badness[n], -n))]

    def evaluate(self) -> Results | None:
        kept = gather([self.worst.get(n) for n in range(len(self.outcomes))])
        self.worst = {n: prediction for n, prediction in enumerate(kept) if prediction}
        self.outcomes = gather(self.outcomes)
        if not comm.is_main_process():
            return None
        everything = (outcome for image in self.outcomes for outcome in image)
        return {"panoptic_seg": summarize(everything, self.labels)}


class SemanticIoUEvaluator(DatasetEvaluator):
    """IoU of the semantic branch on labelled pixels.

    mIoU averages the classes that occur in the truth or are predicted on labelled pixels, as
    Cityscapes does. With `merged_things`, all things are one class, as for Panoptic FPN.
    """

    def __init__(self, dataset: Dataset, merged_things: bool = False) -> None:
        labels = dataset.labels
        self.names = [labels.unique_name(category) for category in labels.categories]
        if merged_things:
            self.names[len(labels.stuff) :] = ["things"]
        self.channels = {id: min(c, len(self.names) - 1) for id, c in labels.channel.items()}
        self.reset()

    def reset(self) -> None:
        self.confusion = np.zeros((len(self.names), len(self.names)), dtype=np.int64)

    def process(self, inputs: Samples, outputs: Samples) -> None:
        for sample, output in zip(inputs, outputs):
            predicted = output.get("sem_seg_labels")
            predicted = output["sem_seg"].argmax(dim=0) if predicted is None else predicted
            channel_of = sample["truth"].channels(self.channels)
            overlaps = sample["truth"].runs.overlaps(Runs(predicted.cpu().numpy()))
            for (id, predicted_channel), pixels in overlaps.items():
                if id in channel_of:
                    self.confusion[channel_of[id], predicted_channel] += pixels

    def evaluate(self) -> Results | None:
        shares = gather([self.confusion])
        if not comm.is_main_process():
            return None
        confusion = np.sum(shares, axis=0)
        correct = confusion.diagonal()
        union = confusion.sum(axis=0) + confusion.sum(axis=1) - correct
        ious = {
            f"IoU-{name}": float(100 * hits / pixels)
            for name, hits, pixels in zip(self.names, correct, union)
            if pixels
        }
        means = {
            "mIoU": sum(ious.values()) / len(ious) if ious else np.nan,
            "pACC": float(100 * correct.sum() / max(confusion.sum(), 1)),
        }
        return {"sem_seg": means | ious}
