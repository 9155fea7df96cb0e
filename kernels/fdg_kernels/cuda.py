"""The CUDA backend, for CuPy arrays. Work is queued on the current stream.

CuPy caches one cuFFT plan for each shape. Batches are padded to a few sizes, so that the plans are reused.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cupyx.scipy import fft
from scipy.fft import next_fast_len

from .definitions import Floats, gaussian_taps, reflected, thin_form

DeviceArray = Any

SOURCE = Path(__file__).with_suffix(".cu")
_INPUTS_SOURCE = SOURCE.with_name("inputs.cu")

_BLOCK = 256
_THIN_ROWS = 4
_BATCH_STEP, _MOST_IMAGES = 16, 256
# Float planes, two spectra, the inverse's output, and cuFFT's work areas.
_BYTES_PER_PIXEL = 3 * 4 * 8


def highpass(images: DeviceArray, radii: tuple[float, ...]) -> DeviceArray:
    images = cupy.ascontiguousarray(images)
    out = cupy.empty((len(radii), *images.shape), np.uint8)
    for part in _parts(*images.shape[:3]):
        _subtract_low_frequencies(images[part], radii, out[:, part])
    return out


def scale_spectrum(images: DeviceArray, alpha: Floats, beta: Floats) -> DeviceArray:
    images = cupy.ascontiguousarray(images)
    count, height, width, _ = images.shape
    out = cupy.empty(images.shape, np.uint8)
    alphas, betas = cupy.asarray(alpha), cupy.asarray(beta)
    keeps_all = cupy.zeros(count, np.float32)
    for part in _parts(count, height, width):
        spectra = fft.rfft2(_planes(images[part]))
        scaled = cupy.zeros(spectra.shape, np.complex64)
        used = 3 * len(out[part]) * spectra[0].size
        launch("scale_polar", used, spectra, scaled, alphas[part], betas[part], keeps_all, 0, height, width)
        launch("to_images", out[part].size // 3, _inverse(scaled, height, width), out[part], height * width)
    return out


def gaussian_highpass(images: DeviceArray, kernel_size: int) -> DeviceArray:
    images = cupy.ascontiguousarray(images)
    count, height, width, _ = images.shape
    out = cupy.empty((count, height, width, 1), np.uint8)
    (rows, row_gains), (columns, column_gains) = (_blur_axis(side, kernel_size, _device()) for side in (height, width))
    long = (len(rows), len(columns))
    for part in _parts(count, *long):
        grey = _padded_batch(len(out[part]), *long)
        launch("extend_grey", len(out[part]) * grey[0].size, images[part], grey, rows, columns, height, width, *long)
        spectra = fft.rfft2(grey)
        launch("remove_blur", spectra.size, spectra, row_gains, column_gains, *long)
        launch(
            "crop_magnitude",
            out[part].size,
            _inverse(spectra, *long),
            out[part],
            height,
            width,
            *long,
            kernel_size // 2,
        )
    return out


def _subtract_low_frequencies(images: DeviceArray, radii: tuple[float, ...], out: DeviceArray) -> None:
    """Projects on the few sines and cosines that the largest disc holds, and subtracts."""
    count, height, width, _ = images.shape
    vertical, horizontal, masks, depths = _thin_form(height, width, radii, _device())
    across = _planes(images).reshape(-1, width) @ horizontal.T
    coefficients = vertical @ across.reshape(-1, height, len(horizontal))
    lines = ((coefficients * masks[:, None]).reshape(-1, len(horizontal)) @ horizontal).reshape(len(radii), -1)
    threads = count * math.ceil(height / _THIN_ROWS) * width * 3
    for level, depth in enumerate(depths):
        launch(
            "subtract_thin", threads, images, lines[level], vertical, out[level], height, width, len(vertical), depth
        )


def _batch_limit(height: int, width: int) -> int:
    """How many images fit half the free memory, and the kernels' 32-bit indices."""
    free = cupy.cuda.Device().mem_info[0] + cupy.get_default_memory_pool().free_bytes()
    fitting = min(free // 2, 2**31) // (_BYTES_PER_PIXEL * height * width)
    return int(max(1, min(_MOST_IMAGES, fitting - fitting % _BATCH_STEP or fitting)))


def _parts(count: int, height: int, width: int) -> Iterator[slice]:
    limit = _batch_limit(height, width)
    return (slice(start, start + limit) for start in range(0, count, limit))


def _padded_batch(count: int, *shape: int) -> DeviceArray:
    rows = count if count < _BATCH_STEP else math.ceil(count / _BATCH_STEP) * _BATCH_STEP
    batch = cupy.empty((rows, *shape), np.float32)
    batch[count:] = 0
    return batch


def _planes(images: DeviceArray) -> DeviceArray:
    count, height, width, _ = images.shape
    planes = _padded_batch(count, 3, height, width)
    launch("to_planes", count * height * width, images, planes, height * width)
    return planes.reshape(-1, height, width)


def _inverse(spectra: DeviceArray, height: int, width: int) -> DeviceArray:
    """The kernels fold in the 1 / (H W), and no spectrum is needed again, which saves CuPy two passes."""
    return cupy.ascontiguousarray(fft.irfft2(spectra, (height, width), norm="forward", overwrite_x=True))


def launch(name: str, threads: int, *arguments: DeviceArray | int) -> None:
    """CuPy checks neither strides nor types, and would pass a Python int as 64 bits."""
    if not all(isinstance(argument, int) or argument.flags.c_contiguous for argument in arguments):
        raise ValueError(f"{name} needs contiguous arrays")
    values = tuple(np.int32(argument) if isinstance(argument, int) else argument for argument in (threads, *arguments))
    _module().get_function(name)((math.ceil(threads / _BLOCK),), (_BLOCK,), values)


def _device() -> int:
    return int(cupy.cuda.Device().id)


@cache
def _module() -> Any:
    return cupy.RawModule(code=SOURCE.read_text() + _INPUTS_SOURCE.read_text())


@lru_cache(maxsize=32)
def _thin_form(height: int, width: int, radii: tuple[float, ...], _device: int) -> tuple[Any, Any, Any, list[int]]:
    vertical, horizontal, masks = thin_form(height, width, radii)
    return (
        cupy.asarray(vertical),
        cupy.asarray(horizontal),
        cupy.asarray(masks),
        [int(mask[:, 0].sum()) for mask in masks],
    )


@lru_cache(maxsize=32)
def _blur_axis(length: int, kernel_size: int, _device: int) -> tuple[DeviceArray, DeviceArray]:
    """The source of each place on the extended axis, and the blur's gain at each of its frequencies."""
    sources = reflected(length, kernel_size // 2)
    long = next_fast_len(len(sources), real=True)
    offsets = np.arange(kernel_size) - kernel_size // 2
    gains = np.cos(2 * np.pi * np.outer(np.arange(long), offsets) / long) @ gaussian_taps(kernel_size)
    return cupy.asarray(np.resize(sources, long).astype(np.int32)), cupy.asarray(gains.astype(np.float32))
