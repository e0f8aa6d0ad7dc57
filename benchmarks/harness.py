"""Timing in separate processes, and printing tables."""

import logging
import multiprocessing
import platform
import re
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch.nn import functional as F

from sunet.utils.devices import PRECISIONS, choose_precision, default_device
from sunet.utils.system import WORKER_CONTEXT, core_count


@dataclass(frozen=True)
class Setup:
    data: Path
    scratch: Path
    checkpoints: list[Path]
    repeats: int
    only: tuple[str, ...]


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call in a new process, which has its own allocator settings and its own peak memory."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _prepare) as pool:
        return pool.submit(function, *arguments).result()


def _prepare() -> None:
    # The peer's loader workers start as ours do.
    multiprocessing.set_start_method(WORKER_CONTEXT.get_start_method(), force=True)
    warnings.simplefilter("ignore")
    logging.disable()


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], Any]) -> float:
    start = now()
    work()
    return now() - start


def median_seconds(work: Callable[[], Any], repeats: int, warm_ups: int = 1) -> float:
    return statistics.median([seconds(work) for _ in range(warm_ups + repeats)][warm_ups:])


def format_seconds(value: float) -> str:
    """To the hundredth on a CPU, and to the thousandth on a GPU."""
    return f"{value:.{3 if torch.cuda.is_available() else 2}f}"


def flops_per_second(precision: str) -> float:
    """The ceiling: a large 3×3 convolution in the best layout."""
    options = {"dtype": PRECISIONS[precision], "device": default_device()}
    x, weight = (
        torch.randn(shape, **options).contiguous(memory_format=torch.channels_last)
        for shape in ((1, 256, 128, 256), (256, 256, 3, 3))
    )
    best = min(seconds(lambda: F.conv2d(x, weight, padding=1)) for _ in range(10))
    return 2 * x.numel() * 9 * 256 / best


def megabytes(field: str = "VmHWM", file: str = "/proc/self/status") -> float:
    """A memory figure of a Linux process; by default this one's peak."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(file).read_text())
    assert found
    return int(found[1]) / 1024


def peak_megabytes() -> float:
    return torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_available() else megabytes()


def machine() -> str:
    device = default_device()
    name = torch.cuda.get_device_name() if device == "cuda" else device
    precision = choose_precision("auto", torch.device(device))
    parts = platform.machine(), f"{core_count()} cores", name, precision
    return ", ".join([*parts, f"torch {torch.__version__}"])


def show(title: str, rows: list[dict[str, Any]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}", flush=True)
