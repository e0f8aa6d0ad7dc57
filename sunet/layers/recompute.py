"""Activation checkpointing, which saves the memory that in-place activated norms would."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recomputed(module: nn.Module, x: Tensor) -> Tensor:
    """`module(x)`, run again in the backward pass instead of storing what lies between."""
    if not (module.training and torch.is_grad_enabled()):
        return module(x)
    return checkpoint(
        module, x, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_held(module))
    )


@contextmanager
def _statistics_held(module: nn.Module) -> Iterator[None]:
    """The second run must not count towards the norms' running statistics."""
    momenta = {norm: norm.momentum for norm in module.modules() if isinstance(norm, nn.BatchNorm2d)}
    for norm in momenta:
        norm.momentum = 0.0
    try:
        yield
    finally:
        for norm, momentum in momenta.items():
            norm.momentum = momentum
