"""What suits this machine: device, precision and loader workers."""

import torch

from sunet.utils.errors import InputError
from sunet.utils.system import core_count

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_device(name: str) -> None:
    """Refuse a device that is absent, full or without a driver, and give torch's reason."""
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().splitlines()[0]
        full = "out of memory" in cause
        fix = "Stop what fills it, or choose another" if full else "MODEL.DEVICE cpu does without"
        raise InputError(f"MODEL.DEVICE {name!r} cannot be used ({cause}). {fix}") from None


def default_workers() -> int:
    """Loader processes. On a CPU they take cores from the network, so small machines get none."""
    return min(4, core_count() if torch.cuda.is_available() else core_count() // 4)


def choose_precision(setting: str, device: torch.device) -> str:
    """Resolve "auto": bf16 where it is native, and otherwise fp16 on a GPU and fp32 on a CPU."""
    if setting in PRECISIONS:
        return setting
    if setting != "auto":
        raise InputError(f"SUNET.PRECISION is {setting!r}; use auto, bf16, fp16 or fp32")
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        # Cards before Volta have no fast fp16, and those before Ampere no bf16.
        return "bf16" if generation >= 8 else "fp16" if generation == 7 else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"
