"""A training run's folder: its checkpoints, which are never left half-written."""

import math
import os
import re
from pathlib import Path
from typing import Any

import torch

from sunet.checkpoint.weights import Weights, read_weights
from sunet.io.files import replacing
from sunet.utils.errors import InputError

FINAL = "model_final.pth"
BEST = "model_best.pth"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def numbered(self) -> list[Path]:
        """The periodic checkpoints, oldest first."""
        files = (f for f in self.path.glob("model_*.pth") if re.fullmatch(r"model_\d+", f.stem))
        return sorted(files, key=lambda file: int(file.stem.removeprefix("model_")))

    def refuse_if_used(self) -> None:
        if self.numbered() or (self.path / FINAL).exists() or (self.path / BEST).exists():
            raise InputError(
                f"{self.path}: holds the checkpoints of another run. Continue that run with "
                "--resume, or train into another folder"
            )

    def latest(self) -> Weights | None:
        """The checkpoint that got furthest, if there is one."""
        files = [*self.numbered()[-1:], *self.path.glob(FINAL)]
        checkpoints = [read_weights(file) for file in files]
        for checkpoint in checkpoints:
            if checkpoint.trainer is None or checkpoint.config is None:
                raise InputError(
                    f"{checkpoint.source}: not a run of sunet's, so it cannot be resumed. Start "
                    "from it with MODEL.WEIGHTS, in another folder"
                )
        return max(checkpoints, key=lambda c: (c.trainer or {})["iteration"], default=None)

    def best_pq(self) -> float:
        """The validation PQ of the best checkpoint so far."""
        best = self.path / BEST
        return (
            torch.load(best, "cpu", weights_only=True, mmap=True).get("pq", -math.inf)
            if best.exists()
            else -math.inf
        )

    def remove_unfinished_saves(self) -> None:
        for file in self.path.glob(".model_*.partial"):
            file.unlink()

    def save(self, name: str, content: dict[str, Any]) -> None:
        path = self.path / name
        with replacing(path) as file:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch hides a failed write behind its own error
                raise error.__context__ or error from None
            file.flush()
            os.fsync(file.fileno())
        if name != BEST:
            with replacing(self.path / "last_checkpoint") as file:  # for Detectron2's own tools
                file.write(name.encode())

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` periodic checkpoints; 0 keeps them all."""
        for file in self.numbered()[:-keep]:
            file.unlink()
