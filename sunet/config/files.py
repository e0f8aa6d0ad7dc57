"""Configs from YAML files, and as checkpoints store them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg

from sunet.config.keys import add_sunet_config
from sunet.config.node import PER_SET, Config, apply_overrides, flatten, set_value, with_implied
from sunet.utils.devices import default_device, default_workers
from sunet.utils.errors import InputError

_PACKAGE = Path(__file__).parent.parent
# The configs lie inside the package when it is installed from a wheel, and beside it in a checkout.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)
# These count steps of SOLVER.MAX_ITER, so they follow it when a run is given another length.
SCHEDULE_KEYS = ("SOLVER.STEPS", "SOLVER.WARMUP_ITERS")

type ConfigSource = str | PathLike | CfgNode
Overrides = Sequence[Any] | Mapping[str, Any]

_extensions: list[Callable[[CfgNode], None]] = [add_sunet_config]


def extend_config(add_keys: Callable[[CfgNode], None]) -> Callable[[CfgNode], None]:
    """Give every config a plug-in's own keys. `add_keys` is like `add_pointrend_config`."""
    _extensions.append(add_keys)
    return add_keys


def get_config(name_or_file: ConfigSource, overrides: Overrides = ()) -> Config:
    """A shipped config by name, any config file, or a copy of a config, with `overrides` on top."""
    if isinstance(name_or_file, CfgNode):
        if "SUNET" not in name_or_file:
            raise InputError("the config has no SUNET node. Call sunet.add_sunet_config on it")
        cfg = Config.of(name_or_file)
    else:
        cfg, path = _defaults(), _find_config(str(name_or_file))
        for values in _read_with_bases(path, ()):
            _merge(cfg, values, source=f"{path}: ")
    apply_overrides(cfg, overrides)
    return cfg


def shipped_configs() -> list[str]:
    files = (path for path in CONFIG_DIR.rglob("*.yaml") if not path.name.startswith("base_"))
    return sorted(path.relative_to(CONFIG_DIR).with_suffix("").as_posix() for path in files)


def config_to_dict(cfg: CfgNode) -> dict[str, Any]:
    """Dotted keys and plain values, as checkpoints store them."""
    return dict(flatten(cfg))


def config_from_dict(values: Mapping[str, Any]) -> Config:
    """The inverse of `config_to_dict`, with the device and workers of this machine.

    Keys of another Detectron2 version or of a host project are kept as they are.
    """
    cfg = _defaults()
    for key, value in _lists_of_keys_last(values):
        if key not in ("MODEL.DEVICE", "DATALOADER.NUM_WORKERS"):
            *parents, leaf = key.split(".")
            node = cfg
            for parent in parents:
                node = node.setdefault(parent, CfgNode())
            node[leaf] = value
    return cfg


def _defaults() -> Config:
    plain = get_cfg()
    for add_keys in _extensions:
        add_keys(plain)
    plain.MODEL.DEVICE = default_device()
    plain.DATALOADER.NUM_WORKERS = default_workers()
    return Config.of(Config(plain))


def _merge(cfg: Config, values: dict[str, Any], source: str) -> None:
    """Lay one file's own values over the config."""
    for key, value in _lists_of_keys_last(with_implied(values)):
        set_value(cfg, key, value, source)
    if values.get("SUNET.NEEDS_WEIGHTS") and not cfg.MODEL.WEIGHTS:  # The user is yet to set them.
        cfg.SUNET.AUTO = [*cfg.SUNET.AUTO, "MODEL.WEIGHTS"]
    if "SOLVER.MAX_ITER" in values:  # The file gives a whole schedule, which --steps may scale.
        cfg.SUNET.AUTO = list(dict.fromkeys([*cfg.SUNET.AUTO, *SCHEDULE_KEYS]))


def _lists_of_keys_last(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Assigning to a key takes it off `SUNET.AUTO` and `PER_SET`, so those are assigned last."""
    return sorted(values.items(), key=lambda pair: pair[0] in ("SUNET.AUTO", PER_SET))


def _read_with_bases(path: Path, including: tuple[Path, ...]) -> Iterator[dict[str, Any]]:
    """The dotted values of each `_BASE_` in turn, and then the file's own."""
    place = "".join(f"{file}: " for file in (*including[:1], path))
    if path.resolve() in map(Path.resolve, including):
        raise InputError(f"{place}its _BASE_ leads back to itself. Rename the file")
    try:
        content = yaml.safe_load(path.read_bytes())  # YAML decides the encoding, not the locale.
    except yaml.YAMLError as error:
        raise InputError(f"{place}not plain YAML: {' '.join(str(error).split())}") from None
    except OSError as error:
        raise InputError(f"{place}cannot be read ({error.strerror})") from None
    if not isinstance(content, dict):
        raise InputError(f"{place}not a config; expected nested KEY: VALUE lines")
    bases = content.pop("_BASE_", [])
    for name in bases if isinstance(bases, list) else [bases]:
        base = path.parent / Path(str(name)).expanduser()
        # A user's file may build on a shipped one, wherever it lies.
        shipped = CONFIG_DIR / base.name
        base = shipped if shipped.is_file() and not base.exists() else base
        yield from _read_with_bases(base, (*including, path))
    yield dict(flatten(content))


def _find_config(name: str) -> Path:
    for path in (Path(name), CONFIG_DIR / name, CONFIG_DIR / f"{name}.yaml"):
        if path.is_file():
            return path
    raise InputError(f"{name}: no such config file. Shipped ones: {', '.join(shipped_configs())}")
