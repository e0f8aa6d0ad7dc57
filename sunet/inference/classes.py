"""Fitting a model to classes: its heads to those it learns, its outputs to a data set's."""

import logging

from detectron2.config import CfgNode

from sunet.data.records import Dataset
from sunet.modeling.class_view import ClassView
from sunet.structures.joint_labels import find_channels
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.utils.errors import InputError, name_some

logger = logging.getLogger(__name__)


def class_view(model: LabelSpace, dataset: Dataset, merged_things: bool) -> ClassView | None:
    """Report in a data set's classes, and never predict one that it lacks."""
    labels = dataset.labels
    if labels == model:
        return None
    channels = find_channels(model, labels)
    unknown = [c.name for c in labels.categories if c.id not in channels and c != UNLABELLED]
    if not channels.keys() - {UNLABELLED.id}:
        raise InputError(
            f"{dataset.name}: the model knows none of its classes ({name_some(unknown)}). "
            f"It has {name_some(category.name for category in model.categories)}"
        )
    if unknown:
        logger.warning(f"{dataset.name}: the model cannot predict {name_some(unknown)}")
    first_thing = len(model.stuff)
    stuff = [channels.get(category.id, -1) for category in labels.stuff]
    things = [channels.get(c.id, first_thing - 1) - first_thing for c in labels.things]
    return ClassView(stuff, things, merged_things)


def set_class_counts(cfg: CfgNode, labels: LabelSpace) -> None:
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(labels.things)
    cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES = (
        len(labels.stuff) + 1 if cfg.SUNET.MERGED_THINGS else len(labels)
    )
