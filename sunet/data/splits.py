"""The data sets that a config trains and evaluates on."""

import logging
from dataclasses import replace
from pathlib import Path

from detectron2.config import CfgNode

from sunet.data.catalog import open_dataset, own_validation_split
from sunet.data.checks import check_stuff_names, labelled_part
from sunet.data.records import Dataset, ReadOptions, split_records
from sunet.structures.labels import LabelSpace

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


def set_aside_validation(cfg: CfgNode, dataset: Dataset) -> tuple[Dataset, Dataset | None]:
    """The folder's own validation split if it has one, and else a held-out share of the images."""
    if own := own_validation_split(dataset, read_options(cfg, "val", dataset.labels)):
        logger.info(f"No --val was given: validating on the val split in {dataset.name}")
        return dataset, labelled_part(own)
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
