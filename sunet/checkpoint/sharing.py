"""Weights to hand on: what predicting and fine-tuning need, and nothing else."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sunet.checkpoint.seen import seen_pictures
from sunet.checkpoint.settings import load_for_inference
from sunet.checkpoint.stored import Description, save_content
from sunet.checkpoint.weights import read_content
from sunet.config import ConfigSource, Overrides
from sunet.data.fingerprints import pack
from sunet.utils.errors import InputError

# Without AdamW's two moments a third of a checkpoint is left. Where more is, as with frozen layers
# or SGD, the large kernels are stored in fp16, which is finer than the bf16 that they run in.
LOSSLESS_SHARE = 0.335


def export_weights(
    model: str, out: Path, config: ConfigSource | None, overrides: Overrides
) -> None:
    weights, cfg, labels = load_for_inference(model, config, overrides)
    if out.exists() and {"trainer", "pq"} & read_content(str(out), out).keys():
        raise InputError(f"{out}: is a run's own checkpoint, which would be lost. Change --out")
    seen = pack(seen_pictures(weights.description))
    description = replace(weights.description or Description(cfg, labels), cfg=cfg, seen=seen)
    tensors = _copies(weights.tensors, halve=False)
    distinct = {id(tensor): tensor.nbytes for tensor in tensors.values()}
    if sum(distinct.values()) > LOSSLESS_SHARE * weights.path.stat().st_size and weights.trainer:
        tensors = _copies(weights.tensors, halve=True)
    save_content(out, description.to_json() | {"model": tensors})


def _copies(tensors: dict[str, Tensor], halve: bool) -> dict[str, Tensor]:
    """Copies that are free of the mapped file. A layer that has two names is copied once."""
    copies: dict[tuple[int, torch.Size], Tensor] = {}
    for tensor in tensors.values():
        is_kernel = tensor.ndim > 1 and tensor.numel() > 1000 and tensor.dtype == torch.float32
        dtype = torch.float16 if halve and is_kernel and tensor.abs().max() < 1e4 else tensor.dtype
        copies[tensor.data_ptr(), tensor.shape] = tensor.to(dtype, copy=True)
    return {name: copies[tensor.data_ptr(), tensor.shape] for name, tensor in tensors.items()}
