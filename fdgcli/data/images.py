"""Decodes any image file to the RGB picture that a person would see."""

import io
import logging
import re
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from fdg_kernels.definitions import Images

log = logging.getLogger(__name__)

MAX_PIXELS = 500_000_000
# fdg applies its own limit. Pillow's is below the largest cameras.
Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, MAX_PIXELS) if Image.MAX_IMAGE_PIXELS else None
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

END_OF_JPEG = b"\xff\xd9"
_MOST_LOST = 0.02
# A JPEG this many times the stored size is decoded at a fraction of its size, which changes the result little.
_DRAFT_MARGIN = 4


class UnreadableImage(Exception):
    """The reason why one file cannot be used."""


def load_image(path: Path, size: int) -> Images:
    """The picture squashed to (size, size, 3) with an antialiased bilinear filter."""
    return np.asarray(_decode(path, _DRAFT_MARGIN * size).resize((size, size), Image.Resampling.BILINEAR))


def _decode(path: Path, enough: int) -> Image.Image:
    """The upright RGB picture, on white where it is transparent. It may be reduced to `enough` pixels a side."""
    try:
        with open_image(path) as image:
            image.draft(None, (enough, enough))
            try:
                image.load()
            except OSError as error:
                if image.format not in ("JPEG", "MPO") or "truncated" not in str(error):
                    raise
                return _as_seen(_load_cut_jpeg(path))
            return _as_seen(image)
    except UnreadableImage:
        raise
    except Exception as error:  # Pillow's plugins raise nearly any type on a damaged file.
        raise UnreadableImage(f"damaged ({error})") from None


def open_image(path: Path) -> Image.Image:
    """Reads the header alone."""
    too_large = f"above the limit of {MAX_PIXELS // 10**6} megapixels"
    try:
        if not path.is_file():
            raise UnreadableImage("missing, or not a plain file")
        image = Image.open(path)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image, or in a format that cannot be read; convert it to PNG or JPEG") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(too_large) from None
    except Exception as error:
        raise UnreadableImage(getattr(error, "strerror", None) or f"damaged ({error})") from None
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise UnreadableImage(f"{image.width:,} x {image.height:,} pixels, {too_large}")
    return image


def _as_seen(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise UnreadableImage(
            f"has values outside 0 to {white}, so its brightness is unknown; save it with 8 or 16 bits"
        )
    grey = np.rint(values * (255 / white)).astype(np.uint8)
    return Image.fromarray(np.where(values == image.info.get("transparency"), np.uint8(255), grey))


def _load_cut_jpeg(path: Path) -> Image.Image:
    """Accepts a JPEG that lacks only its last bytes. Given an end marker, libjpeg paints what is lost mid-grey."""
    content = path.read_bytes()
    image = Image.open(io.BytesIO(content + END_OF_JPEG))
    if (image.info.get("progressive") and not _reaches_last_scan(content)) or _grey_ending(image) > _MOST_LOST:
        raise UnreadableImage("cut short: part of the picture is missing")
    log.warning("%s lacks its last bytes; it was loaded all the same.", path)
    return image


def _grey_ending(image: Image.Image) -> float:
    """The share of the picture that is mid-grey all the way down to its bottom edge."""
    is_filler = (np.asarray(image.convert("RGB")) == 128).all(axis=2)
    return float(np.logical_and.accumulate(is_filler[::-1], axis=0).mean())


def _reaches_last_scan(content: bytes) -> bool:
    """Whether a progressive JPEG has begun the scan with the last bit of its finest brightness detail."""
    return re.search(rb"\xff\xda\x00\x08\x01[\x00\x01]..\x3f[\x00\x10]", content, re.DOTALL) is not None
