"""Decodes any image file to the RGB picture that a person would see."""

import io
import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from fdg_kernels.definitions import Images

from ..errors import first_few
from .bare_image import is_png_or_jpeg, without_metadata
from .pillow_scope import PillowScope

log = logging.getLogger(__name__)

MAX_PIXELS = 500_000_000  # Pillow's own limit is below the largest cameras.
ALL_BITS = 16
END_OF_JPEG = b"\xff\xd9"

_PILLOW = PillowScope(MAX_PIXELS)
_TOO_LARGE = f"above the limit of {MAX_PIXELS // 10**6} megapixels"
_MOST_LOST = 0.02
# A JPEG this many times the stored size is decoded at a fraction of its size, which changes the result little.
_DRAFT_MARGIN = 4
_NEARLY_BLACK = 16  # of 255: the most that 12 bits reach when they are taken for 16
_KERNEL_SIDES = range(64, 321)  # Larger pictures leave the cache, and for smaller ones the call costs more.
_WHITE_IS_ZERO = 0
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

_CUT = "lacks its last bytes; it was loaded all the same"
_DARK = (
    "has 16 bits but leaves the top four unused, so it comes out nearly black. "
    "If its values have 10 or 12 bits, prepare the data with --bits 10 or --bits 12"
)


class UnreadableImage(Exception):
    """The reason why one file cannot be used."""


class ImageReader:
    """Threads may share it. Of the files that are odd in the same way, it names the first at once.

    `bits` is how many of a 16-bit file's bits are in use. No single picture can tell: it may just be dark.
    """

    def __init__(self, size: int, bits: int = ALL_BITS) -> None:
        self._size, self._bits = size, bits
        self._odd_files: dict[str, list[str]] = {}
        self._lock = threading.Lock()

    def load(self, path: Path) -> Images:
        """The picture squashed to (size, size, 3) with an antialiased bilinear filter."""
        with open_image(path) as image:
            try:
                picture = self._decode(image, path)
            except (UnreadableImage, MemoryError):
                raise
            except Exception as error:  # Pillow's plugins raise nearly any type on a damaged file.
                raise UnreadableImage(f"damaged ({error})") from None
            return resized(picture, self._size)

    def sum_up(self) -> None:
        """Counts the odd files that were not named."""
        for oddity, paths in self._odd_files.items():
            if len(paths) > 1:
                log.warning("Each of %d files %s: %s.", len(paths), oddity.partition(". ")[0], first_few(paths, 3))

    def _decode(self, image: ImageFile.ImageFile, path: Path) -> Image.Image:
        """The upright RGB picture, on white where it is transparent."""
        is_deep = has_deep_colour(image)
        if is_deep and self._bits < ALL_BITS:
            raise UnreadableImage("has 16-bit colour, and --bits is for grey files; save it with 8 bits")
        image.draft(None, (_DRAFT_MARGIN * self._size,) * 2)
        picture = self._loaded(image, path)
        turn = _UPRIGHT.get(orientation(picture))
        if picture.mode.startswith("I") or picture.mode == "F":
            picture = self._to_8_bits(picture, path)
        elif is_deep and 0 < np.asarray(picture)[..., :3].max() <= _NEARLY_BLACK:
            self._note(path, "has 16-bit colour but comes out nearly black. If it uses fewer bits, save it with 8")
        if turn is not None:
            picture = picture.transpose(turn)
        if picture.has_transparency_data:
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")

    def _loaded(self, image: ImageFile.ImageFile, path: Path) -> Image.Image:
        try:
            image.load()
        except (OSError, SyntaxError, ValueError) as error:
            if image.format == "PNG":  # Its metadata may follow its pixels.
                image = _open_bare(path)
                image.load()
            elif image.format in ("JPEG", "MPO") and "truncated" in str(error):
                image = _load_cut_jpeg(path)
                self._note(path, _CUT)
            else:
                raise
        return image

    def _to_8_bits(self, image: Image.Image, path: Path) -> Image.Image:
        values, tags = np.asarray(image), getattr(image, "tag_v2", {})
        stated_bits = tags.get(ExifTags.Base.BitsPerSample, (ALL_BITS,))[0]
        white = 1 if image.mode == "F" else 2 ** (stated_bits if stated_bits < ALL_BITS else self._bits) - 1
        if not 0 <= values.min() <= values.max() <= white:
            advice = "check --bits" if 1 < white < 2**ALL_BITS - 1 else "save it with 8 or 16 bits"
            raise UnreadableImage(f"has values outside 0 to {white}, so its brightness is unknown; {advice}")
        grey = np.rint(values * (255 / white)).astype(np.uint8)
        if white == 2**ALL_BITS - 1 and values.any() and grey.max() <= _NEARLY_BLACK:
            self._note(path, _DARK)
        # Pillow inverts such a TIFF only where it has 8 bits or fewer.
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            grey = 255 - grey
        return Image.fromarray(np.where(values == image.info.get("transparency"), np.uint8(255), grey))

    def _note(self, path: Path, oddity: str) -> None:
        with self._lock:
            if oddity not in self._odd_files:
                log.warning("%s %s.", path, oddity)
            self._odd_files.setdefault(oddity, []).append(str(path))


