"""Batches for training and evaluation.

The training stream is a function of the seed alone: each draw carries its own augmentation seed.
So a resumed run continues exactly where it stopped, with any number of workers.
"""

import itertools
import signal
import statistics
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.build import trivial_batch_collator
from detectron2.data.common import AspectRatioGroupedDataset, DatasetFromList
from detectron2.data.samplers import InferenceSampler, RepeatFactorTrainingSampler, TrainingSampler
from detectron2.utils import comm

from sunet.config import config_for_set
from sunet.data.catalog import objects_per_image
from sunet.data.mapper import PanopticMapper
from sunet.data.patches import Donors
from sunet.data.records import Dataset
from sunet.structures.labels import LabelSpace
from sunet.utils.errors import InputError
from sunet.utils.system import WORKER_CONTEXT

Batch = list[dict[str, Any]]
Draw = tuple[int, int | None]  # an image's index, and the seed of its augmentation
NO_DONORS = Donors([], 0)


def train_batches(
    cfg: CfgNode, datasets: Sequence[Dataset], model_labels: LabelSpace, first_step: int = 0
) -> Generator[Batch]:
    """This process's endless share of the batches, from `first_step` on."""
    batch_size, uneven = divmod(cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size())
    if uneven or batch_size < 1:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {cfg.SOLVER.IMS_PER_BATCH}, which "
            f"{comm.get_world_size()} processes cannot share equally"
        )
    configs = [config_for_set(cfg, dataset.name, dataset.kind) for dataset in datasets]
    mappers = [
        PanopticMapper(own, True, labels=dataset.labels, model_labels=model_labels)
        for own, dataset in zip(configs, datasets)
    ]
    repeats = torch.cat(
        [
            torch.full([len(d.records)], float(own.SUNET.DATA.REPEAT))
            for own, d in zip(configs, datasets)
        ]
    )
    objects = cache(lambda source: objects_per_image(datasets[source]))
    donors = [
        Donors(objects(source), own.SUNET.INPUT.PATCHES, _mean_pixels(datasets[source]))
        if own.SUNET.INPUT.PATCHES
        else NO_DONORS
        for source, own in enumerate(configs)
    ]
    samples = _Samples(datasets, mappers, donors)
    sizes = np.array([(r["height"], r["width"]) for d in datasets for r in d.records])
    seeds = np.random.default_rng([cfg.SEED, comm.get_rank()])
    draws = (
        {"draw": (int(i), int(seeds.integers(2**32))), "height": sizes[i, 0], "width": sizes[i, 1]}
        for i in _sampler(cfg, datasets, mappers, objects, repeats)
    )
    groups: Iterable[list[dict[str, Any]]]
    if cfg.DATALOADER.ASPECT_RATIO_GROUPING:
        groups = AspectRatioGroupedDataset(draws, batch_size)
    else:
        groups = torch.utils.data.BatchSampler(draws, batch_size, drop_last=True)  # type: ignore
    batches = ([entry["draw"] for entry in group] for group in groups)
    return _load(cfg, samples, itertools.islice(batches, first_step, None))


class EvaluationBatches:
    """This process's share of a data set, one image at a time, each with its truth."""

    def __init__(self, cfg: CfgNode, dataset: Dataset) -> None:
        self.cfg = cfg
        mapper = PanopticMapper(cfg, False, labels=dataset.labels)
        self.samples = _Samples([dataset], [mapper], [NO_DONORS])
        self.draws: list[list[Draw]] = [[(i, None)] for i in InferenceSampler(len(dataset.records))]

    def __len__(self) -> int:
        return len(self.draws)

    def __iter__(self) -> Iterator[Batch]:
        return _load(self.cfg, self.samples, self.draws)


def _mean_pixels(dataset: Dataset) -> float:
    return statistics.fmean(record["height"] * record["width"] for record in dataset.records)


def _sampler(
    cfg: CfgNode,
    datasets: Sequence[Dataset],
    mappers: Sequence[PanopticMapper],
    objects: Callable[[int], list[list[int]]],
    repeats: torch.Tensor,
) -> Iterable[int]:
    """Detectron2's samplers, on each image's `repeats`. Those that are left out get 0.

    `objects` gives the `objects_per_image` of the data set at an index.
    """
    name, drop_empty = cfg.DATALOADER.SAMPLER_TRAIN, cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
    if name not in ("TrainingSampler", "RepeatFactorTrainingSampler"):
        raise InputError(f"DATALOADER.SAMPLER_TRAIN: {name} is not supported")
    if drop_empty or name == "RepeatFactorTrainingSampler":
        images = [
            {"annotations": [{"category_id": mapper.channels[id]} for id in ids]}
            for source, mapper in enumerate(mappers)
            for ids in objects(source)
        ]
        if name == "RepeatFactorTrainingSampler":
            repeats *= RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
                images, cfg.DATALOADER.REPEAT_THRESHOLD
            )
        if drop_empty:
            # An image of nothing but background teaches what is no object, so it stays.
            needed = [
                d.labels.background or not d.labels.things for d in datasets for _ in d.records
            ]
            repeats *= torch.tensor([bool(i["annotations"]) or n for i, n in zip(images, needed)])
    if not repeats.any():
        raise InputError(
            f"{datasets[0].name}: no image has an object to train on, only stuff or crowds"
        )
    if (repeats == 1).all():
        return TrainingSampler(len(repeats), seed=cfg.SEED)
    return RepeatFactorTrainingSampler(repeats, seed=cfg.SEED)


class _Samples(torch.utils.data.Dataset):
    """Mapped records. They are kept serialised, so that workers share one copy of them."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        mappers: Sequence[PanopticMapper],
        donors: Sequence[Donors],
    ) -> None:
        self.mappers, self.donors = mappers, donors
        self.firsts = np.cumsum([0, *(len(d.records) for d in datasets)])
        self.records = DatasetFromList(
            [(source, record) for source, d in enumerate(datasets) for record in d.records],
            copy=False,
        )

    def __getitem__(self, draw: Draw) -> dict[str, Any] | InputError:
        index, seed = draw
        source, record = self.records[index]
        if seed is not None:
            np.random.seed(seed)  # Detectron2's augmentations draw from the global generator
        donors = [
            (self.records[self.firsts[source] + image][1], category)
            for image, category in self.donors[source].draw()
        ]
        try:
            return self.mappers[source](record, donors)
        except InputError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


def _load(cfg: CfgNode, samples: _Samples, batches: Iterable[list[Draw]]) -> Generator[Batch]:
    loader = torch.utils.data.DataLoader(
        samples,
        batch_sampler=batches,
        num_workers=cfg.DATALOADER.NUM_WORKERS,
        multiprocessing_context=WORKER_CONTEXT if cfg.DATALOADER.NUM_WORKERS else None,
        collate_fn=trivial_batch_collator,
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),  # or it would draw from the model's random stream
    )
    iterator: Any = iter(loader)
    try:
        for batch in iterator:
            for sample in batch:
                if isinstance(sample, InputError):
                    raise sample
            yield batch
    except (ConnectionError, EOFError, FileNotFoundError) as error:  # It died as it handed over.
        if not loader.num_workers:
            raise
        raise RuntimeError(f"DataLoader worker was killed ({error})") from error
    finally:
        if loader.num_workers:  # they ignore the SIGTERM with which Python would end them at exit
            iterator._shutdown_workers()


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """Ctrl-C and SIGTERM reach the whole process group, but the trainer must finish its step."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
