"""The data sets that a config trains and evaluates on."""

import logging
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from sunet.data.catalog import open_dataset, resolve
from sunet.data.checks import labelled_part
from sunet.data.records import Dataset, ReadOptions, composed, split_records
from sunet.errors import InputError, name_some
from sunet.labels import LabelSpace

logger = logging.getLogger(__name__)

MOST_HELD_OUT = 1000


def read_options(cfg: CfgNode, split: str, known: LabelSpace | None = None) -> ReadOptions:
    data = cfg.SUNET.DATA
    images = data.IMAGES if split == "train" else data.VAL_IMAGES
    stuff = None if data.STUFF is None else tuple(data.STUFF)
    return ReadOptions(split, Path(images) if images else None, stuff, known)


def open_train_sets(cfg: CfgNode) -> list[Dataset]:
    options = read_options(cfg, "train")
    datasets = [open_dataset(name, options) for name in cfg.DATASETS.TRAIN]
    check_stuff_names(datasets, options)
    return [labelled_part(dataset) for dataset in datasets]


def open_test_sets(cfg: CfgNode, known: LabelSpace) -> list[Dataset]:
    """Pictures that are not where their layout says are also sought beside those for training."""
    options, datasets = read_options(cfg, "val", known), []
    for name in cfg.DATASETS.TEST:
        dataset = open_dataset(name, options)
        lost = not any(Path(record["file_name"]).is_file() for record in dataset.records[:10])
        if lost and cfg.SUNET.DATA.IMAGES and not options.images:
            dataset = open_dataset(name, replace(options, images=Path(cfg.SUNET.DATA.IMAGES)))
        datasets.append(labelled_part(dataset))
    return datasets


def check_stuff_names(datasets: list[Dataset], options: ReadOptions) -> None:
    """A misspelt name would quietly turn a stuff class into a thing."""
    stuff = {composed(c.name) for dataset in datasets for c in dataset.labels.stuff}
    if unknown := sorted(set(map(composed, options.stuff or ())) - stuff):
        names = (c.name for dataset in datasets for c in dataset.labels.categories if c.id >= 0)
        raise InputError(
            f"{name_some(d.name for d in datasets)}: --stuff names {name_some(unknown)}, which is "
            f"no class there, or is marked as a thing. The classes are {name_some(names, 30)}"
        )


def set_aside_validation(cfg: CfgNode, dataset: Dataset) -> tuple[Dataset, Dataset | None]:
    """The folder's own validation split if it has one, and else a held-out share of the images."""
    if own := _own_validation_split(cfg, dataset):
        logger.info(f"No --val was given: validating on the val split in {dataset.name}")
        return dataset, own
    count = min(max(round(cfg.SUNET.DATA.HOLDOUT * len(dataset.records)), 1), MOST_HELD_OUT)
    if count >= len(dataset.records):
        logger.warning(f"{dataset.name}: too few images to hold any out for validation")
        return dataset, None
    rest, held_out = split_records(dataset.records, count)
    logger.info(
        f"No --val was given: holding out {count} of the {len(dataset.records)} images of "
        f"{dataset.name} for validation, the same ones in every run"
    )
    validation = replace(dataset, name=f"{dataset.name} (held out)", records=held_out)
    return replace(dataset, records=rest), validation


def _own_validation_split(cfg: CfgNode, dataset: Dataset) -> Dataset | None:
    one_file = dataset.kind != "wilddash" and not resolve(dataset.name).is_dir()
    if one_file or dataset.layout == "labelme":
        return None
    try:
        other = open_dataset(dataset.name, read_options(cfg, "val", dataset.labels))
    except InputError:  # only the training split was downloaded
        return None
    label_files = {record["pan_seg_file_name"] for record in other.records} - {None}
    if not label_files or dataset.records[0]["pan_seg_file_name"] in label_files:
        return None
    return labelled_part(other)
