"""Group norm whose result does not depend on the number of threads."""

import torch
from torch import Tensor, nn


class RepeatableGroupNorm(nn.GroupNorm):
    """The channels-last CPU kernel sums each thread's share apart, and bf16 magnifies the rounding.

    The other kernel gives each group to one thread, so any number of processes scores alike. Its
    backward pass is faster too, the two copies included.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        return super().forward(x.contiguous()).contiguous(memory_format=torch.channels_last)


def make_group_norms_repeatable(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.GroupNorm:
            module.__class__ = RepeatableGroupNorm
