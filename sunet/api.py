"""The product: each command as a function that returns a value, and raises `InputError`.

Those that read labels take the commands' data options as keywords: `stuff`, `images`, `format`,
`unlabelled`, `keep_empty` and `exif`. docs/data.md explains them.
"""

import logging
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from sunet.checkpoint.seen import seen_pictures
from sunet.checkpoint.sharing import export_weights
from sunet.config import ConfigSource, Overrides, as_dict
from sunet.config.node import as_names
from sunet.data.checks import open_labelled
from sunet.data.records import ReadOptions
from sunet.data.splits import unseen_part
from sunet.data.survey import Survey, check_dataset
from sunet.engine import trainer
from sunet.engine.evaluation import evaluate_all
from sunet.engine.int8 import export_int8
from sunet.engine.launch import Cluster, launch
from sunet.engine.starting_config import starting_config
from sunet.engine.trainer import Run
from sunet.evaluation.report import write_report
from sunet.evaluation.scoring import score_files
from sunet.evaluation.tables import format_evaluation
from sunet.inference.backends.onnx_export import export_onnx
from sunet.inference.batch import predict_files
from sunet.inference.predictor import Predictor, with_switches
from sunet.inference.trained_model import TrainedModel
from sunet.inference.writers import DEFAULT_KINDS
from sunet.utils.devices import default_device
from sunet.utils.errors import InputError
from sunet.utils.logs import log_to_terminal
from sunet.visualization.overlay import draw_overlay

logger = logging.getLogger(__name__)

Source = str | PathLike
Scores = dict[str, float]


def train(
    data: Source | Iterable[Source],
    out: Source,
    val: Source | Iterable[Source] | None = None,
    steps: int | None = None,
    config: ConfigSource | None = None,
    start: Source | None = None,
    overrides: Overrides = (),
    *,
    resume: bool = False,
    val_images: Source | None = None,
    num_gpus: int = 1,
    imports: Sequence[str] = (),
    **reading: Any,
) -> Run:
    """Train on one data set or several. Progress is printed, unless you have set up logging.

    Args:
        val: the data to validate on. By default, the folder's own split or a held-out tenth.
        steps: fit the schedule into this many steps.
        config: a shipped name, a file or a `CfgNode`.
        start: a model to start from, with its own config unless `config` is given.
        overrides: `[KEY, VALUE, ...]` or a dict, to change in the config.
        resume: continue from the last checkpoint in `out`, if there is one.
        num_gpus: how many GPUs to use or, without any, CPU processes.
        imports: modules with parts of your own, which each process must import.
    """
    cluster, changes = Cluster(num_gpus, imports=imports), as_dict(overrides)
    if steps is not None and (
        steps < 1 or str(changes.get("SOLVER.MAX_ITER", steps)) != str(steps)
    ):
        raise InputError(f"--steps is {steps}; give 1 or more, and no other SOLVER.MAX_ITER")
    given = {name: getattr(_options(reading), name) for name, v in reading.items() if v is not None}
    given |= {"val_images": Path(val_images)} if val_images else {}
    changes |= {f"SUNET.DATA.{name.upper()}": value for name, value in given.items()}
    changes |= {"OUTPUT_DIR": Path(out), "DATASETS.TRAIN": _names(data)}
    changes |= {"DATASETS.TEST": _names(val)} if val else {}
    with log_to_terminal(sys.stdout, unless_set_up=True):
        cfg = starting_config(Path(out), config, start, resume, changes)
        return launch(partial(trainer.train, cfg, resume, steps), cluster, cfg.MODEL.DEVICE)


def evaluate(
    model: Source,
    data: Source,
    out: Source | None = None,
    *,
    all_images: bool = False,
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    conf: float | None = None,
    scale: float | None = None,
    tta: bool = False,
    compile: bool = False,
    num_gpus: int = 1,
    imports: Sequence[str] = (),
    **reading: Any,
) -> Scores:
    """A model's scores, such as "PQ", "PQ-road", "AP" and "mIoU". The report goes into `out`.

    Pictures that the model was trained on are left out, unless `all_images` asks for them.
    """
    cluster, changes = (
        Cluster(num_gpus, imports=imports),
        with_switches(overrides, conf, scale, tta, compile),
    )
    job = partial(_evaluate, model, config, changes, str(data), reading, all_images, out)
    return launch(job, cluster, changes.get("MODEL.DEVICE", default_device()))


