"""Users' own parts in a stored model. They are named, and never imported on a file's word."""

from collections.abc import Iterator, Mapping

from detectron2 import modeling
from detectron2.config import CfgNode
from detectron2.utils.registry import Registry

from sunet.config import config_to_dict
from sunet.modeling.fusion import FUSION_REGISTRY
from sunet.utils.errors import InputError

REGISTRIES = {
    "MODEL.META_ARCHITECTURE": modeling.META_ARCH_REGISTRY,
    "MODEL.BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
    "SUNET.BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
    "MODEL.SEM_SEG_HEAD.NAME": modeling.SEM_SEG_HEADS_REGISTRY,
    "MODEL.PROPOSAL_GENERATOR.NAME": modeling.PROPOSAL_GENERATOR_REGISTRY,
    "MODEL.ANCHOR_GENERATOR.NAME": modeling.ANCHOR_GENERATOR_REGISTRY,
    "MODEL.RPN.HEAD_NAME": modeling.RPN_HEAD_REGISTRY,
    "MODEL.ROI_HEADS.NAME": modeling.ROI_HEADS_REGISTRY,
    "MODEL.ROI_BOX_HEAD.NAME": modeling.ROI_BOX_HEAD_REGISTRY,
    "MODEL.ROI_MASK_HEAD.NAME": modeling.ROI_MASK_HEAD_REGISTRY,
    "SUNET.FUSION.NAME": FUSION_REGISTRY,
}


def foreign_parts(cfg: CfgNode) -> dict[str, str]:
    """The module of each part of the config's model that `import sunet` does not register."""
    entries = {name: registry.get(name) for _, name, registry in _parts(cfg) if name in registry}
    # A `functools.partial` is of the module of its function.
    modules = {name: getattr(entry, "func", entry).__module__ for name, entry in entries.items()}
    built_in = ("sunet.", "detectron2.modeling.")
    return {name: module for name, module in modules.items() if not module.startswith(built_in)}


def check_parts(source: str, cfg: CfgNode, modules: Mapping[str, str]) -> None:
    """Name the module to import, if the config's model needs a part that is not registered."""
    for key, name, registry in _parts(cfg):
        if name not in registry and name in modules:
            raise InputError(
                f"{source}: its {key} is {name}, from the module {modules[name]}, which is not "
                f"loaded. If you trust it, import it first, or add --import {modules[name]}"
            )


def _parts(cfg: CfgNode) -> Iterator[tuple[str, str, Registry]]:
    values = config_to_dict(cfg)
    return ((key, values[key], registry) for key, registry in REGISTRIES.items())
