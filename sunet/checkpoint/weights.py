"""Reading weights from any source into one form, and writing our own."""

import pickle
import re
import zipfile
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.checkpoint.c2_model_loading import convert_c2_detectron_names
from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from torch import Tensor, nn

from sunet.checkpoint.conventions import CAFFE, TORCHVISION, Convention
from sunet.config import config_from_dict, config_to_dict
from sunet.io.files import read_json
from sunet.structures.labels import LabelSpace
from sunet.utils.errors import InputError

FORMAT_VERSION = 1
BOTTOM_UP = "backbone.bottom_up."


@dataclass(frozen=True)
class Weights:
    """Tensors under our models' parameter names, and what else their file tells.

    Attributes:
        convention: the input that the weights expect, if the file says so.
        config, labels, trainer: of our own checkpoints only.
    """

    source: str
    tensors: dict[str, Tensor] = field(repr=False)
    convention: Convention | None = None
    config: CfgNode | None = None
    labels: LabelSpace | None = None
    trainer: dict[str, Any] | None = field(default=None, repr=False)


def describe_model(cfg: CfgNode, labels: LabelSpace) -> dict[str, Any]:
    """What a stored model holds beside its weights: plain values only, so loading runs no code."""
    return {
        "format_version": FORMAT_VERSION,
        "config": config_to_dict(cfg),
        "labels": labels.to_json(),
    }


def read_description(source: str, content: dict[str, Any]) -> tuple[CfgNode, LabelSpace]:
    if content["format_version"] != FORMAT_VERSION:
        raise InputError(
            f"{source}: its format, {content['format_version']}, is newer than this version of "
            f"sunet reads ({FORMAT_VERSION}). Upgrade sunet"
        )
    try:
        return config_from_dict(content["config"]), LabelSpace.from_json(content["labels"])
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{source}: its config or its classes are damaged") from None


def read_weights(source: str | PathLike) -> Weights:
    """`timm/NAME` from Hugging Face, or a file or URL that Detectron2 loads, or safetensors."""
    source = str(source)
    if re.fullmatch(r"timm/[\w.-]+", source) and not Path(source).exists():
        return _from_hub(source)
    content = _read_file(source)
    if "format_version" in content:
        cfg, labels = read_description(source, content)
        tensors, trainer = content.get("model", {}), content.get("trainer")
        return Weights(source, tensors, Convention.of(cfg), cfg, labels, trainer)

    tensors = content.get("model", content.get("state_dict", content))
    try:
        tensors = {k.removeprefix("module."): torch.as_tensor(v) for k, v in tensors.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{source}: holds no model weights") from None
    if "layer1.0.conv1.weight" in tensors:
        return Weights(source, _rename_classifier(tensors), TORCHVISION)
    if "conv_stem.weight" in tensors:
        return Weights(source, _rename_classifier(tensors))
    if content.get("__author__") == "Caffe2":
        return Weights(source, _from_caffe2(tensors), CAFFE)
    return Weights(source, _place_bare_backbone(tensors))


def _read_file(source: str) -> dict[str, Any]:
    try:
        path = Path(PathManager.get_local_path(source) if "://" in source else source)
    except OSError as error:
        raise InputError(f"{source}: cannot be downloaded ({error})") from None
    if not path.is_file():
        raise InputError(f"{source}: no such weights file")
    try:
        if path.suffix == ".safetensors":
            content: Any = safetensors.torch.load_file(path)
        elif path.suffix in (".pkl", ".pyth"):
            content = DetectionCheckpointer(nn.Identity())._load_file(str(path))
        else:
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{source}: not a weights file, or one with Python objects, which could run code"
        ) from None
    except Exception as error:  # each loader has its own errors for a damaged file
        cause = str(error).split(".")[0] or type(error).__name__
        raise InputError(f"{source}: damaged, or not a weights file ({cause})") from None
    if not isinstance(content, dict):
        raise InputError(f"{source}: holds no model weights")
    return content


def _from_hub(name: str) -> Weights:
    import huggingface_hub  # slow to import, and needed only at the start of training

    try:
        weights_file = huggingface_hub.hf_hub_download(name, "model.safetensors")
        config_file = huggingface_hub.hf_hub_download(name, "config.json")
    except OSError as error:
        raise InputError(
            f"{name}: cannot be fetched from Hugging Face ({type(error).__name__}). Check the name "
            "and the network, or set MODEL.WEIGHTS to a file"
        ) from None
    pretrained = read_json(Path(config_file))["pretrained_cfg"]
    mean, std = (tuple(round(255 * v, 3) for v in pretrained[key]) for key in ("mean", "std"))
    tensors = _rename_classifier(safetensors.torch.load_file(weights_file))
    return Weights(name, tensors, Convention("RGB", mean, std, stride_in_1x1=False))


def _rename_classifier(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The names of an ImageNet classifier of torchvision or timm -> Detectron2's."""
    renamed = {}
    for name, tensor in tensors.items():
        if name.startswith(("fc.", "classifier.")):
            continue
        if "layer1.0.conv1.weight" in tensors:
            name = re.sub(r"^layer(\d)", lambda layer: f"res{int(layer[1]) + 1}", name)
            name = re.sub(r"bn(\d)", r"conv\1.norm", name if name[:3] == "res" else f"stem.{name}")
            name = name.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")
        else:
            name = re.sub(r"^(blocks\.(\d+)\.\d+\.)?bn(\d)", _efficientnet_norm, name)
        renamed[BOTTOM_UP + name] = tensor
    return renamed


def _efficientnet_norm(name: re.Match[str]) -> str:
    """timm numbers a block's norms; we name each after its convolution."""
    block, stage, number = name.groups()
    convs = {None: ("stem", "head"), "0": ("dw", "pw")}.get(stage, ("pw", "dw", "pwl"))
    return f"{block or ''}conv_{convs[int(number) - 1]}.norm"


def _from_caffe2(blobs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Caffe2's norms are a bare scale and shift; give them statistics that change nothing."""
    tensors = _place_bare_backbone(convert_c2_detectron_names(blobs)[0])
    for name, scale in list(tensors.items()):
        if name.endswith(".norm.weight"):
            norm = name.removesuffix("weight")
            tensors.setdefault(f"{norm}running_mean", torch.zeros_like(scale))
            tensors.setdefault(f"{norm}running_var", torch.ones_like(scale) - 1e-5)
    return tensors


def _place_bare_backbone(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Put the names of a lone ResNet, or of Caffe2's detectors, where our models have them."""
    homes = {
        r"(backbone\.)?(?=stem\.|res\d\.)": BOTTOM_UP,
        r"(?=fpn_)": "backbone.",
        r"(?=box_head\.|mask_head\.)": "roi_heads.",
        r"(?=cls_score\.|bbox_pred\.)": "roi_heads.box_predictor.",
    }
    for pattern, home in homes.items():
        tensors = {re.sub(f"^{pattern}", home, name): tensor for name, tensor in tensors.items()}
    return tensors
