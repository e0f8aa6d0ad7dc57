"""`sunet export --int8`: calibrating on the user's pictures, and showing what it costs there."""

import logging
from dataclasses import replace
from pathlib import Path

from sunet.checkpoint.seen import seen_pictures
from sunet.config import ConfigSource, Overrides
from sunet.data.catalog import find_dataset
from sunet.data.checks import open_labelled
from sunet.data.records import ReadOptions, make_record, read_truth
from sunet.data.splits import unseen_part
from sunet.engine.evaluation import measure_all
from sunet.inference.backends.onnx_export import export_onnx
from sunet.inference.trained_model import TrainedModel
from sunet.io.pictures import find_files
from sunet.utils.errors import InputError
from sunet.utils.tables import format_score, format_table

logger = logging.getLogger(__name__)

SHOWN = ("PQ", "PQ_th", "PQ_st", "AP", "mIoU")


def export_int8(
    source: str,
    out: Path,
    config: ConfigSource | None,
    overrides: Overrides,
    data: str,
    options: ReadOptions,
) -> None:
    """Where `data` has splits, it calibrates on that for training, and scores on the other."""
    model = TrainedModel.load(source, config, overrides)
    options = replace(options, known=model.labels)
    dataset = find_dataset(data, replace(options, split="train"))
    photos = find_files(Path(data)) if dataset is None and Path(data).is_dir() else []
    records = dataset.records if dataset else [make_record(p, p.stem, read_truth) for p in photos]
    if not records:
        raise InputError(f"{data}: neither a data set nor a folder of pictures")
    if not (dataset and dataset.has_labels):
        export_onnx(source, out, config, overrides, records)
        logger.warning(f"{data}: has no labels, so what int8 costs in accuracy is not measured")
        return

    scored = unseen_part(open_labelled(data, options), seen_pictures(model.description))
    export_onnx(source, out, config, overrides, records)
    rows = []
    for name, own in ((source, model), (str(out), TrainedModel.load(out))):
        ((evaluation, milliseconds),) = measure_all(own, [scored])
        scores = [format_score(evaluation.scores.get(score)) for score in SHOWN]
        rows.append([name, own.network.precision, *scores, f"{milliseconds:.0f}"])
    table = format_table(rows, ["Model", "Precision", *SHOWN, "ms per image"])
    logger.info(f"\nOn {scored.name} ({len(scored.records)} images)\n\n{table}\n")
