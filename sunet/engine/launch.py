"""Starting one process per device: NCCL on GPUs and gloo on CPUs, by flags or under torchrun."""

import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm

from sunet.utils.errors import InputError
from sunet.utils.system import core_count

# Other processes wait this long while the main one computes AP or saves.
PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Cluster:
    """Detectron2's launch flags. Without GPUs, `processes` counts CPU processes."""

    processes: int = 1  # on each machine
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


def launch(job: Callable[[], None], cluster: Cluster, on_gpu: bool) -> None:
    """Run `job` in every process. It must be picklable."""
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        machines, machine = (int(os.environ[name]) // local for name in ("WORLD_SIZE", "RANK"))
        _join(
            int(os.environ["LOCAL_RANK"]), job, Cluster(local, machines, machine, "env://"), on_gpu
        )
    elif cluster.processes * cluster.machines <= 1:
        job()
    else:
        _spawn(job, cluster, on_gpu)


def _spawn(job: Callable[[], None], cluster: Cluster, on_gpu: bool) -> None:
    if on_gpu and cluster.processes > torch.cuda.device_count():
        raise InputError(
            f"--num-gpus is {cluster.processes}, but this machine has {torch.cuda.device_count()}"
        )
    if cluster.url == "auto":
        if cluster.machines > 1:
            raise InputError("several machines need --dist-url tcp://FIRST_MACHINE:PORT")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            cluster = Cluster(cluster.processes, url=f"tcp://127.0.0.1:{probe.getsockname()[1]}")
    group = mp.spawn(_join, (job, cluster, on_gpu), cluster.processes, join=False)

    def pass_on(number: int, _frame: object) -> None:
        for process in group.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    previous = {n: signal.signal(n, pass_on) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        while not group.join(grace_period=10):
            pass
    except mp.ProcessExitedException as failure:  # the process has said why
        raise SystemExit(failure.exit_code if failure.exit_code > 0 else str(failure)) from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _join(local_rank: int, job: Callable[[], None], cluster: Cluster, on_gpu: bool) -> None:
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
    job()
    comm.synchronize()
    dist.destroy_process_group()
