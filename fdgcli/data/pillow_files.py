"""Reads the everyday formats with Pillow, and HEIC with its plug-in."""

import io
import re
import struct
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from .samples import ALL_BITS, TOO_LARGE, Samples, UnreadableImage, alpha_of, require_size, white_of

PNG_START, JPEG_START, END_OF_JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8", b"\xff\xd9"
HEIC_MARKS = (b"ftypheic", b"ftypheix", b"ftypheim", b"ftypheis", b"ftyphevc", b"ftypmif1", b"ftypmsf1")

_MOST_LOST = 0.02
_ROWS_AT_ONCE = 18  # libjpeg gives the rows of a band of blocks together, and needs two more to smooth them.
_READ_AHEAD = 8  # It wants so many bytes after the last block, even where that is whole.


def open_header(file: IO[bytes]) -> ImageFile.ImageFile:
    try:
        image = Image.open(file)
    except Image.DecompressionBombError:
        raise UnreadableImage(TOO_LARGE) from None
    require_size(*image.size)
    return image


def open_heic(file: IO[bytes]) -> ImageFile.ImageFile:
    """The plug-in turns the picture upright itself."""
    try:
        return open_header(file)  # AVIF files may carry the same mark.
    except UnidentifiedImageError:
        try:
            import pillow_heif
        except ImportError:
            raise UnreadableImage('is a HEIC file; in a clone of fdg, run: pip install ".[heic]"') from None
    pillow_heif.register_heif_opener()
    return open_header(file)


def samples_of(image: Image.Image) -> Samples:
    """Of a grey picture with more than 8 bits."""
    values = np.asarray(image)
    white = white_of(ALL_BITS, values.dtype.kind)
    if (clear := image.info.get("transparency")) is None:
        return Samples(values[..., None], white)
    return Samples(values[..., None], white, np.where(values == clear, np.uint8(0), np.uint8(255)))


def read_without_pillow(content: bytes) -> tuple[Samples | Image.Image, int]:
    """A PNG or JPEG file and its orientation. Pillow refuses one for faulty metadata, and has no 16-bit colour."""
    import imagecodecs

    exif = Image.Exif()
    if content.startswith(JPEG_START):
        if END_OF_JPEG not in content[content.rfind(b"\xff\xda") :]:  # libjpeg would fill in whatever is lost.
            raise UnreadableImage("cut short: part of the picture is missing")
        values, metadata = imagecodecs.jpeg8_decode(content), content.partition(b"Exif\0\0")[2]
        # Four components are CMYK, which is stored inverted.
        picture: Samples | Image.Image = Image.fromarray(values)
        if values.shape[2:] == (4,):
            picture = Image.frombytes("CMYK", values.shape[1::-1], ~values)
    else:
        require_size(*struct.unpack(">II", content[16:24]))
        values, metadata = np.atleast_3d(imagecodecs.png_decode(content)), content.partition(b"eXIf")[2]
        white = white_of(8 * values.itemsize, "u")
        has_alpha = values.shape[2] in (2, 4)
        picture = Samples(values[..., :-1], white, alpha_of(values[..., -1])) if has_alpha else Samples(values, white)
    try:
        exif.load(metadata)
        return picture, int(exif.get(ExifTags.Base.Orientation, 1))
    except Exception:  # Pillow raises nearly any type on faulty EXIF data.
        return picture, 1


def load_cut_jpeg(content: bytes) -> Image.Image:
    """Accepts a JPEG that lacks only its last bytes. Given an end marker, libjpeg fills in what is lost."""
    ended = open_header(io.BytesIO(content + END_OF_JPEG))
    if ended.info.get("progressive"):  # It must have begun the last bit of its finest brightness detail.
        is_nearly_whole = bool(re.search(rb"\xff\xda\x00\x08\x01[\x00\x01]..\x3f[\x00\x10]", content, re.DOTALL))
    else:
        most_lost = max(_MOST_LOST * ended.height, min(_ROWS_AT_ONCE, ended.height / 4))
        is_nearly_whole = _rows_not_reached(content, ended) <= most_lost
    if not is_nearly_whole:
        raise UnreadableImage("cut short: part of the picture is missing")
    ended.load()
    return ended


def _rows_not_reached(content: bytes, ended: ImageFile.ImageFile) -> int:
    """Without the end marker, the decoder stops where the bytes do, and leaves the other rows blank."""
    cut = Image.new(ended.mode, ended.size)  # An opened file would drop its pixels when it fails to load.
    with suppress(ValueError):
        cut.frombytes(content + bytes(_READ_AHEAD), "jpeg", ended.tile[0].args)
    differs = np.asarray(cut) != np.asarray(ended)
    return int(differs.reshape(cut.height, -1).any(axis=1).sum())


def orientation(image: Image.Image) -> int:
    """The EXIF orientation in what has been read of the file. It is 1 if it is upright, or cannot be made out."""
    try:
        # PNG's own getexif would decode the whole picture.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:
        return 1


def has_deep_colour(image: ImageFile.ImageFile) -> bool:
    """Whether a PNG that is not loaded yet has 16 bits a channel, of which Pillow would keep the top 8."""
    return image.format == "PNG" and image.mode.startswith("RGB") and ";16" in str(image.tile[0][3])
