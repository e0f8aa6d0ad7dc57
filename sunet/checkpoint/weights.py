"""Reading weights from any source into one form."""

import hashlib
import pickle
import re
import zipfile
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from detectron2.config import CfgNode
from torch import Tensor

from sunet.checkpoint import renaming
from sunet.checkpoint.conventions import CAFFE, TORCHVISION, Convention
from sunet.checkpoint.sources import forget_download, from_hub, locate
from sunet.checkpoint.stored import Description
from sunet.io.files import read_json
from sunet.structures.labels import LabelSpace
from sunet.structures.standard_labels import coco_labels
from sunet.utils.errors import InputError

ZOO = "Detectron2 Model Zoo"


@dataclass(frozen=True)
class Weights:
    """Tensors under our models' parameter names, and what else their file tells.

    Attributes:
        source, path: the name that the user gave, and the file that it stands for.
        convention: the input that the weights expect, if the file says so.
        labels: the classes of their classifiers, if these are known.
        description, trainer: of our own checkpoints only.
        classifier: the tensors under the file's own names, if it holds a bare network.
    """

    source: str
    path: Path
    tensors: dict[str, Tensor] = field(repr=False)
    convention: Convention | None = None
    labels: LabelSpace | None = None
    description: Description | None = None
    trainer: dict[str, Any] | None = field(default=None, repr=False)
    classifier: dict[str, Tensor] | None = field(default=None, repr=False)

    @property
    def config(self) -> CfgNode | None:
        return self.description and self.description.cfg

    @property
    def merged_things(self) -> bool:
        """Whether all things share one semantic channel, as they do in Detectron2's models."""
        return self.config is None or self.config.SUNET.MERGED_THINGS

    @cached_property
    def digest(self) -> str:
        """A hash of the tensors, which is the same for every file that holds these weights."""
        digest = hashlib.sha256()
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()


def read_weights(source: str | PathLike) -> Weights:
    """`timm/NAME` from Hugging Face, or whatever `locate` finds, in any format that we know."""
    if re.fullmatch(r"timm/[\w.-]+", str(source)) and not Path(source).exists():
        return _from_timm(str(source))
    path = locate(source)
    name = str(path if Path(source).is_dir() else source)
    try:
        return _understand(name, path, read_content(name, path))
    except InputError:
        forget_download(path)
        raise


def read_content(source: str, path: Path) -> dict[str, Any]:
    """The dict in a weights file. Nothing in the file is run."""
    try:
        content = _load(path)
    except pickle.UnpicklingError:
        raise InputError(
            f"{source}: not a weights file, or one with Python objects, which could run code"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # Each loader has its own errors for a damaged file.
        cause = str(error).split(".")[0] or type(error).__name__
        raise InputError(f"{source}: damaged, or not a weights file ({cause})") from None
    if not isinstance(content, dict):
        raise InputError(f"{source}: holds no model weights")
    return content


def _load(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix == ".pkl":
        with path.open("rb") as file:
            return _ArrayUnpickler(file, encoding="latin1").load()
    if is_archive := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not verify them.
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
    return torch.load(path, "cpu", weights_only=True, mmap=is_archive)


class _ArrayUnpickler(pickle.Unpickler):
    """Reads Detectron2's and Caffe2's files, which hold numpy arrays in dicts, and nothing else."""

    ALLOWED = re.compile(
        r"numpy (ndarray|dtype)|collections OrderedDict|_codecs encode"
        r"|numpy\._?core\.(multiarray (_reconstruct|scalar)|numeric _frombuffer)"
    )

    def find_class(self, module: str, name: str) -> Any:
        if not self.ALLOWED.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


def _understand(source: str, path: Path, content: dict[str, Any]) -> Weights:
    is_caffe2 = path.suffix == ".pkl" and content.get("__author__", "Caffe2") == "Caffe2"
    tensors = next((content[k] for k in ("model", "state_dict", "blobs") if k in content), content)
    try:
        tensors = {
            name.removeprefix("module."): torch.as_tensor(value)
            for name, value in tensors.items()
            if not name.endswith("_momentum")
        }
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(f"{source}: holds no model weights") from None
    if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors.values()):
        raise InputError(f"{source}: damaged, since some of its weights are infinite or NaN")

    if "format_version" in content:
        ours = Description.from_json(source, content)
        convention = Convention.of(ours.cfg)
        return Weights(source, path, tensors, convention, ours.labels, ours, content.get("trainer"))
    if "layer1.0.conv1.weight" in tensors:
        return Weights(
            source, path, renaming.from_classifier(tensors), TORCHVISION, classifier=tensors
        )
    if "conv_stem.weight" in tensors:
        return Weights(source, path, renaming.from_classifier(tensors), classifier=tensors)
    if is_caffe2 and not any("." in name for name in tensors):
        return Weights(source, path, renaming.from_caffe2(tensors), CAFFE)
    classifier = tensors.get("roi_heads.box_predictor.cls_score.weight", ())
    knows_coco = content.get("__author__") == ZOO and len(classifier) == 81
    labels = coco_labels() if knows_coco else None
    bare = None if any(name.startswith("backbone.") for name in tensors) else tensors
    return Weights(source, path, renaming.from_detectron2(tensors), labels=labels, classifier=bare)


def _from_timm(name: str) -> Weights:
    path = from_hub(name, "model.safetensors")
    pretrained = read_json(from_hub(name, "config.json"))["pretrained_cfg"]
    mean, std = (tuple(round(255 * v, 3) for v in pretrained[key]) for key in ("mean", "std"))
    tensors = safetensors.torch.load_file(path)
    convention = Convention("RGB", mean, std, stride_in_1x1=False)
    return Weights(name, path, renaming.from_classifier(tensors), convention, classifier=tensors)
