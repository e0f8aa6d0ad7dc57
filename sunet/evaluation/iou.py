"""IoU of the semantic branch, class by class."""

from collections import defaultdict

import numpy as np

from sunet.evaluation.bootstrap import Resampled, class_sums, mean_over_classes, percent
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.structures.runs import Runs
from sunet.structures.segments import Panoptic

Pixels = dict[int, list[int]]  # of one image, by channel: how many are right, true and predicted


class SemanticIoU:
    """Counts on every pixel that is not void in the truth, its background included.

    mIoU averages the classes that are true or predicted there, as Cityscapes does. The background
    is not one of them: a class painted over it loses IoU, and leaving it open earns none. With
    `merged_things`, all things are one class, as for Panoptic FPN.
    """

    def __init__(self, labels: LabelSpace, merged_things: bool = False) -> None:
        names = [labels.unique_name(category) for category in labels.categories]
        if merged_things and labels.things:
            names[len(labels.stuff) :] = ["things"]
        self.channels = {id: min(c, len(names) - 1) for id, c in labels.channel.items()}
        self.background = self.channels.setdefault(UNLABELLED.id, -1)
        self.names = {c: name for c, name in enumerate(names) if c != self.background}

    def count(self, truth: Panoptic, predicted: np.ndarray) -> Pixels:
        """`predicted` is (H, W) channels, with -1 for none of the classes."""
        channel_of = truth.channels(self.channels)
        pixels: Pixels = defaultdict(lambda: [0, 0, 0])
        for (id, channel), shared in truth.runs.overlaps(Runs(predicted)).items():
            if id in channel_of:
                channel = channel if channel in self.names else self.background
                pixels[channel][0] += shared * (channel == channel_of[id])
                pixels[channel_of[id]][1] += shared
                pixels[channel][2] += shared
        return dict(pixels)

    def summarize(self, images: list[Pixels]) -> dict[str, float]:
        ious = self._ious(images, np.ones((1, len(images))))
        right, true = (sum(p[n] for image in images for p in image.values()) for n in (0, 1))
        means = {"mIoU": float(mean_over_classes(ious)[0]), "pACC": 100 * right / max(true, 1)}
        by_name = zip(self.names.values(), ious[:, 0].tolist())
        return means | {f"IoU-{name}": iou for name, iou in by_name if not np.isnan(iou)}

    def resample(self, images: list[Pixels], draws: np.ndarray) -> Resampled:
        return {"mIoU": mean_over_classes(self._ious(images, draws))}

    def _ious(self, images: list[Pixels], draws: np.ndarray) -> np.ndarray:
        """(classes, B)"""
        right, true, predicted = class_sums(images, list(self.names), 3, draws)
        return percent(right, true + predicted - right)
