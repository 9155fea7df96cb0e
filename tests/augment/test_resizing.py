"""What squashing to a small square hides is noticed, and the other ways to store a dataset keep it."""

import shlex

import numpy as np
import pytest
from PIL import Image, ImageOps

from fdgcli.augment.engines import has_dali
from fdgcli.augment.resizing import store_resized, worth_trying
from fdgcli.data.images import resized
from fdgcli.data.manifest import Manifest
from fdgcli.data.shards import Shards
from fdgcli.evaluate.image_files import ImageFiles
from fdgcli.spec.workspace import Workspace

from ..support import photos, stored

PLAIN = ("--levels", 0, "--size", 32)
DECODERS = ["cpu", pytest.param("dali", marks=pytest.mark.skipif(not has_dali(), reason="needs DALI"))]


def make(root, **sizes):
    """Six photos of each class, at that class's width and height."""
    for number, (label, (width, height)) in enumerate(sizes.items()):
        (root / label).mkdir(parents=True)
        for n, photo in enumerate(photos(height, width, 6 * number + 6)[-6:]):
            Image.fromarray(photo).save(root / label / f"{n}.jpg")
    return root


@pytest.mark.parametrize(("width", "height"), [(100, 50), (40, 160), (64, 64), (16, 8)])
def test_padding_gives_what_pillow_pads(width, height):
    picture = Image.fromarray(photos(height, width)[0])
    expected = ImageOps.pad(picture, (32, 32), Image.Resampling.BILINEAR, (128, 128, 128))
    np.testing.assert_array_equal(resized(picture, 32, padded=True), expected)


def test_a_line_one_pixel_high_survives_padding():
    assert (resized(Image.new("RGB", (500, 1)), 32, padded=True) == 0).any()


@pytest.mark.parametrize("decoder", DECODERS)
def test_the_manifest_has_the_files_own_sizes_upright(fdg, tmp_path, decoder):
    source = make(tmp_path / "parts", large=(600, 400), turned=(60, 30))
    orientation = Image.Exif()
    orientation[0x0112] = 6
    for path in source.glob("turned/*"):
        Image.open(path).save(path, exif=orientation)
    folder = tmp_path / fdg("augment", source, *PLAIN, "--decoder", decoder)["shards"]
    sizes = {
        name: (size.width, size.height, size.aspect[1]) for name, size in Manifest.read(folder).original_sizes.items()
    }
    assert sizes == {"large": (600, 400, 1.5), "turned": (30, 60, 0.5)}


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ({"a": (90, 60), "b": (90, 60)}, []),
        ({"a": (120, 30), "b": (120, 30)}, []),
        ({"a": (90, 30), "b": (45, 45)}, [(32, True)]),
        ({"a": (160, 120), "b": (160, 120)}, [(64, False)]),
        ({"a": (300, 100), "b": (100, 100)}, [(32, True), (64, True), (128, True)]),
    ],
)
def test_what_is_worth_trying(fdg, tmp_path, sizes, expected):
    folder = tmp_path / fdg("augment", make(tmp_path / "parts", **sizes), *PLAIN)["shards"]
    assert [(other.size, other.padded) for other in worth_trying(Manifest.read(folder))] == expected


@pytest.mark.parametrize("decoder", DECODERS)
def test_the_advised_flags_store_padded_images_and_are_remembered(fdg, tmp_path, decoder):
    source = make(tmp_path / "grains", long=(90, 30), round=(45, 45))
    fdg("augment", source, *PLAIN, "--name", "my rice")
    advice = shlex.split(fdg.stderr.partition("augment with: ")[2].splitlines()[0])
    name = fdg("augment", source, *PLAIN, *advice, "--decoder", decoder)["dataset"]
    images = stored(fdg("augment", name, "--levels", 0)["shards"])
    np.testing.assert_array_equal(images["long/0.jpg"], resized(Image.open(source / "long/0.jpg"), 32, padded=True))


def test_a_dataset_is_not_padded_under_its_squashed_name(fdg, tmp_path):
    fdg("augment", make(tmp_path / "grains", long=(90, 30), round=(45, 45)), *PLAIN)
    assert "with padding. Choose another name" in fdg.fails("augment", "grains", "--pad")


def test_a_run_remembers_its_padding_and_files_are_read_alike(fdg, tmp_path, workspace):
    source = make(tmp_path / "grains", long=(90, 30), round=(45, 45))
    folder = tmp_path / fdg("augment", source, *PLAIN)["shards"]
    other = store_resized(Workspace(workspace), folder, worth_trying(Manifest.read(folder))[0])
    (run,) = fdg(
        "train", other.name, "--backbone", "digits", "--recipe", "probe", "--method", "erm", "--target", "none"
    )["runs"]
    files, rows = ImageFiles.of(source, run["stored_size"], run["classes"], padded=run["padded"]), np.arange(12)
    assert run["padded"]
    np.testing.assert_array_equal(files.read(rows), Shards(other).read(rows))
