"""Odd files give the picture that a person sees, under both decoders."""

import struct
import sys
import warnings
import zlib
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from fdgcli.augment.decoders import CpuDecoder
from fdgcli.augment.engines import choose_engines, cuda_obstacle
from fdgcli.augment.job import augment
from fdgcli.augment.request import Request
from fdgcli.data.images import ImageReader, UnreadableImage, resized
from fdgcli.spec.workspace import Workspace

from ..support import SHARED, encoded, error, needs_shared, photos, stored

SIZE = 48
PHOTO = Image.fromarray(photos(96, 128)[0])
GREY = PHOTO.convert("L")


def dali_decoder(on_gpu=False, size=SIZE):
    pytest.importorskip("nvidia.dali")
    from fdgcli.augment.dali import DaliDecoder

    return DaliDecoder(size, 2, on_gpu)


@pytest.fixture(params=["cpu", "dali", pytest.param("dali on a GPU", marks=pytest.mark.gpu)])
def decode(request, tmp_path):
    decoder = CpuDecoder(SIZE, 2) if request.param == "cpu" else dali_decoder("GPU" in request.param)

    def run(*contents):
        paths = [tmp_path / f"{n}.jpg" for n in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        images, failures = decoder(paths)
        return np.array(images.tolist()), failures

    return run


def small(picture):
    return np.asarray(picture.convert("RGB").resize((SIZE, SIZE), Image.Resampling.BILINEAR))


def ink(mode, kind, **options):
    """Black ink whose opacity draws the grey photo, on nothing."""
    picture = Image.merge("LA", [Image.new("L", GREY.size), GREY.point(lambda value: 255 - value)])
    return encoded(picture.convert(mode), kind, **options)


def palette_ink():
    picture = Image.frombytes("P", GREY.size, GREY.tobytes())
    picture.putpalette([0, 0, 0] * 256)
    return encoded(picture, "PNG", transparency=bytes(range(255, -1, -1)))


def turned(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), kind, exif=exif, **options)


def tiff(bits, pixels, *, inverted=False):
    """The grey photo's size, written by hand: Pillow cannot save these."""
    tags = {256: GREY.width, 257: GREY.height, 258: bits, 262: 0 if inverted else 1, 273: 98, 278: GREY.height}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in (tags | {279: len(pixels)}).items())
    return b"II*\0" + struct.pack("<IH", 8, 7) + entries + bytes(4) + pixels


def with_chunk(content, at, kind, data, crc=None):
    crc = zlib.crc32(kind + data) if crc is None else crc
    return content[:at] + struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc) + content[at:]


def resolution_as_text():
    entries = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    return encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, **FINE)


