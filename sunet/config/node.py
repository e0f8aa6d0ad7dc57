"""A config that knows which of its values are still open.

`SUNET.AUTO` lists the keys whose values only stand in until `resolve` chooses them. Assigning to a
key in any way, by a file, a flag, an attribute or `merge_from_list`, takes it off that list.
"""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sunet.utils.errors import InputError

PER_SET = "SUNET.DATA.PER_SET"


class Config(CfgNode):
    """Detectron2's `CfgNode`, in which a value that is assigned holds, for every data set."""

    @classmethod
    def of(cls, cfg: CfgNode) -> "Config":
        """An unfrozen copy. A plain `CfgNode` has no record of assignments, so all of it holds."""
        config = cls(cfg)
        config._watch(config, "")
        if not isinstance(cfg, Config):
            config.SUNET.AUTO = []
        return config

    def _watch(self, root: "Config", prefix: str) -> None:
        self.__dict__["_place"] = root, prefix
        for name, value in self.items():
            if isinstance(value, Config):
                value._watch(root, f"{prefix}{name}.")

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        root, prefix = self.__dict__.get("_place", ({}, ""))
        if "SUNET" in root:
            key, ours = prefix + name, root.SUNET
            per_set = [entry for entry in ours.DATA.PER_SET if key not in entry[1:2]]
            dict.__setitem__(ours, "AUTO", [other for other in ours.AUTO if other != key])
            dict.__setitem__(ours.DATA, "PER_SET", per_set)

    def __deepcopy__(self, _memo: Any) -> "Config":
        # `deepcopy` would assign every value to the copy, and so empty its SUNET.AUTO.
        return pickle.loads(pickle.dumps(self))


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any] | Mapping[str, Any]) -> None:
    """Set `[KEY, VALUE, ...]` or `{KEY: VALUE}`, with Python's values or with typed text."""
    for key, value in with_implied(as_dict(overrides)).items():
        set_value(cfg, key, value)


def as_dict(overrides: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    """[KEY, VALUE, ...] -> {KEY: VALUE}"""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    if isinstance(overrides, str) or len(overrides) % 2:
        raise InputError(f"config overrides come in KEY VALUE pairs, but got {overrides!r}")
    return dict(zip(overrides[::2], overrides[1::2]))


def as_names(names: str | Iterable[Any]) -> tuple[str, ...]:
    """A list of names, or "road,sky" or "[road, sky]" as people type one."""
    listed = CfgNode._decode_cfg_value(names)
    if not isinstance(listed, Iterable) or isinstance(listed, str):
        listed = str(listed).strip("[]").split(",")
    return tuple(name for name in (str(entry).strip() for entry in listed) if name)


def with_implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """A limit on detections that the user gives holds, so crowds may not raise it."""
    implied = {"SUNET.MORE_OBJECTS": "never"} if "TEST.DETECTIONS_PER_IMAGE" in values else {}
    return implied | dict(values)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values with their dotted keys."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def set_value(cfg: CfgNode, key: str, value: Any, source: str = "") -> None:
    """Assign to a dotted key. `source` begins any error message."""
    *parents, leaf = str(key).split(".")
    node = cfg
    for parent in parents:
        node = node.get(parent) if isinstance(node, CfgNode) else None
    if not isinstance(node, CfgNode) or leaf not in node or isinstance(node[leaf], CfgNode):
        raise InputError(f"{source}{key} is not a config key")
    if key == "SUNET.DATA.STUFF":  # None, or a list of names
        node[leaf] = None if value in (None, "None") else list(as_names(value))
        return
    is_one_path = key.startswith("DATASETS.") and isinstance(value, str) and value[:1] not in "[("
    default, parsed = node[leaf], _parse([value] if is_one_path else value, node[leaf])
    if default is not None and type(parsed) is not type(default):
        raise InputError(f"{source}{key} takes a value like {default!r}, not {value!r}")
    node[leaf] = parsed


def _parse(value: Any, default: Any) -> Any:
    """Read a value as yacs does, but take `1` for 1.0, `false` for False, and `a,b` for a list."""
    value = str(value) if isinstance(value, Path) else value
    if isinstance(default, str) and isinstance(value, str):
        return "" if value in ('""', "''") else value
    parsed = CfgNode._decode_cfg_value(value)
    if isinstance(default, bool) and str(parsed).lower() in ("true", "false"):
        return str(parsed).lower() == "true"
    if isinstance(default, float) and type(parsed) is int:
        return float(parsed)
    if not isinstance(default, list | tuple):
        return parsed
    if isinstance(parsed, str):
        if default and not isinstance(default[0], str):
            return value
        parsed = list(as_names(parsed))
    items = parsed if isinstance(parsed, list | tuple) else [parsed]
    if default and isinstance(default[0], str):
        return type(default)(map(str, items))
    if default and any(isinstance(item, str) for item in items):
        return value
    return type(default)(str(item) if isinstance(item, Path) else item for item in items)
