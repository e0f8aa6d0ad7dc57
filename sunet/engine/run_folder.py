"""A training run's folder: its checkpoints, which are never left half-written."""

import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from sunet.checkpoint.sources import BEST, FINAL, numbered_checkpoints
from sunet.checkpoint.stored import PRIVATE_KEYS, save_content
from sunet.checkpoint.weights import Weights, read_weights
from sunet.config import config_to_dict, get_config
from sunet.io.files import replacing
from sunet.utils.errors import InputError

logger = logging.getLogger(__name__)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def numbered(self) -> list[Path]:
        return numbered_checkpoints(self.path)

    def refuse_if_used(self) -> None:
        if self.numbered() or (self.path / FINAL).exists() or (self.path / BEST).exists():
            raise InputError(
                f"{self.path}: holds the checkpoints of another run. Continue that run with "
                "--resume, or train into another folder"
            )

    def latest(self, quiet: bool = False) -> Weights | None:
        """The sound checkpoint that got furthest, if the folder has any checkpoints."""
        checkpoints, faults = [], []
        for candidates in (self.path.glob(FINAL), reversed(self.numbered())):
            for file in candidates:
                try:
                    checkpoints.append(read_weights(file))
                    break
                except InputError as fault:
                    faults.append(fault)
        if faults and not checkpoints:
            raise faults[0]
        for checkpoint in checkpoints:
            if checkpoint.trainer is None or checkpoint.config is None:
                raise InputError(
                    f"{checkpoint.source}: not a run of sunet's, so it cannot be resumed. Start "
                    "from it with --from, in another folder"
                )
        latest = max(checkpoints, key=lambda c: (c.trainer or {})["iteration"], default=None)
        for skipped in () if quiet else faults:
            logger.warning(f"{skipped}. Going on from {latest and latest.source} instead")
        return latest

    def save_config(self, cfg: CfgNode) -> None:
        """Every value is settled in the file, so what a user changes in a copy of it holds."""
        with replacing(self.path / "config.yaml") as file:
            file.write(get_config(cfg, {"SUNET.AUTO": []}).dump().encode())

    def paths(self) -> dict[str, Any]:
        """Where the run's data lies, which its checkpoints do not say."""
        file = self.path / "config.yaml"
        values = config_to_dict(get_config(file)) if file.exists() else {}
        return {key: value for key, value in values.items() if key.startswith(PRIVATE_KEYS)}

    def remove_unfinished_saves(self) -> None:
        for file in self.path.glob(".model_*.partial"):
            file.unlink()

    def save(self, name: str, content: dict[str, Any]) -> None:
        save_content(self.path / name, content)
        if name != BEST:
            with replacing(self.path / "last_checkpoint") as file:  # for Detectron2's own tools
                file.write(name.encode())

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` periodic checkpoints; 0 keeps them all."""
        for file in self.numbered()[:-keep]:
            file.unlink()
