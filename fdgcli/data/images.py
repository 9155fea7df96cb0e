"""Decodes any image file to the RGB picture that a person would see, or says why it cannot."""

import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from fdg_kernels.definitions import Images

from ..errors import first_few
from . import pillow_files
from .dicom_files import DICOM_MARK, DICOM_MARK_AT, is_dicom, read_dicom
from .pillow_files import HEIC_MARKS, JPEG_START, PNG_START
from .pillow_scope import PillowScope
from .samples import ALL_BITS, MAX_PIXELS, Samples, UnreadableImage, refuse_measured_alpha, require_size

__all__ = ["ALL_BITS", "PADDING", "ImageReader", "UnreadableImage", "image_file", "resized"]

log = logging.getLogger(__name__)

PADDING = 128  # Mid-grey differs from a white and from a black background, so the proportions stay visible.

_PILLOW = PillowScope(MAX_PIXELS)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# A JPEG this many times the stored size is decoded at a fraction of its size, which changes the result little.
_DRAFT_MARGIN = 4
_IN_MEMORY = Path("an image in memory")
_FULL_SIZE = "size before draft"
_ON_ITS_SIDE = (5, 6, 7, 8)  # EXIF orientations
_NEARLY_BLACK = 2**12 - 1
_KERNEL_SIDES = range(64, 321)  # Larger pictures leave the cache, and for smaller ones the call costs more.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageReader:
    """Threads may share it.

    `bits` is how many of a 16-bit file's bits are in use. No single picture can tell: it may just be dark.
    With None, all 16 are taken, and a file that would then be nearly black is refused. `padded` is as in `resized`.
    """

    def __init__(self, size: int, bits: int | None = ALL_BITS, padded: bool = False) -> None:
        self._size, self._bits, self._padded = size, bits, padded
        self._cut_files: list[str] = []
        self.brightest: dict[Path, int] = {}  # the largest value in each file whose brightness depends on `bits`
        self.sizes: dict[Path, tuple[int, int]] | None = None  # If given, it takes each file's width and height.

    def load(self, path: Path) -> Images:
        """The picture as it is stored: (size, size, 3)."""
        return resized(self.picture(path), self._size, self._padded)

    def load_bytes(self, content: bytes) -> Images:
        """As `load` gives a file with this content."""
        with _decoding():
            return resized(self._picture(io.BytesIO(content), _IN_MEMORY), self._size, self._padded)

    def load_picture(self, image: Image.Image) -> Images:
        """As `load` gives the file that Pillow opened. The image is not changed."""
        with _decoding():
            require_size(*image.size)
            image.load()
            return resized(self._shown(*_from_pillow(image), _IN_MEMORY, is_tiff=False), self._size, self._padded)

    def picture(self, path: Path) -> Image.Image:
        """Upright, on white and in RGB, in its own proportions. A large JPEG comes at a fraction of its size."""
        with image_file(path) as file:
            return self._picture(file, path)

    def sum_up(self) -> None:
        """Counts the cut files, of which only the first was named."""
        if len(self._cut_files) > 1:
            log.warning("%d files lack their last bytes: %s.", len(self._cut_files), first_few(self._cut_files, 3))

    def _picture(self, file: IO[bytes], path: Path) -> Image.Image:
        start = file.read(DICOM_MARK_AT + len(DICOM_MARK))
        file.seek(0)
        return self._shown(*self._decode(file, start, path), path, is_tiff=start.startswith(_TIFF_STARTS))

    def _shown(self, found: Samples | Image.Image, orientation: int, path: Path, *, is_tiff: bool) -> Image.Image:
        picture = self._scaled(found, path) if isinstance(found, Samples) else found
        if self.sizes is not None:
            width, height = picture.info.get(_FULL_SIZE, picture.size)
            self.sizes[path] = (height, width) if orientation in _ON_ITS_SIDE else (width, height)
        if orientation in _UPRIGHT:
            picture = picture.transpose(_UPRIGHT[orientation])
        if picture.has_transparency_data:
            picture = picture.convert("RGBA")
            refuse_measured_alpha(picture, is_tiff)
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
        return picture if picture.mode == "RGB" else picture.convert("RGB")

    def _decode(self, file: IO[bytes], start: bytes, path: Path) -> tuple[Samples | Image.Image, int]:
        """The picture and its EXIF orientation, by the file's content and not by its name."""
        if is_dicom(start, path):
            return read_dicom(file), 1
        if start.startswith(_TIFF_STARTS):
            from .tiff_files import read_tiff  # tifffile is slow to import.

            return read_tiff(file)
        try:
            image = pillow_files.open_heic(file) if start[4:12] in HEIC_MARKS else pillow_files.open_header(file)
            if pillow_files.has_deep_colour(image):
                return pillow_files.read_without_pillow(_whole(file))
            image.info[_FULL_SIZE] = image.size
            image.draft(None, (_DRAFT_MARGIN * self._size,) * 2)
            image.load()
        except (OSError, SyntaxError, ValueError) as error:
            if start.startswith(JPEG_START) and "truncated" in str(error):
                return self._cut_jpeg(_whole(file), path)
            if start.startswith(PNG_START) or (
                start.startswith(JPEG_START) and isinstance(error, UnidentifiedImageError)
            ):
                return pillow_files.read_without_pillow(_whole(file))
            raise
        return _from_pillow(image)

    def _cut_jpeg(self, content: bytes, path: Path) -> tuple[Image.Image, int]:
        image = pillow_files.load_cut_jpeg(content)
        self._cut_files.append(str(path))
        if self._cut_files[0] == str(path):
            log.warning("%s lacks its last bytes; it was loaded all the same.", path)
        return image, pillow_files.orientation(image)

    def _scaled(self, samples: Samples, path: Path) -> Image.Image:
        picture = samples.picture(self._bits or ALL_BITS)
        if samples.white is None:
            self.brightest[path] = brightest = int(samples.values.max())
            if self._bits is None and 0 < brightest <= _NEARLY_BLACK:
                raise UnreadableImage(
                    f"has 16 bits but no value above {brightest:,}, so it would come out nearly black; "
                    "save it with 8 bits, or train on data that was prepared with --bits"
                )
        return picture


