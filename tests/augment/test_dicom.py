"""DICOM's compressions, lookup tables and inversions, against the pictures that were put in."""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate

from fdgcli.data.images import ImageReader, UnreadableImage

from ..support import error
from .test_scientific import GREY, RGB, SIDE, TWELVE_BITS, dicom, grey

CODECS = {
    uid.JPEGLosslessSV1: lambda values, bits: imagecodecs.jpeg8_encode(
        values, lossless=True, predictor=1, bitspersample=bits, outcolorspace="RGB" if values.ndim == 3 else None
    ),
    uid.JPEGLSLossless: lambda values, _: imagecodecs.jpegls_encode(values),
    uid.HTJ2KLossless: lambda values, _: imagecodecs.htj2k_encode(values, reversible=True),
}


@pytest.fixture
def load(tmp_path):
    def run(content, name="image.dcm"):
        (tmp_path / name).write_bytes(content)
        return ImageReader(SIDE).load(tmp_path / name)

    return run


def saved(dataset, **options):
    dataset.save_as(out := io.BytesIO(), **options)
    return out.getvalue()


def compressed(content, syntax, code):
    dataset = pydicom.dcmread(io.BytesIO(content))
    dataset.file_meta.TransferSyntaxUID, dataset.PixelData = syntax, encapsulate([bytes(code)])
    return saved(dataset)


def table(entries, first=0, bits=16, kind="OW"):
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    item.add_new("LUTData", kind, entries.tobytes() if kind == "OW" else entries.tolist())
    return [item]


def ramp(count, white, dtype="<u2"):
    return np.linspace(0, white, count).round().astype(dtype)


@pytest.mark.parametrize("syntax", CODECS, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize(
    ("values", "colours", "bits"), [(TWELVE_BITS, "MONOCHROME2", 12), (GREY.copy(), "MONOCHROME1", 8), (RGB, "RGB", 8)]
)
def test_a_lossless_compression_gives_the_uncompressed_picture(load, syntax, values, colours, bits):
    plain = dicom(values, colours, bits)
    np.testing.assert_array_equal(load(compressed(plain, syntax, CODECS[syntax](values, bits))), load(plain))


def test_a_jpeg_of_12_bits(load):
    code = imagecodecs.jpeg8_encode(TWELVE_BITS, level=100, bitspersample=12)
    assert error(load(compressed(dicom(TWELVE_BITS), uid.JPEGExtended12Bit, code)), grey(GREY)).max() <= 1


def test_signed_values_survive_a_codec_that_knows_none(load):
    values = GREY.astype(np.int16) * 8 - 1000
    plain = dicom(values, bits=16, WindowCenter=20, WindowWidth=2041)
    for syntax in (uid.JPEGLosslessSV1, uid.JPEGLSLossless):
        code = CODECS[syntax](values.view(np.uint16), 16)
        assert error(load(compressed(plain, syntax, code)), grey(GREY)).max() <= 1


def test_damaged_compressed_pixels_are_refused(load):
    with pytest.raises(UnreadableImage, match="cannot be decoded"):
        load(compressed(dicom(TWELVE_BITS), uid.JPEGLSLossless, bytes(100)))


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"VOILUTSequence": table(ramp(4096, 65535))}, GREY),
        ({"VOILUTSequence": table(ramp(4096, 4095), kind="US")}, GREY),  # It declares 16 bits, and uses 12.
        ({"VOILUTSequence": table(ramp(4096, 255, "u1"), bits=8)}, GREY),
        ({"VOILUTSequence": table(ramp(4096, 255), bits=8)}, GREY),
        ({"VOILUTSequence": table(ramp(4096, 2047), bits=12)}, GREY / 2),
        ({"VOILUTSequence": table(ramp(4096, 65535)[::-1])}, 255 - GREY),
        ({"VOILUTSequence": table(ramp(2048, 65535), first=1024)}, (2.0 * GREY - 127.5).clip(0, 255)),
        ({"VOILUTSequence": table(ramp(4096, 65535), first=-1024), "RescaleSlope": 1, "RescaleIntercept": -1024}, GREY),
        ({"VOILUTSequence": table(ramp(4096, 65535)), "PhotometricInterpretation": "MONOCHROME1"}, 255 - GREY),
        ({"ModalityLUTSequence": table(ramp(4096, 65535)[::-1])}, 255 - GREY),
        ({"ModalityLUTSequence": table(ramp(4096, 1020)), "WindowCenter": 510.5, "WindowWidth": 1021}, GREY),
        ({"PresentationLUTShape": "INVERSE"}, 255 - GREY),
        ({"PresentationLUTShape": "INVERSE", "PhotometricInterpretation": "MONOCHROME1"}, 255 - GREY),
    ],
)
def test_lookup_tables_and_inversions(load, tags, expected):
    assert error(load(dicom(TWELVE_BITS, **tags)), expected[..., None]).max() <= 1


@pytest.mark.parametrize("has_own_header", [True, False])
def test_a_file_without_its_preamble(load, has_own_header):
    dataset = pydicom.dcmread(io.BytesIO(dicom(TWELVE_BITS)))
    dataset.preamble = None
    if not has_own_header:
        del dataset.file_meta
    content = saved(dataset, **{} if has_own_header else {"implicit_vr": True})
    np.testing.assert_array_equal(load(content), grey(GREY))
    with pytest.raises(UnreadableImage, match="not an image"):
        load(content, "notes.bin")


def test_values_that_are_no_numbers_are_refused_and_not_shown_as_black(load):
    dataset = pydicom.dcmread(io.BytesIO(dicom(TWELVE_BITS, WindowCenter=0.5, WindowWidth=2)))
    del dataset.PixelData
    dataset.BitsAllocated, dataset.FloatPixelData = 32, np.full(TWELVE_BITS.shape, np.nan, np.float32).tobytes()
    with pytest.raises(UnreadableImage, match="no numbers"):
        load(saved(dataset))
