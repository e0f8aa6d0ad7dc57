"""A Detectron2 evaluator for PQ, mask AP and mIoU, which counts in memory, one image at a time."""

from functools import partial
from typing import Any

from detectron2.evaluation import COCOPanopticEvaluator
from detectron2.utils import comm

from sunet.data.records import Dataset
from sunet.data.registry import register_dataset
from sunet.evaluation.ap import Judged, MaskAP
from sunet.evaluation.iou import Pixels, SemanticIoU
from sunet.evaluation.panels import shrink_for_panel
from sunet.evaluation.pq import WORST_IMAGES, Outcome, Results, image_badness, match_segments
from sunet.evaluation.summary import Evaluation
from sunet.structures.segments import Panoptic


class PanopticEvaluator(COCOPanopticEvaluator):
    """Scores without panopticapi or temporary files, and leaves the outputs unchanged.

    The inputs come from `PanopticMapper`, with the "truth" in them. The outputs are in the data
    set's own classes, at either the "compact" or the "dense" level of detail.

    Attributes:
        evaluation: after `evaluate`, all that was found; on the main process only.
    """

    evaluation: Evaluation

    def __init__(self, dataset: Dataset, merged_things: bool = False) -> None:
        super().__init__(register_dataset(dataset))
        self.dataset = dataset
        self._ap = MaskAP.for_dataset(dataset)
        self._iou = SemanticIoU(dataset.labels, merged_things)
        self.reset()

    def reset(self) -> None:
        self._outcomes: list[list[Outcome]] = []
        self._judged: list[Judged] = []
        self._pixels: list[Pixels] = []
        self._badness: list[float] = []
        self._worst: dict[int, Panoptic] = {}

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for sample, output in zip(inputs, outputs):
            prediction = Panoptic.from_output(output, self.dataset.labels)
            self._outcomes.append(match_segments(sample["truth"], prediction))
            self._keep_if_among_worst(prediction)
            if self.dataset.labels.things:
                self._judged.append(self._ap.count(sample, output["instances"]))
            channels = output.get("sem_seg_labels")
            channels = output["sem_seg"].argmax(dim=0) if channels is None else channels
            self._pixels.append(self._iou.count(sample["truth"], channels.cpu().numpy()))

    def evaluate(self) -> Results | None:
        worst = _gather([self._worst.get(n) for n in range(len(self._outcomes))])
        outcomes = _gather(self._outcomes)
        judged, pixels = _gather(self._judged), _gather(self._pixels)
        if not comm.is_main_process():
            return None
        tasks: dict[str, Any] = {"segm": (self._ap, judged)} if judged else {}
        tasks["sem_seg"] = self._iou, pixels
        self.evaluation = Evaluation(
            self.dataset,
            outcomes,
            {n: prediction for n, prediction in enumerate(worst) if prediction}.__getitem__,
            {task: metric.summarize(counts) for task, (metric, counts) in tasks.items()},
            [partial(metric.resample, counts) for metric, counts in tasks.values()],
        )
        return self.evaluation.results

    def _keep_if_among_worst(self, prediction: Panoptic) -> None:
        position = len(self._badness)
        self._badness.append(image_badness(self._outcomes[position]))
        self._worst[position] = prediction
        if len(self._worst) > WORST_IMAGES:
            del self._worst[min(self._worst, key=lambda n: (self._badness[n], -n))]
        if position in self._worst:
            self._worst[position] = shrink_for_panel(prediction, self.dataset.labels)


def _gather[T](items: list[T]) -> list[T]:
    """All processes' items, in the data set's order, on the main process; elsewhere nothing."""
    return [item for share in comm.gather(items) for item in share]
