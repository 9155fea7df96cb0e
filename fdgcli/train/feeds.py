"""Two ways to bring a step's stored uint8 images to the device: keep them there, or stream them."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fdg_kernels.definitions import Ints
from fdg_kernels.torch_ops import upload

from ..data.shards import Shards
from ..methods.view import ORIGINAL, View
from ..models.embed import row_batches
from ..runtime.hardware import Hardware
from ..runtime.overlap import map_ahead
from .draws import Draws

Stored = dict[str, tuple[str, ...]]  # for the originals and each stored view, its arrays
Fetched = tuple[Draws, dict[str, Tensor]]

_PREFETCH = 3
# On a CPU, handing the GIL back and forth at each read costs more than reading a smaller image in line.
_SMALLEST_PREFETCHED = 48
# Opening a shard costs more than reading such an image. In a large dataset, one step would open one for each image.
_STEPS_READ_TOGETHER = 16
_LOAD_ROWS = 128
# The rest of the free memory is for the network and its activations.
_RESIDENT_SHARE = 0.4


class Feed(Protocol):
    def __call__(self, steps: Iterable[Draws]) -> Generator[Fetched, None, None]: ...


def choose_feed(shards: Shards, stored: Stored, rows: Ints, hardware: Hardware, host_views: Sequence[View]) -> Feed:
    """`host_views` are computed beside the reading, before the images go to the device."""
    device = hardware.device
    row_bytes = sum(int(np.prod(shards.shape(array))) for arrays in stored.values() for array in arrays)
    if device.type == "cuda" and not host_views and not hardware.streams:
        torch.cuda.empty_cache()  # What an earlier run left cached would count as used.
        free, _ = torch.cuda.mem_get_info(device)
        if len(rows) * row_bytes < _RESIDENT_SHARE * free / hardware.runs_on_device:
            return ResidentFeed(shards, stored, rows, device)
    return StreamingFeed(shards, stored, device, host_views)


class ResidentFeed:
    """Holds the training rows, which must be in ascending order, on the device."""

    def __init__(self, shards: Shards, stored: Stored, rows: Ints, device: torch.device) -> None:
        self._rows, self._device = rows, device
        self._images: dict[str, Tensor] = {}
        parts = row_batches(rows, _LOAD_ROWS)
        for view, arrays in stored.items():
            images = torch.empty(len(arrays), len(rows), *shards.shape(arrays[0]), dtype=torch.uint8, device=device)
            for pick, array in enumerate(arrays):
                read = map_ahead(partial(_read, shards, array, device), parts, _PREFETCH, threads=_PREFETCH)
                for place, part in zip(images[pick].split(_LOAD_ROWS), read, strict=True):
                    place.copy_(part, non_blocking=True)
            self._images[view] = images.flatten(0, 1)

    def __call__(self, steps: Iterable[Draws]) -> Generator[Fetched, None, None]:
        for draws in steps:
            places = np.searchsorted(self._rows, draws.rows)
            yield (
                draws,
                {
                    view: images.index_select(0, upload(draws.picks(view) * len(self._rows) + places, self._device))
                    for view, images in self._images.items()
                },
            )


class StreamingFeed:
    """Reads a few steps ahead in threads. For a GPU it reads into pinned memory, and copies on a side stream."""

    def __init__(self, shards: Shards, stored: Stored, device: torch.device, host_views: Sequence[View] = ()) -> None:
        self._shards, self._stored, self._device, self._host_views = shards, stored, device, host_views
        self._runtime: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()

    def __call__(self, steps: Iterable[Draws]) -> Generator[Fetched, None, None]:
        on_gpu = self._device.type == "cuda"
        if on_gpu or self._shards.manifest.size >= _SMALLEST_PREFETCHED:
            groups = map_ahead(self._read, ([draws] for draws in steps), _PREFETCH, threads=_PREFETCH if on_gpu else 1)
        else:
            groups = (self._read(group) for group in _in_groups(steps))
        with closing(groups):
            for draws, on_host in itertools.chain.from_iterable(groups):
                # The host runs ahead of the GPU, so this copy overlaps the step before.
                with self._runtime.stream(self._side_stream):
                    images = {view: part.to(self._device, non_blocking=True) for view, part in on_host.items()}
                main_stream = self._runtime.current_stream(self._device)
                main_stream.wait_stream(self._side_stream)
                if on_gpu:
                    for part in images.values():
                        part.record_stream(main_stream)
                yield draws, images

    def _read(self, steps: list[Draws]) -> list[Fetched]:
        rows, by_step = np.concatenate([draws.rows for draws in steps]), {}
        for view, arrays in self._stored.items():
            read = _buffer(self._device, len(rows), *self._shards.shape(arrays[0]))
            picks = np.concatenate([draws.picks(view) for draws in steps])
            for pick, array in enumerate(arrays):
                places = np.flatnonzero(picks == pick)
                self._shards.read_into(read.numpy(), places, rows[places], array)
            by_step[view] = read.chunk(len(steps))
        fetched = [(draws, {view: parts[n] for view, parts in by_step.items()}) for n, draws in enumerate(steps)]
        for (draws, images), host_view in itertools.product(fetched, self._host_views):
            computed = host_view.compute(images[ORIGINAL], draws.choices[host_view.name])
            images[host_view.name] = _buffer(self._device, *computed.shape).copy_(computed)
        return fetched


def _in_groups(steps: Iterable[Draws]) -> Iterator[list[Draws]]:
    remaining = iter(steps)
    while group := list(itertools.islice(remaining, _STEPS_READ_TOGETHER)):
        yield group


def _read(shards: Shards, array: str, device: torch.device, rows: Ints) -> Tensor:
    images = _buffer(device, len(rows), *shards.shape(array))
    shards.read_into(images.numpy(), np.arange(len(rows)), rows, array)
    return images


def _buffer(device: torch.device, *shape: int) -> Tensor:
    """Host memory for images on their way to `device`."""
    if device.type != "cuda":
        return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy asks for huge pages.
    # torch keeps a pool of pinned buffers, and reuses one only after its copy has ended.
    return torch.empty(shape, dtype=torch.uint8, pin_memory=True)
