"""What a decoder is, and the one that uses Pillow on all cores."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..data.images import ALL_BITS, ImageReader, UnreadableImage


class Decoded(NamedTuple):
    images: Any  # uint8 (N, size, size, 3) of the readable files, in order: NumPy, or CuPy from a GPU
    failures: dict[int, str]  # the reason for each other file, by its place


class Decoder(Protocol):
    reader: ImageReader

    def __call__(self, paths: Sequence[Path]) -> Decoded: ...


class CpuDecoder:
    def __init__(self, size: int, workers: int, bits: int | None = ALL_BITS, padded: bool = False) -> None:
        self._size, self._workers = size, workers
        self.reader = ImageReader(size, bits, padded)

    def __call__(self, paths: Sequence[Path]) -> Decoded:
        images = np.empty((len(paths), self._size, self._size, 3), np.uint8)
        failures: dict[int, str] = {}
        places = iter(range(len(paths)))

        def work(_: int) -> None:
            for place in places:  # Shared, so that one huge photo holds up one thread.
                try:
                    images[place] = self.reader.load(paths[place])
                except UnreadableImage as reason:
                    failures[place] = str(reason)

        with ThreadPoolExecutor(self._workers) as pool:
            list(pool.map(work, range(self._workers)))
        return Decoded(np.delete(images, list(failures), axis=0) if failures else images, failures)