def _from_pillow(image: Image.Image) -> tuple[Samples | Image.Image, int]:
    is_deep = image.mode.startswith("I") or image.mode == "F"
    return pillow_files.samples_of(image) if is_deep else image, pillow_files.orientation(image)


def _whole(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read()


def resized(picture: Image.Image, size: int, padded: bool = False) -> Images:
    """An RGB picture as a square, by an antialiased bilinear filter: squashed, or `padded` to keep its proportions."""
    if padded:
        width, height = (max(1, int(side * size / max(picture.size) + 0.5)) for side in picture.size)
        square, inner = Image.new("RGB", (size, size), (PADDING,) * 3), ((size - width) // 2, (size - height) // 2)
        square.paste(picture.resize((width, height), Image.Resampling.BILINEAR), inner)
        return np.asarray(square)
    # The kernel gives Pillow's very pixels, in under half of the time.
    is_tall = picture.height > picture.width  # Pillow 13 may then do the height first.
    if is_tall or picture.size == (size, size) or not all(side in _KERNEL_SIDES for side in picture.size):
        return np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR))
    from fdg_kernels.cpu.resize import resize  # Numba is slow to import.

    return resize(np.frombuffer(picture.tobytes("raw", "RGBX"), np.uint8).reshape(picture.height, -1, 4), size)


@contextmanager
def image_file(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file. Whatever then goes wrong in decoding it becomes an `UnreadableImage`."""
    with _decoding():
        if not path.is_file():
            raise UnreadableImage("missing, or not a plain file")
        with path.open("rb") as file:
            yield file


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with _PILLOW:
            yield
    except (UnreadableImage, MemoryError):
        raise
    except UnidentifiedImageError:
        raise UnreadableImage("not an image, or in a format that cannot be read; convert it to PNG or JPEG") from None
    except Exception as error:  # Decoders raise nearly any type on a damaged file.
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged ({error})") from None
