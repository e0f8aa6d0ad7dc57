"""A torch network made ready to predict, and what any other kind of network must offer."""

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor, nn

from sunet.modeling.evidence import Evidence
from sunet.modeling.meta_arch import PanopticRCNN
from sunet.ops.conv import bake_norms
from sunet.ops.linear import Float32Linear
from sunet.utils.devices import PRECISIONS
from sunet.utils.errors import InputError


class Network(Protocol):
    parameter_count: int
    precision: str
    device: str

    def observe(self, image: Tensor) -> Evidence:
        """(3, H, W) uint8 in."""


def build_network(cfg: CfgNode) -> PanopticRCNN:
    try:
        network = build_model(cfg)
    except InputError:
        raise
    except (KeyError, AssertionError, ValueError) as error:  # how Detectron2 rejects a config
        raise InputError(f"the config's model cannot be built: {error}") from None
    if not isinstance(network, PanopticRCNN):
        kind = cfg.MODEL.META_ARCHITECTURE
        raise InputError(
            f"MODEL.META_ARCHITECTURE is {kind}; our commands run SUNet and EfficientPS"
        )
    return network


class TorchNetwork:
    """Takes a model over: folds its norms, and stores its weights in the precision of their work.

    With `compile`, backbone and neck go through `torch.compile`. They see no detections, so only a
    new input size can make them compile again.
    """

    def __init__(self, model: PanopticRCNN, compile: bool = False) -> None:
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())
        self.precision, self.device = model.precision, str(model.device)
        self.model = model.eval()
        bake_norms(model)
        for module in model.requires_grad_(False).modules():
            dense = isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Linear)
            if dense and not isinstance(module, Float32Linear):
                for parameter in module.parameters(recurse=False):
                    parameter.data = parameter.data.to(PRECISIONS[self.precision])
        self._context = _compiler_settings if compile else nullcontext
        if compile:
            model.backbone.compile()

    def observe(self, image: Tensor) -> Evidence:
        with self._context():
            return self.model.observe([{"image": image}])[0]


@contextmanager
def _compiler_settings() -> Iterator[None]:
    """With frozen weights it packs them once, and fuses activations and sums into convolutions."""
    from torch._inductor import config  # slow to import

    settings = {"freezing": True} | ({"cpp.vec_isa_ok": True} if _share_sleef() else {})
    with config.patch(settings), torch.no_grad():
        yield


@functools.cache
def _share_sleef() -> bool:
    """conda's torch keeps its vector maths in a library of its own. Compiled kernels do not find
    it, so the compiler's probe fails and it writes scalar code, which is slower than not compiling.
    """
    library = next(Path(sys.prefix, "lib").glob("libsleef.so*"), None)
    return library is not None and bool(ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL))
