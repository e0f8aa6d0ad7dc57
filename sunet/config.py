"""Config keys, all under `SUNET`, and the shipped config files."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import IO, Any

import yaml
from detectron2.config import CfgNode, get_cfg

from sunet.errors import InputError
from sunet.runtime import default_device, default_workers

_PACKAGE = Path(__file__).parent
# Inside the package when installed from a wheel, and beside it in a checkout.
CONFIG_DIR = (
    _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
)


def add_sunet_config(cfg: CfgNode) -> None:
    """Add the `SUNET` node to a Detectron2 config. No other key changes."""
    if "SUNET" in cfg:
        return
    cfg.SUNET = node = CfgNode()
    # Of the dense layers: "bf16", "fp32", or "auto" for bf16 where the hardware has it natively.
    node.PRECISION = "auto"
    node.COMPILE = False  # predict with torch.compile

    # PB-ResNet: the block in each residual branch ("pixel_relation", "se" or "cbam"), and where.
    node.BLOCK = CfgNode()
    node.BLOCK.TYPE = "pixel_relation"
    node.BLOCK.STAGES = ["res3", "res4"]
    node.BLOCK.GAIN = False  # the pixel relation starts at zero, and learns its strength

    node.EFFICIENTNET = CfgNode()
    node.EFFICIENTNET.NAME = "tf_efficientnet_b5"  # in timm
    node.EFFICIENTNET.STRIPPED = True  # no squeeze-and-excitation, and leaky ReLU for swish
    node.EFFICIENTNET.FROZEN_NORMS = False  # ImageNet's statistics suit only an unstripped one
    # Save memory in the EfficientNet and EfficientPS's semantic head by running them twice.
    node.RECOMPUTE_ACTIVATIONS = False

    # The Convectional Network. Levels, width and norm come from MODEL.FPN.
    node.NECK = CfgNode()
    node.NECK.MERGE = "add"  # how the two pathways meet: "add" or "concat"
    node.NECK.ATTENTION = True  # channel attention after they meet; off, it is a 2-way FPN
    node.NECK.GLOBAL_CONTEXT = False  # UPSNet's image-level term, used on COCO
    # "plain", or EfficientPS's layers with synchronised norm and leaky ReLU, whose 3×3
    # convolutions are "standard" or "separable".
    node.NECK.CONVS = "plain"
    # Further levels: "p6", "p6p7", "none", or "auto" for P6 and P7 in RetinaNet and else P6.
    node.NECK.TOP_BLOCK = "auto"

    # DeformableSemanticHead: the widths of the tower that all levels share.
    node.TOWER = CfgNode()
    node.TOWER.DIMS = [128, 128]
    node.TOWER.DEFORMABLE = True
    node.TOWER.NORM = ""

    node.SEPARABLE_MASK_HEAD = True  # of EfficientPSMaskHead
    # One semantic channel for all things, channel 0, as in Detectron2's Panoptic FPN.
    node.MERGED_THINGS = False

    # Loss = λs·(L_sem + ROI_WEIGHT·L_roi) + λi·L_instance + λp·L_panoptic.
    # λs is Detectron2's MODEL.SEM_SEG_HEAD.LOSS_WEIGHT.
    node.LOSS = CfgNode()
    node.LOSS.INSTANCE_WEIGHT = 1.0  # λi
    node.LOSS.PANOPTIC_WEIGHT = 0.5  # λp
    node.LOSS.ROI_WEIGHT = 0.0
    node.LOSS.HARDEST_FRACTION = 1.0  # L_sem averages this share of the pixels, the worst ones
    node.LOSS.DICE_WEIGHT = 0.0  # of the Dice loss within L_sem, where each class counts alike

    # Thresholds on score, overlap and stuff area are Detectron2's MODEL.PANOPTIC_FPN.COMBINE.*.
    node.FUSION = CfgNode()
    node.FUSION.NAME = "PanopticHead"  # or "AdaptiveFusion" or "HeuristicMerge"
    node.FUSION.MASK_SCALE = 4.0  # AdaptiveFusion's α
    # Share of the true instances that the panoptic head trains on; the rest teach it "unknown".
    # At 1.0 there is no unknown channel.
    node.FUSION.KEEP_FRACTION = 0.7
    # Small segments become void if the semantic branch expects a lower IoU for them.
    node.FUSION.MIN_EXPECTED_IOU = 0.0

    node.INPUT = CfgNode()
    node.INPUT.MAX_SIDE = 0  # larger pictures are scaled down before all else; 0 for no limit
    node.INPUT.SCALE_RANGE = []  # [low, high]: scale at random, then crop to the size before
    node.INPUT.OBJECT_CROPS = 0.0  # share of the crops that are placed on an object
    node.INPUT.TTA_SCALES = [0.75, 1.0, 1.25, 1.5]  # used if TEST.AUG.MIN_SIZES is empty

    # What a data set's files cannot say; the commands' --stuff, --images and --val-images.
    node.DATA = CfgNode()
    node.DATA.STUFF = None  # a list of class names
    node.DATA.IMAGES = ""
    node.DATA.VAL_IMAGES = ""
    node.DATA.HOLDOUT = 0.0  # share of each training set to validate on if DATASETS.TEST is empty
    node.DATA.REPEAT = 1.0  # how often an epoch draws each image
    # [set, KEY, VALUE] for the input, repeat and fusion keys of one data set, which is given by its
    # name or as coco, cityscapes, kitti, vistas, viper or wilddash.
    node.DATA.PER_SET = [["vistas", "SUNET.INPUT.MAX_SIDE", 1920]]

    node.SOLVER = CfgNode()
    node.SOLVER.OPTIMIZER = "SGD"  # or "AdamW"
    node.SOLVER.BACKBONE_LR_FACTOR = 1.0  # for the pretrained network under the neck
    node.SOLVER.POLY_POWER = 0.9  # of SOLVER.LR_SCHEDULER_NAME "WarmupPolyLR"

    # Keys that training chooses from its data and weights. Setting a key takes it off this list.
    node.AUTO = ["SUNET.BLOCK.GAIN"]
    node.KEEP_CHECKPOINTS = 5  # how many periodic checkpoints stay on disk; 0 keeps all
    node.NEEDS_WEIGHTS = ""  # what MODEL.WEIGHTS must be, for a recipe that has no default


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
