"""Chooses the decoder and the backend, and says why."""

import importlib.util
from dataclasses import dataclass
from functools import cache

from fdg_kernels.threads import available_cores

from ..errors import FdgError
from .decoders import CpuDecoder, Decoder

INSTALL_CUDA = 'In a clone of fdg, run: pip install ".[cuda13]" (or ".[cuda12]", after a CUDA 12 build of torch)'


@dataclass(frozen=True)
class Choice:
    name: str
    reason: str


@dataclass(frozen=True)
class Engines:
    decoder: Choice
    backend: Choice
    workers: int

    def make_decoder(self, size: int) -> Decoder:
        if self.decoder.name == "cpu":
            return CpuDecoder(size, self.workers)
        from .dali import DaliDecoder

        return DaliDecoder(size, self.workers, on_gpu=cuda_obstacle() is None)


def choose_engines(decoder: str = "auto", backend: str = "auto", workers: int | None = None) -> Engines:
    return Engines(_choose_decoder(decoder), _choose_backend(backend), workers or available_cores())


@cache
def cuda_obstacle() -> str | None:
    """Why CuPy cannot run here, or None if it can."""
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed"
    try:
        import cupy

        return None if cupy.cuda.is_available() else "CuPy finds no GPU"
    except (ImportError, RuntimeError) as error:
        return f"CuPy finds no usable GPU ({str(error).strip().splitlines()[0]})"


def has_dali() -> bool:
    return bool(importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"))


def _choose_backend(wanted: str) -> Choice:
    if wanted == "cpu":
        return Choice("cpu", "as asked")
    obstacle = cuda_obstacle()
    if obstacle and wanted == "cuda":
        raise FdgError(f"--backend cuda cannot run: {obstacle}. {INSTALL_CUDA}. Or use --backend cpu.")
    return Choice("cpu", obstacle) if obstacle else Choice("cuda", "CuPy finds a GPU")


def _choose_decoder(wanted: str) -> Choice:
    if wanted == "cpu":
        return Choice("cpu", "as asked")
    if not has_dali():
        if wanted == "dali":
            raise FdgError(f"--decoder dali cannot run: DALI is not installed. {INSTALL_CUDA}. Or use --decoder cpu.")
        return Choice("cpu", "DALI is not installed")
    if obstacle := cuda_obstacle():
        return Choice("dali", f"as asked; on the CPU, as {obstacle}") if wanted == "dali" else Choice("cpu", obstacle)
    return Choice("dali", "on the GPU")
