"""Evaluating a model on data sets, for the trainer and for both commands."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.evaluation import DatasetEvaluators, inference_on_dataset, print_csv_format
from detectron2.utils import comm
from tqdm import tqdm

from sunet.data.loaders import EvaluationBatches
from sunet.data.records import Dataset
from sunet.evaluation.evaluators import PanopticQualityEvaluator, SemanticIoUEvaluator
from sunet.evaluation.mask_ap import mask_ap_evaluator
from sunet.evaluation.pq import Results
from sunet.evaluation.report import write_report
from sunet.evaluation.tables import format_results
from sunet.inference.trained_model import TrainedModel
from sunet.utils.tables import format_score, format_table

logger = logging.getLogger(__name__)


def evaluate_all(
    model: TrainedModel, datasets: Sequence[Dataset], out: Path | None = None
) -> list[Results]:
    """Each data set's results. With several, each report gets a folder of its own in `out`."""
    if len(datasets) == 1:
        return [evaluate(model, datasets[0], out)]
    return [
        evaluate(model, dataset, out and out / f"{n}_{Path(dataset.name).stem}")
        for n, dataset in enumerate(datasets, 1)
    ]


def flat_scores(results: Sequence[Results]) -> dict[str, float]:
    """The scores of all tasks under their own names, each a mean over the sets that have it."""
    found = defaultdict(list)
    for scores in (task for result in results for task in result.values()):
        for name, value in scores.items():
            found[name].append(value)
    return {name: statistics.fmean(values) for name, values in found.items()}


def evaluate(
    model: TrainedModel, dataset: Dataset, out: Path | None = None, quiet: bool = False
) -> Results:
    """Score in the data set's own classes, log the tables, and write the report under `out`."""
    model = model.adapted_to(dataset)
    seconds = []

    def run(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
        start = time.perf_counter()
        outputs = [model(sample, "compact") for sample in samples]  # ends by waiting on the device
        seconds.append(time.perf_counter() - start)
        return outputs

    quality = PanopticQualityEvaluator(dataset)
    evaluators = DatasetEvaluators(
        [
            quality,
            mask_ap_evaluator(dataset),
            SemanticIoUEvaluator(dataset, model.cfg.SUNET.MERGED_THINGS),
        ]
    )
    batches = EvaluationBatches(model.cfg, dataset)
    if len(batches):
        hidden = None if comm.is_main_process() else True
        progress = tqdm(batches, "Evaluating", unit="image", leave=False, disable=hidden)
        results = inference_on_dataset(run, progress, evaluators)
    else:  # there are fewer images than processes
        results = evaluators.evaluate()
    if not comm.is_main_process():
        return {}
    if quiet:
        return results

    cost = {
        "ms_per_image": 1000 * statistics.median(seconds),
        "parameters": model.network.parameter_count,
    }
    print_csv_format(results)
    logger.info(f"\nResults on {dataset.name} ({len(dataset.records)} images)\n")
    logger.info(format_results(results))
    logger.info(f"\n{_paper_row(results, cost, model)}")
    if out:
        content = {**results, "model": {**cost, "precision": model.network.precision}}
        page = write_report(out, dataset, quality.outcomes, quality.worst.__getitem__, content)
        logger.info(f"\nReport: {page}")
    return results


def _paper_row(results: Results, cost: dict[str, float], model: TrainedModel) -> str:
    scores = results["panoptic_seg"] | results["segm"] | results["sem_seg"]
    names = ("PQ", "SQ", "RQ", "PQ_th", "PQ_st", "AP", "mIoU")
    row = {name: format_score(scores[name]) for name in names}
    row["Params"] = f"{cost['parameters'] / 1e6:.3f} M"
    row["Time per image"] = f"{cost['ms_per_image']:.0f} ms"
    row["Precision"] = f"{model.network.precision} on {model.network.device}"
    return format_table([list(row.values())], list(row))
