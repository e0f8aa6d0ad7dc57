"""Weights to hand on: what predicting and fine-tuning need, and nothing else."""

from dataclasses import replace
from pathlib import Path

from sunet.checkpoint.settings import load_for_inference
from sunet.checkpoint.stored import Description, save_content
from sunet.checkpoint.weights import read_content
from sunet.config import ConfigSource, Overrides
from sunet.utils.errors import InputError


def export_weights(
    model: str, out: Path, config: ConfigSource | None, overrides: Overrides
) -> None:
    weights, cfg, labels = load_for_inference(model, config, overrides)
    if out.exists() and {"trainer", "pq"} & read_content(str(out), out).keys():
        raise InputError(f"{out}: is a run's own checkpoint, which would be lost. Change --out")
    description = replace(weights.description or Description(cfg, labels), cfg=cfg)
    # Copies, since a tensor that is mapped from a file would be saved with all of its storage.
    tensors = {name: tensor.clone() for name, tensor in weights.tensors.items()}
    save_content(out, description.to_json() | {"model": tensors})
