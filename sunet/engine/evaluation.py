"""Evaluating a model on data sets, for the trainer and for both commands."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm, events
from tqdm import tqdm

from sunet.data.loaders import EvaluationBatches
from sunet.data.records import Dataset
from sunet.evaluation.curves import History
from sunet.evaluation.evaluators import PanopticEvaluator
from sunet.evaluation.report import write_report
from sunet.evaluation.summary import Evaluation
from sunet.evaluation.tables import format_evaluation
from sunet.inference.trained_model import TrainedModel
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED
from sunet.utils.tables import format_score, format_table

logger = logging.getLogger(__name__)


class Measured(NamedTuple):
    evaluation: Evaluation
    ms_per_image: float


def evaluate_all(
    model: TrainedModel,
    datasets: Sequence[Dataset],
    out: Path | None = None,
    history: History | None = None,
) -> dict[str, float]:
    """Log each data set's tables, write its report under `out`, and return the mean scores.

    Args:
        history: of the run that this evaluation ends.
    """
    found = measure_all(model, datasets)
    scores = mean_scores(found)
    if history and history.loss and found:
        history = replace(history, pq=[*history.pq, (history.loss[-1][0], scores["PQ"])])
    for number, (evaluation, milliseconds) in enumerate(found, 1):
        dataset, network = evaluation.dataset, model.network
        print_csv_format(evaluation.results)
        logger.info(f"\nResults on {dataset.name} ({len(dataset.records)} images)\n")
        logger.info(format_evaluation(evaluation))
        logger.info(f"\n{_paper_row(evaluation.scores, milliseconds, model)}")
        if out:
            folder = out / f"{number}_{Path(dataset.name).stem}" if len(found) > 1 else out
            cost = {"ms_per_image": milliseconds, "parameters": network.parameter_count}
            page = write_report(
                folder, evaluation, cost | {"precision": network.precision}, history
            )
            logger.info(f"\nReport: {page}")
    if history and (overfitting := history.overfitting()):
        logger.warning(overfitting)
    return scores


def measure_all(model: TrainedModel, datasets: Sequence[Dataset]) -> list[Measured]:
    """Each data set's evaluation on the main process, and none on the others.

    During training, the scores also go to Detectron2's event writers.
    """
    found = [measured for dataset in datasets if (measured := _measure(model, dataset))]
    if found and events._CURRENT_STORAGE_STACK:
        by_name = {evaluation.dataset.name: evaluation.results for evaluation, _ in found}
        results = by_name if len(found) > 1 else found[0].evaluation.results
        events.get_event_storage().put_scalars(
            **flatten_results_dict(results), smoothing_hint=False
        )
    return found


def mean_scores(found: Sequence[Measured]) -> dict[str, float]:
    """Each score's mean over the data sets that have it."""
    values = defaultdict(list)
    for evaluation, _ in found:
        for name, value in evaluation.scores.items():
            values[name].append(value)
    return {name: statistics.fmean(own) for name, own in values.items()}


def _measure(model: TrainedModel, dataset: Dataset) -> Measured | None:
    """Score in the data set's own classes."""
    known, model, seconds = model.labels, model.adapted_to(dataset), []

    def run(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
        start = time.perf_counter()
        outputs = model.predict_batch(samples, "compact")  # It ends by waiting on the device.
        seconds.append(time.perf_counter() - start)
        return outputs

    evaluator = PanopticEvaluator(dataset, model.cfg.SUNET.MERGED_THINGS)
    batches = EvaluationBatches(model.cfg, dataset)
    if len(batches):
        hidden = None if comm.is_main_process() else True
        progress = tqdm(batches, "Evaluating", unit="image", leave=False, disable=hidden)
        inference_on_dataset(run, progress, evaluator)
    else:  # There are fewer images than processes.
        evaluator.evaluate()
    if not comm.is_main_process():
        return None
    listed = {*find_channels(known, dataset.labels).values(), known.channel.get(UNLABELLED.id)}
    hidden_classes = [c.name for channel, c in enumerate(known.categories) if channel not in listed]
    evaluator.evaluation.foreign_classes = hidden_classes
    return Measured(evaluator.evaluation, 1000 * statistics.median(seconds))


def _paper_row(scores: dict[str, float], milliseconds: float, model: TrainedModel) -> str:
    names = ("PQ", "SQ", "RQ", "PQ_th", "PQ_st", "AP", "mIoU")
    row = {name: format_score(scores.get(name)) for name in names}
    row["Params"] = f"{model.network.parameter_count / 1e6:.3f} M"
    row["Time per image"] = f"{milliseconds:.0f} ms"
    row["Precision"] = f"{model.network.precision} on {model.network.device}"
    return format_table([list(row.values())], list(row))
