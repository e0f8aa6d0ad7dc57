"""The data sets that a config trains and validates on. No picture is on both sides."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode

from sunet.config.node import as_names
from sunet.data.catalog import open_dataset, open_datasets, own_validation_split
from sunet.data.checks import check_before_training, check_stuff_names, labelled_part
from sunet.data.fingerprints import SIMILAR, Gallery, fingerprints
from sunet.data.holdout import choose_held_out
from sunet.data.records import Dataset, ReadOptions
from sunet.structures.joint_labels import common_name, join
from sunet.structures.labels import UNLABELLED, LabelSpace
from sunet.structures.standard_labels import coco_labels
from sunet.utils.errors import name_some

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Splits:
    """A run's data, checked.

    Attributes:
        labels: the classes of all training sets together.
        seen: the fingerprints of all that the model will have been trained on.
    """

    train: list[Dataset]
    validation: list[Dataset]
    labels: LabelSpace
    seen: np.ndarray


def read_options(cfg: CfgNode, split: str, known: LabelSpace | None = None) -> ReadOptions:
    """The options that the keys of the same names under `SUNET.DATA` hold."""
    data = cfg.SUNET.DATA
    values = {f.name: data[f.name.upper()] for f in fields(ReadOptions) if f.name.upper() in data}
    images = data.IMAGES if split == "train" else data.VAL_IMAGES
    values["images"] = Path(images) if images else None
    values["stuff"] = None if data.STUFF is None else as_names(data.STUFF)
    return ReadOptions(split=split, known=known, **values)


def open_splits(cfg: CfgNode, seen: np.ndarray, start: LabelSpace | None = None) -> Splits:
    """Open `DATASETS.TRAIN`, and `DATASETS.TEST` or else what can be set aside from the former.

    Args:
        seen: the fingerprints of the pictures that the starting weights were trained on.
        start: the classes of those weights.
    """
    train = open_train_sets(cfg, start)
    labels = join([dataset.labels for dataset in train])
    validation = open_test_sets(cfg, labels)
    for dataset in train:
        check_before_training(dataset, whole=False)
    prints = [fingerprints(dataset.records) for dataset in train]
    if not validation and cfg.SUNET.DATA.HOLDOUT:
        for n, dataset in enumerate(train):
            options = _validation_options(cfg, dataset.labels)
            images = options.images or read_options(cfg, "train").images
            if own := own_validation_split(dataset, replace(options, images=images)):
                logger.info(f"No --val was given: validating on the val split in {dataset.name}")
                validation.append(labelled_part(own))
                continue
            taken = Gallery(np.concatenate([seen, *prints[:n], *prints[n + 1 :]])).holds(prints[n])
            held_out = _hold_out(dataset, cfg.SUNET.DATA.HOLDOUT, prints[n], taken)
            train[n], prints[n] = _part(dataset, ~held_out), prints[n][~held_out]
            if held_out.any():
                validation.append(_part(dataset, held_out, " (held out)"))
    for dataset in validation:
        check_before_training(dataset, whole=True)
    seen = np.concatenate([seen, *prints])
    return Splits(train, [unseen_part(dataset, seen) for dataset in validation], labels, seen)


def open_train_sets(cfg: CfgNode, start: LabelSpace | None = None) -> list[Dataset]:
    """Where the files do not mark their stuff, that of the `start` classes stays stuff."""
    given = read_options(cfg, "train")
    datasets = open_datasets(cfg.DATASETS.TRAIN, given)
    # COCO's stuff has names such as "fruit", which are more likely a user's things, so it counts
    # only where nothing else tells. An empty --stuff says that there is none.
    is_told = given.stuff is not None or not any(dataset.problems for dataset in datasets)
    if start and given.stuff != () and not (is_told and start == coco_labels()):
        names = [name for c in start.stuff for name in (c.name, common_name(c.name))]
        options = replace(given, stuff=(*(given.stuff or ()), *names))
        datasets = open_datasets(cfg.DATASETS.TRAIN, options)
    check_stuff_names(datasets, replace(given, known=start))
    return [labelled_part(dataset) for dataset in datasets]


def open_test_sets(cfg: CfgNode, known: LabelSpace) -> list[Dataset]:
    """Pictures that are not where their layout says are also sought beside those for training."""
    options, datasets = _validation_options(cfg, known), []
    for dataset in open_datasets(cfg.DATASETS.TEST, options) if cfg.DATASETS.TEST else ():
        lost = not any(Path(record["file_name"]).is_file() for record in dataset.records[:10])
        if lost and cfg.SUNET.DATA.IMAGES and not options.images:
            beside = replace(options, images=Path(cfg.SUNET.DATA.IMAGES))
            dataset = open_dataset(dataset.name, beside)
        if not dataset.lists_classes:  # A false object counts, even if no true one is of its class.
            categories = (known.by_id | dataset.labels.by_id).values()
            labels = LabelSpace(set(categories) - {UNLABELLED}, dataset.labels.background)
            dataset = replace(dataset, labels=labels)
        datasets.append(labelled_part(dataset))
    return datasets


def _validation_options(cfg: CfgNode, known: LabelSpace) -> ReadOptions:
    """What is stuff in training is stuff in validation."""
    options = read_options(cfg, "val", known)
    return replace(options, stuff=(*(options.stuff or ()), *(c.name for c in known.stuff)))


def unseen_part(dataset: Dataset, seen: np.ndarray, keep_all: bool = False) -> Dataset:
    """The images that have no copy among the `seen` fingerprints.

    With `keep_all`, or if there are no others, the set stays whole, and its name says what it is.
    """
    if not seen.any():
        return dataset
    gallery, prints = Gallery(seen), fingerprints(dataset.records)
    known = gallery.holds(prints)
    if (alike := gallery.holds(prints, SIMILAR) & ~known).any():
        logger.warning(
            f"{dataset.name}: {_some(dataset, alike)} show nearly the same as a training picture, "
            "which flatters the scores"
        )
    if not known.any():
        return dataset
    finding = f"{dataset.name}: {_some(dataset, known)} are also trained on"
    if keep_all or known.all():
        logger.warning(f"{finding}, so its scores do not tell how the model does on new ones")
        return replace(dataset, name=f"{dataset.name} (with training pictures)")
    logger.warning(
        f"{finding}. Scoring only the {(~known).sum()} that are held out; "
        "`sunet eval --all-images` scores all"
    )
    return _part(dataset, ~known, "" if dataset.name.endswith(" (held out)") else " (held out)")


def _hold_out(dataset: Dataset, share: float, prints: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """(N,) bool, true of the images to validate on."""
    images = len(dataset.records)
    chosen = choose_held_out(dataset, share, prints, taken)
    if chosen:
        logger.info(
            f"No --val was given: holding out {len(chosen)} of the {images} images of "
            f"{dataset.name} for validation, the same ones in every run"
        )
    else:
        new = "images that were never trained on" if taken.any() else "images"
        logger.warning(f"{dataset.name}: too few {new} to hold any out. Give --val")
    return np.isin(np.arange(images), list(chosen))


def _some(dataset: Dataset, chosen: np.ndarray) -> str:
    names = name_some(record["name"] for record in _part(dataset, chosen).records)
    return f"{chosen.sum()} of its {len(chosen)} pictures ({names})"


def _part(dataset: Dataset, chosen: np.ndarray, note: str = "") -> Dataset:
    records = [dataset.records[n] for n in np.flatnonzero(chosen)]
    return replace(dataset, name=dataset.name + note, records=records)
