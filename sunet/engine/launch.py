"""Starting one process per device: NCCL on GPUs and gloo on CPUs, by flags or under torchrun."""

import os
import pickle
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm

from sunet.utils.errors import InputError, Stopped, explained_failures
from sunet.utils.logs import ignore_others_warnings, log_to_terminal
from sunet.utils.system import (
    STOP_SIGNALS,
    core_count,
    handling,
    import_modules,
    keep_freed_memory,
    stop,
)

# Other processes wait this long while the main one computes AP or saves.
PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Cluster:
    """Detectron2's launch flags. Without GPUs, `processes` counts CPU processes."""

    processes: int = 1  # on each machine
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"
    imports: Sequence[str] = ()  # the modules that register a user's own parts

    def __post_init__(self) -> None:
        import_modules(self.imports)


def launch[Result](job: Callable[[], Result], cluster: Cluster, device: str) -> Result:
    """Run `job` in every process, and return the first one's result. Both must be picklable."""
    on_gpu = device != "cpu"
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        machines, machine = (int(os.environ[name]) // local for name in ("WORLD_SIZE", "RANK"))
        cluster = Cluster(local, machines, machine, "env://")
        return _join(int(os.environ["LOCAL_RANK"]), job, cluster, on_gpu)
    if cluster.processes * cluster.machines > 1:
        return _spawn(job, cluster, on_gpu)
    with explained_failures():
        return job()


def _spawn[Result](job: Callable[[], Result], cluster: Cluster, on_gpu: bool) -> Result:
    if on_gpu and cluster.processes > torch.cuda.device_count():
        raise InputError(
            f"--num-gpus is {cluster.processes}, but this machine has {torch.cuda.device_count()}"
        )
    if cluster.url == "auto":
        if cluster.machines > 1:
            raise InputError("several machines need --dist-url tcp://FIRST_MACHINE:PORT")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            cluster = replace(cluster, url=f"tcp://127.0.0.1:{probe.getsockname()[1]}")
    with tempfile.TemporaryDirectory() as folder:
        arguments = job, cluster, on_gpu, Path(folder)
        crash = _wait_for(mp.spawn(_work, arguments, cluster.processes, join=False))
        outcomes = [pickle.loads(file.read_bytes()) for file in sorted(Path(folder).iterdir())]
    if errors := [outcome for outcome in outcomes if isinstance(outcome, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, Stopped))
    if crash:
        raise crash
    return outcomes[0]


def _wait_for(group: mp.ProcessContext) -> Exception | None:
    """Pass signals on to the processes until they end. Returns the failure, if one failed."""

    def pass_on(number: int, _frame: object) -> None:
        for process in group.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    try:
        with handling(STOP_SIGNALS, pass_on):
            while not group.join(grace_period=10):
                pass
    except mp.ProcessExitedException as failure:
        return ChildProcessError(str(failure))
    except mp.ProcessRaisedException as failure:
        return failure
    return None


def _work(
    local_rank: int, job: Callable[[], Any], cluster: Cluster, on_gpu: bool, folder: Path
) -> None:
    """Be one of the spawned processes. The result, or the user's mistake, goes into `folder`."""
    keep_freed_memory()
    ignore_others_warnings()
    import_modules(cluster.imports)
    file = folder / f"{local_rank:04d}"
    try:
        with log_to_terminal(sys.stdout), handling(STOP_SIGNALS, stop):
            file.write_bytes(pickle.dumps(_join(local_rank, job, cluster, on_gpu)))
    except (InputError, OSError, Stopped) as error:
        file.write_bytes(pickle.dumps(error))
        # An exit status of 1 makes the launcher kill the others. After a signal they end anyway,
        # and the main one must have time to save.
        sys.exit(0 if isinstance(error, Stopped) and local_rank else 1)


def _join[Result](
    local_rank: int, job: Callable[[], Result], cluster: Cluster, on_gpu: bool
) -> Result:
    local = cluster.processes
    if on_gpu:
        torch.cuda.set_device(local_rank)
    else:
        torch.set_num_threads(max(min(torch.get_num_threads(), core_count() // local), 1))
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        cluster.url,
        timeout=PATIENCE,
        world_size=local * cluster.machines,
        rank=local * cluster.machine_rank + local_rank,
    )
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(local)
    with explained_failures():
        result = job()
    comm.synchronize()
    dist.destroy_process_group()
    return result