def predict(
    model: Source,
    inputs: Source | Iterable[Source],
    out: Source,
    *,
    save: str | Sequence[str] = DEFAULT_KINDS,
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    conf: float | None = None,
    scale: float | None = None,
    tta: bool = False,
    compile: bool = False,
    num_gpus: int = 1,
    imports: Sequence[str] = (),
    **reading: Any,
) -> Path:
    """Label pictures, videos, folders or a data set into the folder `out`, which is returned.

    For results in memory, use `Predictor`.
    """
    cluster, changes = (
        Cluster(num_gpus, imports=imports),
        with_switches(overrides, conf, scale, tta, compile),
    )
    job = partial(
        _predict, model, config, changes, _names(inputs), Path(out), as_names(save), reading
    )
    launch(job, cluster, changes.get("MODEL.DEVICE", default_device()))
    return Path(out)


def check(data: Source, out: Source | None = None, **reading: Any) -> Survey:
    """What a data set holds, and its `problems`. `out` gets its labels drawn over its pictures."""
    return check_dataset(str(data), _options(reading), Path(out) if out else None, draw_overlay)


def score(
    truth: Source,
    prediction: Source,
    against: Source | None = None,
    *,
    out: Source | None = None,
    **reading: Any,
) -> Scores:
    """PQ of any model's COCO panoptic output. The report goes into `out`.

    Args:
        against: a second prediction to compare with. The scores then also have "PQ_difference",
            and the ends of its 95% interval as "PQ_difference_low" and "PQ_difference_high".
    """
    other = Path(against) if against else None
    evaluation = score_files(str(truth), Path(prediction), _options(reading), other)
    logger.info(format_evaluation(evaluation))
    if out:
        logger.info(f"\nReport: {write_report(Path(out), evaluation)}")
    differences = {
        f"{name}_difference{'' if part == 'difference' else f'_{part}'}": value
        for name, parts in (evaluation.difference or {}).items()
        for part, value in parts.items()
    }
    return evaluation.scores | differences


def export(
    model: Source,
    out: Source,
    *,
    int8: Source | None = None,
    config: ConfigSource | None = None,
    overrides: Overrides = (),
    **reading: Any,
) -> Path:
    """Write a model to hand on: its weights alone as `.pth`, or all of it as `.onnx`.

    Args:
        int8: the data on which to calibrate an ONNX file in 8 bits, and to score it.
    """
    out, options = Path(out), _options(reading)
    suffixes = (".onnx",) if int8 else (".pth", ".onnx")
    if out.suffix.lower() not in suffixes or Path(model).suffix.lower() == ".onnx":
        raise InputError(f"{out}: export reads a checkpoint, and writes {' or '.join(suffixes)}")
    if int8:
        export_int8(str(model), out, config, overrides, str(int8), options)
    else:
        write = export_weights if out.suffix.lower() == ".pth" else export_onnx
        write(str(model), out, config, overrides)
    logger.info(f"Wrote {out}")
    return out


def _evaluate(
    source: Source,
    config: ConfigSource | None,
    changes: dict[str, Any],
    data: str,
    reading: dict[str, Any],
    all_images: bool,
    out: Source | None,
) -> Scores:
    model = TrainedModel.load(source, config, changes)
    dataset = open_labelled(data, _options(reading, known=model.labels))
    dataset = unseen_part(dataset, seen_pictures(model.description), keep_all=all_images)
    return evaluate_all(model, [dataset], Path(out) if out else None)


def _predict(
    source: Source,
    config: ConfigSource | None,
    changes: dict[str, Any],
    inputs: list[str],
    out: Path,
    save: Sequence[str],
    reading: dict[str, Any],
) -> None:
    predictor = Predictor(source, changes, config=config)
    predict_files(
        predictor, inputs, out, _options(reading, known=predictor.labels, whole=True), save
    )


def _options(reading: dict[str, Any], **fixed: Any) -> ReadOptions:
    """The data keywords as Python users write them: `stuff` may also be "road,sky"."""
    values = {name: value for name, value in reading.items() if value is not None}
    if "stuff" in values:
        values["stuff"] = as_names(values["stuff"])
    if "images" in values:
        values["images"] = Path(values["images"])
    return ReadOptions(**values, **fixed)


def _names(sources: Source | Iterable[Source]) -> list[str]:
    return [str(sources)] if isinstance(sources, str | PathLike) else list(map(str, sources))
