"""Which pictures a stored model was trained on."""

from contextlib import suppress

import numpy as np
from detectron2.config import CfgNode

from sunet.checkpoint.stored import Description
from sunet.data.catalog import own_validation_split
from sunet.data.fingerprints import fingerprints, unpack
from sunet.data.holdout import held_out_count
from sunet.data.records import split_records
from sunet.data.splits import open_train_sets, read_options
from sunet.utils.errors import InputError


def seen_pictures(description: Description | None) -> np.ndarray:
    """(N, SIDE, SIDE) fingerprints. Weights from elsewhere have none."""
    if description and description.seen is None:
        with suppress(InputError):  # The training data need not be on this machine.
            return _from_paths(description.cfg)
    return unpack((description and description.seen) or b"")


def _from_paths(cfg: CfgNode) -> np.ndarray:
    """Format 1 stored only its data's paths, and held out the first images by a hash of names."""
    records, share = [], 0 if cfg.DATASETS.TEST else cfg.SUNET.DATA.HOLDOUT
    for dataset in open_train_sets(cfg) if cfg.DATASETS.TRAIN else ():
        images, options = len(dataset.records), read_options(cfg, "val", dataset.labels)
        holds_out = share and images > 1 and not own_validation_split(dataset, options)
        count = held_out_count(images, share) if holds_out else 0
        records += split_records(dataset.records, count)[0]
    return fingerprints(records)
