"""Data-parallel training, in the processes of `torchrun` or in forked processes on one machine."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue

import torch
from torch import Tensor, distributed
from torch.multiprocessing.spawn import ProcessException, start_processes

from trapd.errors import TrapdError

# One process may spend far longer than another on preparing its images.
COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int
    world_size: int

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def average_tensors(self, tensors: list[Tensor]) -> None:
        """Replace each tensor, in place, by its mean over all processes.

        DistributedDataParallel does this for gradients, but not if layers are frozen during training.
        """
        if self.world_size == 1:
            return
        flattened = torch.cat([tensor.flatten() for tensor in tensors]) / self.world_size
        distributed.all_reduce(flattened)
        means = flattened.split([tensor.numel() for tensor in tensors])
        for tensor, mean in zip(tensors, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def average_scalar(self, value: float) -> float:
        if self.world_size == 1:
            return value
        tensor = torch.tensor([value], dtype=torch.float64, device=select_device())
        self.average_tensors([tensor])
        return tensor.item()

    def wait_at_barrier(self) -> None:
        if self.world_size > 1:
            distributed.barrier()


def get_process_group() -> ProcessGroup:
    """Return the current group. Outside distributed training, it contains only this process."""
    if distributed.is_initialized():
        return ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    return ProcessGroup(rank=0, world_size=1)


def select_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def count_cpu_cores() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def join_torchrun_group() -> Iterator[ProcessGroup]:
    """Initialize the process group if `torchrun` started this process, and yield the current group."""
    if not distributed.is_torchelastic_launched():
        yield get_process_group()
        return
    backend = "gloo"
    if torch.cuda.is_available():
        backend = "nccl"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    try:
        yield get_process_group()
    finally:
        distributed.destroy_process_group()


def run_in_forked_group(target: Callable[[], None], world_size: int) -> None:
    """Call `target` in each of `world_size` forked processes, and re-raise a TrapdError or an OSError."""
    # torch would wrap these errors in a traceback, or report only a peer's lost connection.
    errors: SimpleQueue[Exception] = get_context("fork").SimpleQueue()
    with tempfile.TemporaryDirectory() as temp_directory:
        arguments = (world_size, f"file://{temp_directory}/store", target, errors)
        try:
            start_processes(_run_worker, arguments, world_size, start_method="fork")
        except ProcessException:
            if errors.empty():
                raise
            raise errors.get() from None


def _run_worker(
    rank: int, world_size: int, init_method: str, target: Callable[[], None], errors: "SimpleQueue[Exception]"
) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", init_method, COLLECTIVE_TIMEOUT, world_size, rank)
    try:
        target()
    except (TrapdError, OSError) as error:
        errors.put(error)
        raise
    distributed.destroy_process_group()
