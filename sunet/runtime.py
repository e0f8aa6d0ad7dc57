"""What suits this machine: device, precision, workers and memory allocator."""

import ctypes
import os
import platform
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from sunet.errors import InputError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}

Item = TypeVar("Item")
Result = TypeVar("Result")


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def check_device(name: str) -> None:
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError):
        raise InputError(f"MODEL.DEVICE is {name!r}, which this machine does not have") from None


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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


def keep_freed_memory() -> None:
    """Make glibc reuse freed blocks, for the whole process. Does nothing on other C libraries.

    By default every large tensor is handed back to the system and faulted in again page by page,
    which costs a third of a CPU forward pass.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result, None, None]:
    """`map` in order on a thread pool that runs only a few items ahead, so memory stays steady."""
    threads = threads or min(core_count(), 16)
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(function, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