TWELVE_BITS = np.rint(np.asarray(GREY) * (4095 / 255)).astype(np.uint16)
LONG_TEXT = b"note\0\0" + zlib.compress(bytes(2 * PngImagePlugin.MAX_TEXT_CHUNK))
SIXTEEN_BITS = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
GREY_BOTTOM = Image.fromarray(np.vstack([np.asarray(PHOTO)[:48], np.full((48, 128, 3), 128, np.uint8)]))
FINE = {"quality": 100, "subsampling": 0}
ODD_FILES = {
    "PNG under a .jpg name": (encoded(PHOTO, "PNG"), PHOTO),
    "grey JPEG": (encoded(GREY, "JPEG", quality=100), GREY),
    "palette": (encoded(PHOTO.quantize(), "PNG"), PHOTO.quantize()),
    "one bit": (encoded(GREY.convert("1"), "PNG"), GREY.convert("1")),
    "CMYK": (encoded(PHOTO.convert("CMYK"), "JPEG", **FINE), PHOTO),
    "16-bit PNG": (encoded(SIXTEEN_BITS, "PNG"), GREY),
    "16-bit TIFF": (encoded(SIXTEEN_BITS, "TIFF"), GREY),
    "12-bit TIFF": (tiff(12, bytes.fromhex("".join(f"{value:03x}" for value in TWELVE_BITS.flat))), GREY),
    "inverted 16-bit TIFF": (tiff(16, (~np.asarray(SIXTEEN_BITS)).tobytes(), inverted=True), GREY),
    "inverted 8-bit TIFF": (tiff(8, (~np.asarray(GREY)).tobytes(), inverted=True), GREY),
    "JPEG coded as RGB": (encoded(PHOTO, "JPEG", keep_rgb=True, **FINE), PHOTO),
    "turned TIFF": (turned("TIFF"), PHOTO),
    "turned JPEG with a faulty tag": (resolution_as_text(), PHOTO),
    "JPEG with words for EXIF": (encoded(PHOTO, "JPEG", exif=b"Exif\0\0some words", dpi=(72, 72), **FINE), PHOTO),
    "JPEG with cut EXIF": (encoded(PHOTO, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0abc", **FINE), PHOTO),
    "JPEG with a cut JFIF block": (b"\xff\xd8\xff\xe0\0\6JFIF" + turned("JPEG", **FINE)[2:], PHOTO),
    "turned PNG with a huge profile": (turned("PNG", icc_profile=bytes(1_500_000)), PHOTO),
    "PNG with a wrong checksum on a note": (with_chunk(encoded(PHOTO, "PNG"), 33, b"tEXt", b"a\0b", crc=0), PHOTO),
    "PNG with a huge note at its end": (with_chunk(encoded(PHOTO, "PNG"), -12, b"zTXt", LONG_TEXT), PHOTO),
    "RGBA": (ink("RGBA", "PNG"), GREY),
    "LA": (ink("LA", "PNG"), GREY),
    "transparent palette": (palette_ink(), GREY),
    "transparent WebP": (ink("RGBA", "WEBP", lossless=True), GREY),
    "turned JPEG": (turned("JPEG", **FINE), PHOTO),
    "turned PNG": (turned("PNG"), PHOTO),
    "WebP": (encoded(PHOTO, "WEBP", lossless=True), PHOTO),
    "BMP": (encoded(PHOTO, "BMP"), PHOTO),
    "GIF": (encoded(GREY, "GIF"), GREY),
    "TIFF": (encoded(PHOTO, "TIFF"), PHOTO),
    "JPEG without its end marker": (encoded(PHOTO, "JPEG", **FINE)[:-2], PHOTO),
    "JPEG without its last bytes": (encoded(PHOTO, "JPEG", **FINE)[:-30], PHOTO),
    "progressive JPEG without its last bytes": (encoded(PHOTO, "JPEG", progressive=True, **FINE)[:-30], PHOTO),
    "grey-bottomed JPEG without its end marker": (encoded(GREY_BOTTOM, "JPEG", **FINE)[:-2], GREY_BOTTOM),
    "CMYK with a cut JFIF block": (
        b"\xff\xd8\xff\xe0\0\6JFIF" + encoded(PHOTO.convert("CMYK"), "JPEG", **FINE)[2:],
        PHOTO,
    ),
    "transparent palette with a wrong checksum": (with_chunk(palette_ink(), 33, b"tEXt", b"a\0b", crc=0), GREY),
    "JPEG with bytes after its end": (encoded(PHOTO, "JPEG", **FINE) + bytes(99), PHOTO),
}


def huge_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 20_000, 8, 2, 0, 0, 0)
    plain = encoded(PHOTO, "PNG")
    return plain[:12] + header + struct.pack(">I", zlib.crc32(header)) + plain[33:]


def halved(content):
    return content[: len(content) // 2]


PACKED_TIFF = encoded(PHOTO, "TIFF", compression="tiff_lzw")
BAD_FILES = {
    "empty": (b"", "not an image"),
    "a video": (b"\0\0\0\x18ftypisom" + bytes(64), "format that cannot be read"),
    "half a JPEG with restart markers": (halved(encoded(PHOTO, "JPEG", restart_marker_rows=1)), "cut short"),
    "half a JPEG with faulty metadata": (halved(ODD_FILES["JPEG with a cut JFIF block"][0]), "cut short"),
    "a line of two megapixels": (encoded(Image.new("1", (2_000_000, 1)), "PNG"), "limit of 1,000,000 for a side"),
    "half a JPEG": (halved(encoded(PHOTO, "JPEG", quality=95)), "cut short"),
    "half a progressive JPEG": (halved(encoded(PHOTO, "JPEG", progressive=True, quality=95)), "cut short"),
    "half a PNG": (halved(encoded(PHOTO, "PNG")), "damaged"),
    "a PNG with a hole": (encoded(PHOTO, "PNG")[:900] + bytes(4000) + encoded(PHOTO, "PNG")[4900:], "damaged"),
    "a TIFF with a hole": (PACKED_TIFF[:500] + b"\xff" * 4000 + PACKED_TIFF[4500:], "damaged"),
    "600 megapixels": (huge_header(), "limit of 500 megapixels"),
}


@pytest.mark.parametrize("kind", ODD_FILES)
def test_odd_files(decode, kind, caplog, recwarn):
    content, expected = ODD_FILES[kind]
    images, failures = decode(content)
    assert not failures and error(images[0], small(expected)).mean() < 0.5
    assert ("lacks its last bytes" in caplog.text) == ("without" in kind)
    assert not [warning for warning in recwarn if "PIL" in warning.filename]


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_and_its_batch_kept(decode, kind, capfd):
    content, reason = BAD_FILES[kind]
    images, failures = decode(encoded(PHOTO, "PNG"), content, encoded(GREY, "PNG"))
    assert list(failures) == [1] and reason in failures[1] and ".tif" not in capfd.readouterr().err
    assert error(images, [small(PHOTO), small(GREY)]).mean() < 0.5


@pytest.mark.parametrize("side", [8, 32, 48, 64])
def test_a_small_jpeg_may_lack_its_end_marker_but_not_half_of_its_picture(side):
    reader = ImageReader(side)
    for pixels in np.random.default_rng(0).integers(0, 256, (20, side, side, 3), np.uint8):
        content = encoded(Image.fromarray(pixels), "JPEG")
        np.testing.assert_array_equal(reader.load_bytes(content[:-2]), reader.load_bytes(content))
        with pytest.raises(UnreadableImage, match="cut short"):
            reader.load_bytes(content[: (content.index(b"\xff\xda") + len(content)) // 2])


def test_a_large_photo_decoded_at_a_fraction_stays_close(decode):
    content = encoded(PHOTO.resize((2400, 1800), Image.Resampling.BICUBIC), "JPEG", **FINE)
    assert error(decode(content)[0][0], small(PHOTO.resize((2400, 1800), Image.Resampling.BICUBIC))).mean() < 0.5


def test_twelve_bits_in_sixteen_are_scaled_as_told_or_refused(tmp_path):
    import imagecodecs  # A bare GPU machine, which runs this file's GPU tests, lacks it.

    paths = [tmp_path / f"{n}.png" for n in range(4)]
    for path, values in zip(paths, (TWELVE_BITS, TWELVE_BITS // 4, TWELVE_BITS, TWELVE_BITS * 16), strict=True):
        Image.fromarray(values).save(path)
    paths[2].write_bytes(imagecodecs.png_encode(np.dstack([TWELVE_BITS] * 3)))
    images, failures = CpuDecoder(SIZE, 2, bits=12)(paths)
    assert error(images, [small(GREY), small(GREY) / 4, small(GREY)]).mean() < 0.5  # A dark picture stays darker.
    assert list(failures) == [3] and "outside 0 to 4095" in failures[3]
    failures = CpuDecoder(SIZE, 2, bits=None)(paths).failures
    assert sorted(failures) == [0, 1, 2] and "nearly black" in failures[2]


def test_pillows_own_limit_neither_binds_fdg_nor_is_changed(decode, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    filters = list(warnings.filters)
    assert list(decode(*[encoded(PHOTO, "TIFF")] * 8, b"no")[1]) == [8]
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == (100, filters)


def test_dali_is_not_given_a_jpeg_that_its_gpu_decoder_would_miscolour(tmp_path):
    pytest.importorskip("nvidia.dali")
    from fdgcli.augment.dali import _plain_size

    for keep_rgb, expected in ((False, PHOTO.size), (True, None)):
        PHOTO.save(tmp_path / "a.jpg", keep_rgb=keep_rgb)
        assert _plain_size(tmp_path / "a.jpg") == expected


def test_a_gpu_that_runs_no_kernel_is_not_chosen(monkeypatch):
    def fail(_):
        raise OSError("CUDA_ERROR_NO_BINARY_FOR_GPU\nmore")

    cupy = SimpleNamespace(
        __spec__=object(), cuda=SimpleNamespace(is_available=lambda: True, Device=nullcontext), arange=fail
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert cuda_obstacle.__wrapped__() == "CuPy finds no usable GPU (CUDA_ERROR_NO_BINARY_FOR_GPU)"


def test_preparing_data_keeps_to_the_jobs_device_and_frees_its_memory(shapes, workspace, monkeypatch):
    cupy, asked = MagicMock(), []
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr("fdgcli.augment.engines.cuda_obstacle", asked.append)
    on_cpu = choose_engines(device="cpu")
    assert (on_cpu.decoder.name, on_cpu.backend.name, asked) == ("cpu", "cpu", [])
    on_gpu = choose_engines("cpu", device="cuda:2")
    monkeypatch.setattr("fdgcli.augment.filters.Filters.start", lambda _, images, __: lambda: {"original": images})
    augment(Request.make(Workspace(workspace), str(shapes), size=8), (), on_gpu, lambda *_: None)
    assert asked == [2] and {call.args for call in cupy.cuda.Device.call_args_list} == {(2,)}
    cupy.get_default_memory_pool().free_all_blocks.assert_called_once()


def test_the_mixed_graph_serializes():
    pytest.importorskip("nvidia.dali")
    from fdgcli.augment.dali import build_pipeline

    graph = build_pipeline(224, 2, "mixed", None).serialize()
    assert b"mixed" in graph and b"jpeg_fancy_upsampling" in graph and b"Resize" in graph


def test_no_share_of_a_batch_goes_to_a_cards_jpeg_engine(monkeypatch):
    dali = pytest.importorskip("nvidia.dali")
    from fdgcli.augment.dali import build_pipeline

    monkeypatch.setattr(dali.fn.decoders, "image", decode := MagicMock(wraps=dali.fn.decoders.image))
    build_pipeline(224, 2, "mixed", None)
    assert decode.call_args.kwargs["hw_decoder_load"] == 0


def test_dali_keeps_the_order_through_a_short_last_batch(shapes, monkeypatch):
    pytest.importorskip("nvidia.dali")
    monkeypatch.setattr("fdgcli.augment.dali._MOST_IMAGES", 16)
    paths = sorted(shapes.rglob("*.png"))
    found, expected = dali_decoder(size=32)(paths).images, CpuDecoder(32, 1)(paths).images
    assert found.shape == (90, 32, 32, 3) and error(found, expected).mean(axis=(1, 2, 3)).max() < 0.5


@needs_shared("pacs-sample")
def test_both_decoders_store_the_same_pacs(fdg, workspace):
    pytest.importorskip("nvidia.dali")
    for decoder in ("cpu", "dali"):
        assert (
            fdg("augment", SHARED / "pacs-sample", "--levels", 0, "--decoder", decoder, "--name", decoder)["decoder"]
            == decoder
        )
    by_cpu, by_dali = (stored(workspace / "shards" / name) for name in ("cpu", "dali"))
    assert len(by_cpu) == 560 and by_cpu.keys() == by_dali.keys()
    assert np.mean([error(by_dali[path], image).mean() for path, image in by_cpu.items()]) < 0.5


@given(st.integers(64, 320), st.integers(64, 320), st.integers(8, 400))
@example(227, 227, 224)
@example(224, 256, 224)
def test_resizing_gives_pillows_very_pixels(height, width, size):
    pixels = np.random.default_rng(0).integers(-200, 455, (height, width, 3)).clip(0, 255).astype(np.uint8)
    picture = Image.fromarray(pixels)
    np.testing.assert_array_equal(resized(picture, size), picture.resize((size, size), Image.Resampling.BILINEAR))


@pytest.mark.parametrize("kind", ["turned JPEG", "transparent", "16 bits", "palette"])
def test_bytes_and_pillows_images_load_as_their_file_does(tmp_path, kind):
    exif, path = Image.Exif(), tmp_path / ("a.jpg" if "JPEG" in kind else "a.png")
    exif[0x0112] = 6
    clear = Image.merge("RGBA", [*PHOTO.split(), PHOTO.convert("1").convert("L")])
    deep = Image.fromarray(np.asarray(PHOTO.convert("L"), np.uint16) * 257)
    {"transparent": clear, "16 bits": deep, "palette": PHOTO.convert("P")}.get(kind, PHOTO).save(path, exif=exif)
    reader, opened = ImageReader(24), Image.open(path)
    np.testing.assert_array_equal(reader.load_bytes(path.read_bytes()), reader.load(path))
    np.testing.assert_array_equal(reader.load_picture(opened), reader.load(path))
    assert opened.tobytes() == Image.open(path).tobytes()


def test_bytes_that_are_no_image_are_refused():
    with pytest.raises(UnreadableImage, match="not an image"):
        ImageReader(24).load_bytes(b"no")
