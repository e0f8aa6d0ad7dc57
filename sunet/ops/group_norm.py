"""Group norm whose result does not depend on the number of threads."""

import torch
from torch import Tensor, nn


class RepeatableGroupNorm(nn.GroupNorm):
    """Avoids the CPU's channels-last kernel, whose rounding depends on the number of threads.

    The other kernel gives each group to one thread, so any number of processes scores alike. Its
    backward pass is faster too, even with the two copies.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu:
            return super().forward(x)
        # Unlike `F.group_norm`, this also takes the single cell of a tiny picture's coarsest level.
        y = torch.group_norm(x.contiguous(), self.num_groups, self.weight, self.bias, self.eps)
        return y.contiguous(memory_format=torch.channels_last)
