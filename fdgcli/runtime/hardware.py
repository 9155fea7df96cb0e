"""Where and how a network runs. Nothing here is part of a run's identity, except the number of ranks."""

import atexit
import ctypes
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from fdg_kernels import tensors, threads
from fdg_kernels.layers import FastLayers

from ..errors import FdgError, unknown
from . import PRECISIONS
from .memory import reuse_freed_memory

log = logging.getLogger(__name__)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str = "float32"
    compile: bool = False
    streams: bool = False  # never keeps the stored images on the device
    rank: int = 0
    ranks: int = 1
    runs_on_device: int = 1  # runs that use this device at once
    cuda_graph: bool | None = None  # None leaves it to `train.graph.takes_graph`

    @classmethod
    def choose(
        cls,
        device: str = "auto",
        precision: str = "auto",
        compile: bool = False,
        streams: bool = False,
        cuda_graph: bool | None = None,
    ) -> "Hardware":
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        chosen = choose_device(device)
        if cuda_graph and chosen.type != "cuda":
            raise FdgError("--cuda-graph needs a GPU, and this run would use the CPU.")
        precision = best_precision(chosen) if precision == "auto" else precision
        return cls(chosen, precision, compile, streams, cuda_graph=cuda_graph)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def leads(self) -> bool:
        """Whether this process is the one that prints and writes."""
        return self.rank == 0

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.is_cuda else self.device.type

    @contextmanager
    def fast_arithmetic(self) -> Iterator[None]:
        """For the forward passes of training. A run's scores are taken in float32."""
        with ExitStack() as stack:
            if self.precision != "float32":
                stack.enter_context(torch.autocast(self.device.type, getattr(torch, self.precision)))
            if self.device.type == "cpu" and not self.compile:
                stack.enter_context(FastLayers())
            yield

    def tune(self) -> None:
        """Process-wide switches for speed."""
        threads.set_threads(torch.get_num_threads())
        if self.is_cuda:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.allow_tf32 = False  # Scores in float32 should agree with a CPU's.
            if obstacle := tensors.fuse(self.device):
                log.warning("Batches are made with torch's slower operators, and not fdg's kernels (%s).", obstacle)
        else:
            reuse_freed_memory()

    def joined(self) -> "Hardware":
        """This process's share of a `torchrun` job, if it is in one."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1:
            return self
        if self.is_cuda:
            torch.cuda.set_device(self.device)  # NCCL gathers objects on the current device.
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if self.is_cuda else "gloo")
            atexit.register(distributed.destroy_process_group)
        return replace(self, rank=distributed.get_rank(), ranks=distributed.get_world_size())

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank. It also waits for them all."""
        values: list[Any] = [value] * self.ranks
        if self.ranks > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast_from_rank_0(self, tensors: list[Tensor]) -> None:
        if self.ranks > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, src=0)


def choose_device(name: str) -> torch.device:
    """The device, once a kernel has run on it."""
    device = parse_device(name)
    if device.type == "cuda":
        try:  # torch counts a GPU that its CUDA has no kernels for.
            (torch.zeros((), device=device) + 1).item()
        except RuntimeError as error:
            raise FdgError(
                f"This build of torch cannot run on {device} ({str(error).splitlines()[0]}). "
                "A V100 or an older GPU needs the build for CUDA 12.6. Or use --device cpu."
            ) from None
    return device


def parse_device(name: str) -> torch.device:
    """It starts nothing on a GPU, so the process takes none of its memory. Under torchrun, each rank has its own."""
    if name == "auto" and not gpu_count() and (problem := unusable_gpu()):
        log.warning("%s Until then, fdg works on the CPU, which is far slower.", problem)
    try:
        device = torch.device(("cuda" if gpu_count() else "cpu") if name == "auto" else name)
    except RuntimeError:
        raise FdgError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.") from None
    if device.type not in ("cpu", "cuda"):
        raise FdgError(f"fdg does not run on '{name}'. Use auto, cpu, cuda or cuda:N.")
    if device.type == "cpu":
        return torch.device("cpu")
    index = int(os.environ["LOCAL_RANK"]) if _is_one_of_several_ranks() else device.index or 0
    if index >= gpu_count():
        problem = unusable_gpu() or "torch finds no such GPU."
        raise FdgError(f"The device cuda:{index} cannot be used: {problem} Run fdg doctor, or use --device cpu.")
    return torch.device("cuda", index)


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def unusable_gpu() -> str | None:
    """Why torch cannot use the NVIDIA GPU that this machine has. None if it can, or if there is none to use."""
    if gpu_count() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not (driver := _driver_cuda_version()):
        return None
    if torch.version.cuda is None:
        return (
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built for the CPU alone. "
            f"Install a build for CUDA {driver[0]}, from https://pytorch.org/get-started/locally/."
        )
    if int(torch.version.cuda.partition(".")[0]) > driver[0]:
        return (
            f"This machine has an NVIDIA GPU, but its driver supports CUDA up to {driver[0]}.{driver[1]}, and torch is "
            f"built for {torch.version.cuda}. Update the driver, or install a build of torch for CUDA {driver[0]}."
        )
    return None


def _driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that NVIDIA's driver supports. None without a driver, or without a GPU for this process."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version)):  # Each gives 0 on success.
        return None
    return version.value // 1000, version.value % 1000 // 10


def _is_one_of_several_ranks() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


def best_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"
    capabilities = torch.cpu.get_capabilities()
    return "bfloat16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "float32"
