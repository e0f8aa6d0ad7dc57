"""One training step, with the loss scaled where fp16's gradients would underflow."""

import time
from collections.abc import Iterable
from typing import cast

import torch
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from torch import nn

from sunet.data.loaders import Batch
from sunet.utils.errors import InputError


class ScalingTrainer(SimpleTrainer):
    """Unlike Detectron2's `AMPTrainer`, it runs on any device and leaves autocast to the model."""

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable,
        optimizer: torch.optim.Optimizer,
        scaler: torch.amp.GradScaler,
    ) -> None:
        super().__init__(model, batches, optimizer)
        self.scaler = scaler
        self.stopped_together = False
        # The scaler must skip a step that overflowed. Fused SGD, left to skip its first one itself,
        # keeps momenta that it never initialised.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = self._next_batch()
        waited = time.perf_counter() - start
        losses = self.model(batch)
        self.optimizer.zero_grad()
        self.scaler.scale(cast(torch.Tensor, sum(losses.values()))).backward()
        self._write_metrics(losses, waited)
        self.scaler.unscale_(self.optimizer)  # The optimiser clips the true gradients.
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _next_batch(self) -> Batch:
        """A bad picture in any process stops them all, so that the main one can still save."""
        batch, fault = [], None
        try:
            batch = next(self._data_loader_iter)
        except InputError as error:
            fault = error
        for found in comm.all_gather(fault):
            if found:
                self.stopped_together = True
                raise found
        return batch
