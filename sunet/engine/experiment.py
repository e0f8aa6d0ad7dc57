"""What `train_net.py` does: all that it needs is in the config."""

from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from sunet.checkpoint.seen import seen_pictures
from sunet.data.splits import open_test_sets, unseen_part
from sunet.engine.evaluation import evaluate_all
from sunet.engine.run_folder import RunFolder
from sunet.engine.trainer import train
from sunet.inference.trained_model import TrainedModel
from sunet.utils.errors import InputError
from sunet.utils.logs import log_to_file


def run_experiment(cfg: CfgNode, resume: bool, eval_only: bool) -> dict[str, float]:
    """Train or, with `eval_only`, score `MODEL.WEIGHTS` on `DATASETS.TEST`."""
    if not eval_only:
        return train(cfg, resume).scores
    latest = RunFolder(cfg.OUTPUT_DIR).latest() if resume else None
    if latest is None and not cfg.MODEL.WEIGHTS:
        raise InputError("--eval-only needs trained weights: set MODEL.WEIGHTS")
    if not cfg.DATASETS.TEST:
        raise InputError("DATASETS.TEST is empty: there is nothing to evaluate on")
    model = TrainedModel.load(latest.path if latest else cfg.MODEL.WEIGHTS, cfg)
    seen = seen_pictures(model.description)
    datasets = [unseen_part(dataset, seen) for dataset in open_test_sets(cfg, model.labels)]
    with log_to_file(cfg.OUTPUT_DIR, comm.get_rank()):
        return evaluate_all(model, datasets, Path(cfg.OUTPUT_DIR) / "inference")
