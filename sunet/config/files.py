"""Config keys, all under `SUNET`, and the shipped config files."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import IO, Any

import yaml
from detectron2.config import CfgNode, get_cfg

from sunet.config.keys import add_sunet_config
from sunet.utils.devices import default_device, default_workers
from sunet.utils.errors import InputError

_PACKAGE = Path(__file__).parent.parent
# Inside the package when installed from a wheel, and beside it in a checkout.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


def get_config(name_or_file: str | PathLike, overrides: Sequence[Any] = ()) -> CfgNode:
    """A shipped config by name, or any config file, with `[KEY, VALUE, ...]` applied on top."""
    cfg = _defaults()
    path = _find_config(str(name_or_file))
    try:
        content = _ConfigFile.load_yaml_with_base(str(path), allow_unsafe=False)
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not plain YAML: {' '.join(str(error).split())}") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read {error.filename} ({error.strerror})") from None
    except RecursionError:
        raise InputError(f"{path}: its _BASE_ leads back to itself. Rename the file") from None
    except (TypeError, AttributeError, AssertionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path}: not a config; expected nested KEY: VALUE lines")
    is_set = content.pop(_ConfigFile.IS_SET)
    for key, value in _flatten(content):
        _set(cfg, key, value, source=f"{path}: ")
    cfg.SUNET.AUTO = [key for key in cfg.SUNET.AUTO if not is_set.get(key)]
    apply_overrides(cfg, overrides)
    return cfg


def apply_overrides(cfg: CfgNode, overrides: Sequence[Any]) -> None:
    if len(overrides) % 2:
        raise InputError(f"config overrides come in KEY VALUE pairs, but got {list(overrides)}")
    for key, value in zip(overrides[::2], overrides[1::2]):
        _set(cfg, key, value)
        cfg.SUNET.AUTO = [other for other in cfg.SUNET.AUTO if other != key]
        if key != "SUNET.DATA.PER_SET":  # what the user sets holds for every data set
            cfg.SUNET.DATA.PER_SET = [entry for entry in cfg.SUNET.DATA.PER_SET if entry[1] != key]


def fill_auto(cfg: CfgNode, values: Mapping[str, Any]) -> dict[str, Any]:
    """Take those of the values whose keys are in `SUNET.AUTO`, and return them."""
    taken = {key: value for key, value in values.items() if key in cfg.SUNET.AUTO}
    for key, value in taken.items():
        _set(cfg, key, value)
    cfg.SUNET.AUTO = [key for key in cfg.SUNET.AUTO if key not in taken]
    return taken


def as_overrides(values: Mapping[str, Any]) -> list[Any]:
    """{KEY: VALUE} -> [KEY, VALUE, ...]"""
    return [item for pair in values.items() for item in pair]


def config_for_set(cfg: CfgNode, *names: str) -> CfgNode:
    """A copy with the `SUNET.DATA.PER_SET` values of the data set that has these names."""
    cfg = cfg.clone()
    for entry in cfg.SUNET.DATA.PER_SET:
        if len(entry) != 3:
            raise InputError(f"SUNET.DATA.PER_SET: {entry} is not [set, KEY, VALUE]")
        if entry[0] in names:
            _set(cfg, entry[1], entry[2], source="SUNET.DATA.PER_SET: ")
    return cfg


def shipped_configs() -> list[str]:
    files = (path for path in CONFIG_DIR.rglob("*.yaml") if not path.name.startswith("base_"))
    return sorted(path.relative_to(CONFIG_DIR).with_suffix("").as_posix() for path in files)


def config_to_dict(cfg: CfgNode) -> dict[str, Any]:
    """Dotted keys and plain values, as checkpoints store them."""
    return dict(_flatten(cfg))


def config_from_dict(values: dict[str, Any]) -> CfgNode:
    """The inverse of `config_to_dict`, with the device and workers of this machine.

    Keys of another Detectron2 version or of a host project are kept as they are.
    """
    cfg = _defaults()
    for key, value in values.items():
        if key not in ("MODEL.DEVICE", "DATALOADER.NUM_WORKERS"):
            *parents, leaf = key.split(".")
            node = cfg
            for parent in parents:
                node = node.setdefault(parent, CfgNode())
            node[leaf] = value
    return cfg


class _ConfigFile(CfgNode):
    IS_SET = "_IS_SET_"

    @classmethod
    def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> dict[str, Any]:
        """Notes under `IS_SET` whether the last file to name a key set it or left it to AUTO."""
        content = super().load_yaml_with_base(filename, allow_unsafe)
        with cls._open_cfg(filename) as file:
            own = dict(_flatten(yaml.safe_load(file)))
        is_set = dict.fromkeys(own, True) | dict.fromkeys(own.get("SUNET.AUTO", ()), False)
        return content | {cls.IS_SET: content.get(cls.IS_SET, {}) | is_set}

    @classmethod
    def _open_cfg(cls, filename: str) -> IO[bytes]:
        """Open as bytes, so that YAML's rules decide the encoding and not the locale."""
        path = Path(filename)
        # A user's file may say `_BASE_: sunet_R50_finetune.yaml` wherever it lies.
        shipped = CONFIG_DIR / path.name
        return (shipped if shipped.is_file() and not path.exists() else path).open("rb")


def _defaults() -> CfgNode:
    cfg = get_cfg()
    add_sunet_config(cfg)
    cfg.MODEL.DEVICE = default_device()
    cfg.DATALOADER.NUM_WORKERS = default_workers()
    return cfg


def _find_config(name: str) -> Path:
    for path in (Path(name), CONFIG_DIR / name, CONFIG_DIR / f"{name}.yaml"):
        if path.is_file():
            return path
    raise InputError(f"{name}: no such config file. Shipped ones: {', '.join(shipped_configs())}")


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _set(cfg: CfgNode, key: str, value: Any, source: str = "") -> None:
    """Set a key as yacs does, but take `1` for 1.0, `false` for False and `x` for (x,)."""
    *parents, leaf = key.split(".")
    node = cfg
    for parent in parents:
        node = node.get(parent) if isinstance(node, CfgNode) else None
    if not isinstance(node, CfgNode) or leaf not in node or isinstance(node[leaf], CfgNode):
        raise InputError(f"{source}{key} is not a config key")
    default = node[leaf]
    if isinstance(default, str) and isinstance(value, str | Path):
        node[leaf] = "" if value in ('""', "''") else str(value)
        return
    parsed = CfgNode._decode_cfg_value(value)
    if isinstance(default, bool) and str(parsed).lower() in ("true", "false"):
        parsed = str(parsed).lower() == "true"
    elif isinstance(default, float) and type(parsed) is int:
        parsed = float(parsed)
    elif isinstance(default, list | tuple):
        parsed = type(default)(parsed if isinstance(parsed, list | tuple) else [parsed])
        if default and not isinstance(default[0], str) and any(isinstance(v, str) for v in parsed):
            parsed = value
    if default is not None and type(parsed) is not type(default):
        raise InputError(f"{source}{key} takes a value like {default!r}, not {value!r}")
    node[leaf] = parsed
