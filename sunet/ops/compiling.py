"""`torch.compile` for a module that only predicts."""

import ctypes
import functools
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn


def compile_frozen(module: nn.Module) -> None:
    """Compile in place. The weights are packed once, and activations fused into convolutions."""
    from torch._inductor import config  # slow to import

    settings = {"freezing": True} | ({"cpp.vec_isa_ok": True} if _share_sleef() else {})
    compiled = torch.compile(module.forward)

    def forward(*inputs: Any) -> Any:
        with config.patch(settings), torch.no_grad():
            return compiled(*inputs)

    module.forward = forward


@functools.cache
def _share_sleef() -> bool:
    """conda's torch keeps its vector maths in a library of its own. Compiled kernels do not find
    it, so the compiler's probe fails and it writes scalar code, which is slower than not compiling.
    """
    library = next(Path(sys.prefix, "lib").glob("libsleef.so*"), None)
    return library is not None and bool(ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL))
