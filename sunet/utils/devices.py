"""What suits this machine: device, precision and loader workers."""

import torch

from sunet.utils.errors import InputError
from sunet.utils.system import core_count

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_device(name: str) -> None:
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError):
        raise InputError(f"MODEL.DEVICE is {name!r}, which this machine does not have") from None


def default_workers() -> int:
    """Loader processes. On a CPU they take cores from the network, so small machines get none."""
    return min(4, core_count() if torch.cuda.is_available() else core_count() // 4)


def choose_precision(setting: str, device: torch.device) -> str:
    """Resolve "auto" to bf16 where the hardware computes it natively, and to fp32 elsewhere."""
    if setting in PRECISIONS:
        return setting
    if setting != "auto":
        raise InputError(f"SUNET.PRECISION is {setting!r}; use auto, bf16 or fp32")
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"
