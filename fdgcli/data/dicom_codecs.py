"""A decoder plug-in for pydicom, with imagecodecs, for the compressions that Pillow lacks."""

from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner


def _jpeg(content: bytes, runner: DecodeRunner) -> Any:
    """The header says what the components are, and pydicom converts them, so the codec must not."""
    colours = "RGB" if runner.samples_per_pixel == 3 else None
    return imagecodecs.jpeg8_decode(content, colorspace=colours, outcolorspace=colours)


def _jpeg_2000(content: bytes, runner: DecodeRunner) -> Any:
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):  # The codec undoes these itself.
        runner.set_option("photometric_interpretation", "RGB")
    return imagecodecs.jpeg2k_decode(content, planar=False)


def _jpeg_ls(content: bytes, runner: DecodeRunner) -> Any:
    return imagecodecs.jpegls_decode(content)


_CODECS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), _jpeg),
    **dict.fromkeys((uid.JPEGLSLossless, uid.JPEGLSNearLossless), _jpeg_ls),
    **dict.fromkeys((uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K), _jpeg_2000),
}


def stored_values(dataset: Dataset) -> NDArray[Any]:
    """Grey (height, width), or RGB (height, width, 3)."""
    if (syntax := dataset.file_meta.TransferSyntaxUID) not in _CODECS:
        return dataset.pixel_array
    return _decoder(syntax).as_array(dataset)[0]


@cache
def _decoder(syntax: uid.UID) -> Decoder:
    """One of fdg's own, which leaves pydicom as it is for the rest of the process."""
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, decode_frame.__name__))
    return decoder


def is_available(syntax: str) -> bool:
    """pydicom asks a plug-in's module for this."""
    return syntax in _CODECS


def decode_frame(content: bytes, runner: DecodeRunner) -> bytes:
    values = np.asarray(_CODECS[runner.transfer_syntax](content, runner))
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return values.tobytes()
