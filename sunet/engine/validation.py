"""Validation during a run, and the choice of its best weights."""

import logging
import math
from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.utils import comm

from sunet.checkpoint.sources import BEST
from sunet.checkpoint.weights import read_content
from sunet.data.records import Dataset
from sunet.engine.evaluation import mean_scores, measure_all
from sunet.engine.run_folder import RunFolder
from sunet.inference.trained_model import TrainedModel
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)


def validation_pq(model: TrainedModel, datasets: Sequence[Dataset]) -> float:
    """The mean PQ over the data sets. It is NaN in all processes but the main one."""
    return mean_scores(measure_all(model, datasets)).get("PQ", math.nan)


def rescore_best(folder: RunFolder, cfg: CfgNode, datasets: Sequence[Dataset]) -> float:
    """The PQ of a resumed run's best weights on today's validation sets, which may be others."""
    path = folder.path / BEST
    try:
        content, model = read_content(str(path), path), TrainedModel.load(path, cfg)
    except InputError:  # A file that is absent or damaged gives way to any other weights.
        return -math.inf
    pq = validation_pq(model, datasets)
    if comm.is_main_process() and not math.isclose(pq, content["pq"], abs_tol=0.05):
        logger.warning(
            f"The validation data or its settings have changed: {BEST} scored "
            f"{content['pq']:.1f}, and now scores {pq:.1f}. The best weights are chosen anew"
        )
        folder.save(BEST, content | {"pq": pq})
    return pq
