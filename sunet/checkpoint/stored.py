"""What our checkpoints and ONNX files say about their model: plain values, so no code is run."""

import base64
import os
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import torch
from detectron2.config import CfgNode

from sunet.checkpoint.parts import foreign_parts
from sunet.config import config_from_dict, config_to_dict
from sunet.config.files import SCHEDULE_KEYS
from sunet.config.node import PER_SET
from sunet.config.resolution import path_ending
from sunet.io.files import replacing
from sunet.structures.labels import LabelSpace
from sunet.utils.errors import InputError

FORMAT_VERSION = 2
# These tell where things lay on the machine that trained. Only a run's config.yaml keeps them.
PRIVATE_KEYS = ("DATASETS.", "SUNET.DATA.IMAGES", "SUNET.DATA.VAL_IMAGES", "OUTPUT_DIR")


@dataclass(frozen=True)
class Description:
    """A stored model, but for its weights.

    Attributes:
        seen: the fingerprints of the pictures that it was trained on, or None if that is unknown.
        parts: the module of each registered part that is neither ours nor Detectron2's, by name.
    """

    cfg: CfgNode
    labels: LabelSpace
    seen: bytes | None = field(default=None, repr=False)
    parts: dict[str, str] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        values = config_to_dict(self.cfg)
        config = {key: v for key, v in values.items() if not key.startswith(PRIVATE_KEYS)}
        config[PER_SET] = [[path_ending(str(name)), *rest] for name, *rest in config[PER_SET]]
        for key in ("MODEL.WEIGHTS", "SUNET.BACKBONE.DETAIL_WEIGHTS"):
            if not config[key].startswith(
                "timm/"
            ):  # It is a path, or a URL with perhaps a password.
                config[key] = PurePath(config[key].partition("?")[0]).name
        return {
            "format_version": FORMAT_VERSION,
            "config": config,
            "labels": self.labels.to_json(),
            "background": self.labels.background,
            "seen": None if self.seen is None else base64.b64encode(self.seen).decode(),
            "parts": self.parts | foreign_parts(self.cfg),
        }

    @classmethod
    def from_json(cls, source: str, content: dict[str, Any]) -> "Description":
        version = content["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{source}: its format, {version}, is newer than this version of sunet reads "
                f"({FORMAT_VERSION}). Upgrade sunet"
            )
        config, labels = content.get("config"), content.get("labels")
        if not (isinstance(config, dict) and isinstance(labels, list)):
            raise InputError(f"{source}: its config or its classes are damaged")
        if version == 1:  # It did not record which keys were open, and always scaled the schedule.
            config = config | {"SUNET.AUTO": list(SCHEDULE_KEYS)}
        seen = content.get("seen")
        return cls(
            config_from_dict(config),
            LabelSpace.from_json(labels, content.get("background", False)),
            None if seen is None else base64.b64decode(seen),
            content.get("parts", {}),
        )


def save_content(path: Path, content: dict[str, Any]) -> None:
    """Write a checkpoint. The file is whole, or as it was before, whatever happens meanwhile."""
    with replacing(path) as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # torch hides a failed write behind its own error.
            raise error.__context__ or error from None
        file.flush()
        os.fsync(file.fileno())
