"""Decodes and resizes in DALI: one graph, `mixed` on a GPU and `cpu` without.

DALI misreads some files silently, so it gets plain JPEG and PNG files only. Every other file is decoded as
under the CPU decoder and handed over as a BMP, which makes odd files come out the same under both decoders.
So is every file that is to be padded.
"""

import io
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nvidia import dali
from PIL import Image, ImageFile

from ..data.images import ALL_BITS, ImageReader, UnreadableImage, image_file
from ..data.pillow_files import END_OF_JPEG, has_deep_colour, orientation
from ..data.samples import MAX_SIDE
from .decoders import Decoded

_MOST_IMAGES = 256
_MOST_PIXELS = 100_000_000  # in a batch: 300 MB once decoded


class _Sample(NamedTuple):
    place: int
    pixels: int
    bitmap: bytes | None  # None for a file that DALI reads itself


def build_pipeline(size: int, workers: int, device: str, device_id: int | None) -> Any:
    pipeline = dali.Pipeline(_MOST_IMAGES, workers, device_id, prefetch_queue_depth=1, exec_dynamic=True)
    with pipeline:
        encoded = dali.fn.external_source(name="encoded", dtype=dali.types.UINT8, ndim=1)
        # Pinning the decoder's threads to cores, which `affine` does, crashes early DALI 2 on WSL.
        # A card's JPEG engine gives other pixels than the CUDA kernels, and only some cards have one.
        images = dali.fn.decoders.image(
            encoded,
            device=device,
            output_type=dali.types.RGB,
            jpeg_fancy_upsampling=True,
            affine=False,
            hw_decoder_load=0,
        )
        pipeline.set_outputs(
            dali.fn.resize(images, size=[size, size], interp_type=dali.types.INTERP_LINEAR, antialias=True)
        )
    return pipeline


class DaliDecoder:
    def __init__(
        self, size: int, workers: int, on_gpu: bool, bits: int = ALL_BITS, gpu: int = 0, padded: bool = False
    ) -> None:
        self._size, self._workers, self._padded = size, workers, padded
        self.reader = ImageReader(size, bits, padded)
        self._arrays: Any = np
        if on_gpu:
            import cupy

            self._arrays = cupy
        self._placement = ("mixed", gpu) if on_gpu else ("cpu", None)
        self._pipeline = build_pipeline(size, workers, *self._placement)
        self._pipeline.build()

    def __call__(self, paths: Sequence[Path]) -> Decoded:
        failures: dict[int, str] = {}

        def inspect(place: int) -> _Sample | None:
            try:
                if self._padded or not (size := _plain_size(paths[place])):
                    return _Sample(place, 0, self._bitmap(paths[place]))
                if self.reader.sizes is not None:
                    self.reader.sizes[paths[place]] = size
                return _Sample(place, size[0] * size[1], None)
            except UnreadableImage as reason:
                failures[place] = str(reason)
                return None

        with ThreadPoolExecutor(self._workers) as pool:
            samples = [sample for sample in pool.map(inspect, range(len(paths))) if sample]
        parts = [part for batch in _batches(samples) for part in self._decode(batch, paths, failures)]
        if not parts:
            return Decoded(np.empty((0, self._size, self._size, 3), np.uint8), failures)
        return Decoded(parts[0] if len(parts) == 1 else self._arrays.concatenate(parts), failures)

    def _decode(self, batch: list[_Sample], paths: Sequence[Path], failures: dict[int, str]) -> Iterator[Any]:
        """One bad file loses DALI its whole batch, without a name. Halving finds it, and keeps the rest."""
        encoded = [np.frombuffer(sample.bitmap or paths[sample.place].read_bytes(), np.uint8) for sample in batch]
        try:
            (images,) = self._pipeline.run(encoded=encoded)
        except RuntimeError:
            if len(batch) == 1 and batch[0].bitmap:
                raise  # No file is at fault.
            self._pipeline = build_pipeline(self._size, self._workers, *self._placement)
        else:
            yield images.as_array() if self._arrays is np else self._arrays.from_dlpack(images.as_tensor())
            return
        if len(batch) > 1:
            yield from self._decode(batch[: len(batch) // 2], paths, failures)
            yield from self._decode(batch[len(batch) // 2 :], paths, failures)
            return
        try:
            bitmap = self._bitmap(paths[batch[0].place])
        except UnreadableImage as reason:
            failures[batch[0].place] = str(reason)
        else:
            yield from self._decode([batch[0]._replace(bitmap=bitmap)], paths, failures)

    def _bitmap(self, path: Path) -> bytes:
        out = io.BytesIO()
        Image.fromarray(self.reader.load(path)).save(out, "BMP")
        return out.getvalue()


def _plain_size(path: Path) -> tuple[int, int] | None:
    """The width and height of a file that DALI reads rightly."""
    with image_file(path) as file:
        try:
            image = Image.open(file, formats=["JPEG", "PNG"])
        except (OSError, ValueError, Image.DecompressionBombError):
            return None  # `ImageReader` reads it, or says why not.
        if image.format == "MPO" or image.mode not in ("RGB", "L") or image.has_transparency_data:
            return None
        if orientation(image) != 1 or has_deep_colour(image) or _is_coded_as_rgb(image):
            return None
        pixels, ending = (image.width * image.height, END_OF_JPEG if image.format == "JPEG" else b"IEND\xaeB`\x82")
        file.seek(-len(ending), io.SEEK_END)
        return image.size if file.read() == ending and pixels <= _MOST_PIXELS and max(image.size) <= MAX_SIDE else None


def _is_coded_as_rgb(image: ImageFile.ImageFile) -> bool:
    """DALI's GPU decoder takes the three components of every JPEG for brightness and colour differences."""
    components = bytes(layer[0] for layer in getattr(image, "layer", ()))
    return image.mode == "RGB" and (image.info.get("adobe_transform") == 0 or components == b"RGB")


def _batches(samples: list[_Sample]) -> Iterator[list[_Sample]]:
    batch: list[_Sample] = []
    pixels = 0
    for sample in samples:
        if batch and (len(batch) == _MOST_IMAGES or pixels + sample.pixels > _MOST_PIXELS):
            yield batch
            batch, pixels = [], 0
        batch.append(sample)
        pixels += sample.pixels
    if batch:
        yield batch
