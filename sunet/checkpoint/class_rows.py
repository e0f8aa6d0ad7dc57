"""Carrying a model's classifiers over to other classes. A class is its name, not its position."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor

from sunet.checkpoint.weights import Weights
from sunet.structures.labels import LabelSpace
from sunet.structures.numbering import Numbering


def with_classes(
    weights: Weights, cfg: CfgNode, labels: LabelSpace, heirs: Mapping[int, int]
) -> Weights:
    """The weights, with classifiers that have a row for each of `labels`, as `cfg` lays them out.

    A class without a forebear gets the mean of the old rows, which wins nowhere and so disturbs no
    other class. Weights that do not name their classes lose their classifiers.

    Args:
        heirs: maps a category id of `labels` to the position of the old class that it continues.
    """
    tensors, old = dict(weights.tensors), weights.labels
    for name, (axis, per_stuff, per_thing) in _class_axes(cfg).items():
        tensor = tensors.pop(name, None)
        if tensor is None or old is None or tensor.ndim <= axis:
            continue
        channels = [heirs.get(category.id) for category in labels.categories]
        if per_stuff:
            was = Numbering.of(old, weights.merged_things)
            sources = _semantic_rows(channels, was, Numbering.of(labels, cfg.SUNET.MERGED_THINGS))
            rows, size = was.num_channels, per_stuff
        else:  # The detector counts only things, and may have more rows after them: the background.
            things = channels[len(labels.stuff) :]
            sources = [None if c is None else c - len(old.stuff) for c in things]
            rows, size = len(old.things), per_thing
        if rows and sources and tensor.shape[axis] >= rows * size:
            tensors[name] = _pick(tensor.movedim(axis, 0), sources, rows, size).movedim(0, axis)
    return replace(weights, tensors=tensors)


def _semantic_rows(sources: list[int | None], old: Numbering, new: Numbering) -> list[int | None]:
    """For each row of the new semantic head, the old row to copy. `sources` says so by class."""
    if new.merged_things:
        sources = [*sources[: new.num_stuff], old.num_stuff if old.merged_things else None]
    rows = [c if c is None else int(old.to_head(old.channels(torch.tensor(c)))) for c in sources]
    return [rows[channel] for channel in new.to_head(torch.arange(len(rows))).argsort()]


def _pick(tensor: Tensor, sources: list[int | None], classes: int, size: int) -> Tensor:
    """Rearrange the first `classes` groups of `size` rows, and keep the rows after them."""
    groups, rest = tensor[: classes * size].unflatten(0, (classes, size)), tensor[classes * size :]
    neutral = tensor.float().mean(0, keepdim=True) if size == 1 else groups.float().mean(0)
    picked = [neutral.to(tensor.dtype) if row is None else groups[row] for row in sources]
    return torch.cat([*picked, rest])


def _class_axes(cfg: CfgNode) -> dict[str, tuple[int, int, int]]:
    """For each tensor that grows with the classes: its axis, and its rows per stuff and per thing.

    They are found by building the model for other counts, so a user's own heads are covered too.
    """

    def shapes(stuff: int, things: int) -> dict[str, torch.Size]:
        probe = cfg.clone()
        probe.MODEL.DEVICE, probe.MODEL.ROI_HEADS.NUM_CLASSES = "meta", things
        probe.MODEL.SEM_SEG_HEAD.NUM_CLASSES = stuff + (1 if cfg.SUNET.MERGED_THINGS else things)
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return {name: value.shape for name, value in build_model(probe).state_dict().items()}

    base, more_stuff, more_things = shapes(2, 2), shapes(3, 2), shapes(2, 3)
    return {
        name: (axis, more_stuff[name][axis] - length, more_things[name][axis] - length)
        for name, shape in base.items()
        for axis, length in enumerate(shape)
        if not length == more_stuff[name][axis] == more_things[name][axis]
    }
