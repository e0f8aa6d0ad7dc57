"""This process and its machine: pools of threads and processes, the allocator, and imports."""

import ctypes
import importlib
import multiprocessing
import os
import platform
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sunet.utils.errors import InputError, Stopped

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
CHUNK = 100  # items that a process takes at a time
# Forked workers have the user's registered parts, and do not run the user's script again. Since
# Python 3.14 they are no longer the default.
WORKER_CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle these signals within the block. Outside the main thread it does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def stop(number: int, _frame: Any) -> None:
    """A signal handler. Further signals are ignored, so that the work can still be saved."""
    for other in STOP_SIGNALS:
        if signal.getsignal(other) is stop:
            signal.signal(other, signal.SIG_IGN)
    raise Stopped(number)


def import_modules(names: Iterable[str]) -> None:
    """Import a user's modules, each by its name or its `.py` file. Their errors pass through."""
    for name in names:
        file = Path(name)
        folder, module = (file.parent, file.stem) if file.suffix == ".py" else (Path(), str(name))
        if str(folder.resolve()) not in sys.path:
            sys.path.append(str(folder.resolve()))
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            raise InputError(f"--import {name}: no such module") from None


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int | None = None
) -> Generator[Result]:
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


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    """`map` in order, for work that holds the interpreter's lock. Few items get threads instead."""
    processes = min(core_count(), 32, len(items) // CHUNK)
    if processes < 2:
        yield from map_in_threads(function, items)
        return
    with ProcessPoolExecutor(processes, WORKER_CONTEXT) as pool:
        yield from pool.map(function, items, chunksize=CHUNK)
