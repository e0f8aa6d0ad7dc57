"""The one step in which a config's open keys get their values."""

import logging
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from detectron2.config import CfgNode

from sunet.config.node import PER_SET, set_value
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)


def resolve(cfg: CfgNode, offers: Mapping[str, Mapping[str, Any]]) -> None:
    """Give each key of `SUNET.AUTO` the first value that is offered for it, and say what changed.

    The keys stay on the list, so a later run that starts from this config chooses them anew.

    Args:
        offers: values by key, under the name of what they come from, such as "the data".
    """
    auto, per_set, chosen = cfg.SUNET.AUTO, cfg.SUNET.DATA.PER_SET, set[str]()
    for source, values in offers.items():
        before = cfg.clone()
        taken = [key for key in values if key in auto and key not in chosen]
        for key in taken:
            set_value(cfg, key, values[key])
        chosen.update(taken)
        if changed := [key for key in taken if _value(cfg, key) != _value(before, key)]:
            listed = ", ".join(f"{key} {_value(cfg, key)}" for key in changed)
            logger.info(f"Chosen from {source}: {listed}")
    cfg.SUNET.AUTO, cfg.SUNET.DATA.PER_SET = auto, per_set


def fitted_schedule(cfg: CfgNode, steps: int, is_trained: bool) -> dict[str, Any]:
    """The config's decays and warm-up, scaled from its `SOLVER.MAX_ITER` to `steps`.

    Args:
        is_trained: the run starts from a trained model, which a few sudden steps would ruin.
    """
    solver = cfg.SOLVER
    ratio = steps / max(solver.MAX_ITER, 1)
    decays = {round(step * ratio) for step in solver.STEPS}
    # A short run still needs its first hundred steps to be gentle, or else a fifth of them.
    useful = max(
        round(solver.WARMUP_ITERS * ratio), min(100, steps // 5), min(20, steps) * is_trained
    )
    return {
        "SOLVER.STEPS": sorted(step for step in decays if 0 < step < steps),
        "SOLVER.WARMUP_ITERS": min(solver.WARMUP_ITERS, useful),
    }


def config_for_set(cfg: CfgNode, *names: str) -> CfgNode:
    """A copy with the `SUNET.DATA.PER_SET` values of the data set that has these names."""
    own = cfg.clone()
    # A part of a set has a note after its name, and a checkpoint knows only a path's end.
    names += tuple(name.rpartition(" (")[0] for name in names if name.endswith(")"))
    known = {*names, *map(path_ending, names)}
    for entry in cfg.SUNET.DATA.PER_SET:
        if len(entry) != 3:
            raise InputError(f"{PER_SET}: {entry} is not [set, KEY, VALUE]")
        if entry[0] in known:
            set_value(own, entry[1], entry[2], source=f"{PER_SET}: ")
    return own


def path_ending(name: str) -> str:
    """The last two parts of an absolute path, which tell nothing of the machine that it is on."""
    path = PurePath(name)
    return "/".join(path.parts[1:][-2:]) if path.is_absolute() else name


def _value(cfg: CfgNode, key: str) -> Any:
    for name in key.split("."):
        cfg = cfg[name]
    return cfg