def resized(picture: Image.Image, size: int) -> Images:
    """An RGB picture as a square. The kernel gives Pillow's very pixels, in under half of the time."""
    is_tall = picture.height > picture.width  # Pillow 13 may then do the height first.
    if is_tall or picture.size == (size, size) or not all(side in _KERNEL_SIDES for side in picture.size):
        return np.asarray(picture.resize((size, size), Image.Resampling.BILINEAR))
    from fdg_kernels.cpu.resize import resize  # Numba is slow to import.

    return resize(np.frombuffer(picture.tobytes("raw", "RGBX"), np.uint8).reshape(picture.height, -1, 4), size)


@contextmanager
def open_image(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Reads the header alone."""
    with _PILLOW, _open(path) as image:
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(f"{image.width:,} x {image.height:,} pixels, {_TOO_LARGE}")
        yield image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation in what has been read of the file. It is 1 if it is upright, or cannot be made out."""
    try:
        # PNG's own getexif would decode the whole picture.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether an image that is not loaded yet has 16 bits a channel, of which Pillow keeps the top 8."""
    return image.format in ("PNG", "TIFF") and image.mode.startswith("RGB") and ";16" in str(image.tile[0][3])


def _open(path: Path) -> ImageFile.ImageFile:
    try:
        if not path.is_file():
            raise UnreadableImage("missing, or not a plain file")
        try:
            return Image.open(path)
        except (OSError, ValueError):
            with path.open("rb") as file:
                if not is_png_or_jpeg(file.read(8)):
                    raise
            return _open_bare(path)
    except UnreadableImage:
        raise
    except UnidentifiedImageError:
        raise UnreadableImage("not an image, or in a format that cannot be read; convert it to PNG or JPEG") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(_TOO_LARGE) from None
    except Exception as error:
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged ({error})") from None


def _open_bare(path: Path, ending: bytes = b"") -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(without_metadata(path.read_bytes()) + ending))


def _load_cut_jpeg(path: Path) -> ImageFile.ImageFile:
    """Accepts a JPEG that lacks only its last bytes. Given an end marker, libjpeg paints what is lost mid-grey."""
    image = _open_bare(path, END_OF_JPEG)
    lacks_scans = image.info.get("progressive") and not _reaches_last_scan(path.read_bytes())
    if lacks_scans or _grey_ending(image) > _MOST_LOST:
        raise UnreadableImage("cut short: part of the picture is missing")
    return image


def _grey_ending(image: Image.Image) -> float:
    """The share of the picture that is mid-grey all the way down to its bottom edge."""
    is_filler = (np.asarray(image.convert("RGB")) == 128).all(axis=2)
    return float(np.logical_and.accumulate(is_filler[::-1], axis=0).mean())


def _reaches_last_scan(content: bytes) -> bool:
    """Whether a progressive JPEG has begun the scan with the last bit of its finest brightness detail."""
    return re.search(rb"\xff\xda\x00\x08\x01[\x00\x01]..\x3f[\x00\x10]", content, re.DOTALL) is not None
