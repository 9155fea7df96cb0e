"""Chooses the decoder and the backend, and says why."""

import gc
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache

from fdg_kernels.threads import available_cores

from ..data.images import ALL_BITS
from ..errors import FdgError
from .decoders import CpuDecoder, Decoder

INSTALL_CUDA = 'In a clone of fdg, run: pip install ".[cuda13]" (or ".[cuda12]", after a CUDA 12 build of torch)'


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str
    is_on_gpu: bool = False


@dataclass(frozen=True)
class Engines:
    decoder: Choice
    backend: Choice
    workers: int
    gpu: int = 0

    def make_decoder(self, size: int, bits: int = ALL_BITS, padded: bool = False) -> Decoder:
        if self.decoder.name == "cpu":
            return CpuDecoder(size, self.workers, bits, padded)
        from .dali import DaliDecoder

        return DaliDecoder(size, self.workers, self.decoder.is_on_gpu, bits, self.gpu, padded)

    def on_gpu(self) -> AbstractContextManager[object]:
        """Makes the chosen GPU CuPy's current one. Each thread has its own."""
        return _device(self.gpu) if self.decoder.is_on_gpu or self.backend.is_on_gpu else nullcontext()

    def free_gpu_memory(self) -> None:
        """CuPy and DALI keep freed memory in pools, where a training run in this process could not use it."""
        if not (self.decoder.is_on_gpu or self.backend.is_on_gpu):
            return
        import cupy

        gc.collect()  # A pipeline's buffers return to the pool only when it is gone.
        with self.on_gpu():
            cupy.fft.config.get_plan_cache().clear()
            cupy.get_default_memory_pool().free_all_blocks()
            cupy.get_default_pinned_memory_pool().free_all_blocks()
        if self.decoder.is_on_gpu:
            importlib.import_module("nvidia.dali.backend").ReleaseUnusedMemory()


def choose_engines(
    decoder: str = "auto", backend: str = "auto", workers: int | None = None, device: str = "auto"
) -> Engines:
    """`device` is that of the job which needs the data: auto, cpu, cuda or cuda:N. No other GPU is touched."""
    number = device.partition(":")[2]
    gpu = int(number) if number.isdecimal() else 0

    def obstacle() -> str | None:
        return "the job runs on the CPU" if device == "cpu" else cuda_obstacle(gpu)

    return Engines(
        _choose_decoder(decoder, obstacle), _choose_backend(backend, obstacle), workers or available_cores(), gpu
    )


@cache
def cuda_obstacle(gpu: int = 0) -> str | None:
    """Why CuPy cannot run on that GPU, or None if it can."""
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed"
    try:
        import cupy

        if not cupy.cuda.is_available():
            return "CuPy finds no GPU"
        # That only counts devices. One that this CUDA has dropped, such as a V100 under CUDA 13, fails at a kernel.
        with _device(gpu):
            (cupy.arange(2) + 1).get()
    except Exception as error:  # The driver, the runtime and the compiler each have errors of their own.
        return f"CuPy finds no usable GPU ({(str(error).strip() or type(error).__name__).splitlines()[0]})"
    return None


def _device(gpu: int) -> AbstractContextManager[object]:
    import cupy

    device: AbstractContextManager[object] = cupy.cuda.Device(gpu)
    return device


def has_dali() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def _choose_backend(wanted: str, find_obstacle: Callable[[], str | None]) -> Choice:
    if wanted == "cpu":
        return Choice("cpu", "as asked")
    obstacle = find_obstacle()
    if obstacle and wanted == "cuda":
        raise FdgError(f"--backend cuda cannot run: {obstacle}. {INSTALL_CUDA}. Or use --backend cpu.")
    return Choice("cpu", obstacle) if obstacle else Choice("cuda", "CuPy finds a GPU", is_on_gpu=True)


def _choose_decoder(wanted: str, find_obstacle: Callable[[], str | None]) -> Choice:
    if wanted == "cpu":
        return Choice("cpu", "as asked")
    if not has_dali():
        if wanted == "dali":
            raise FdgError(f"--decoder dali cannot run: DALI is not installed. {INSTALL_CUDA}. Or use --decoder cpu.")
        return Choice("cpu", "DALI is not installed")
    if obstacle := find_obstacle():
        return Choice("dali", f"as asked; on the CPU, as {obstacle}") if wanted == "dali" else Choice("cpu", obstacle)
    return Choice("dali", "on the GPU", is_on_gpu=True)
