"""Copies are found and never scored, and images that are only alike are left alone."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.fft import dctn

from fdgcli import FdgError
from fdgcli.data import pictures
from fdgcli.data.copies import CopyFinder, class_conflicts, shown_in, sketches
from fdgcli.data.shards import Shards
from fdgcli.data.signatures import TO_YCBCR, likely_copies, signatures_of
from fdgcli.data.splits import split_for

from ..support import SHARED, encoded, make_dataset, needs_shared, photos, settings_for

PLAIN = ("--levels", 0, "--decoder", "cpu", "--backend", "cpu")


def saved(picture, kind, quality):
    return Image.open(io.BytesIO(encoded(picture, kind, quality=quality))).convert("RGB")


def scaled(picture, factor):
    return picture.resize((round(picture.width * factor), round(picture.height * factor)))


COPIES = {
    "exact": lambda picture: picture,
    "fine JPEG": lambda picture: saved(picture, "JPEG", 95),
    "coarse JPEG": lambda picture: saved(picture, "JPEG", 60),
    "WebP": lambda picture: saved(picture, "WEBP", 80),
    "halved": lambda picture: scaled(picture, 0.5),
    "doubled": lambda picture: scaled(picture, 2),
    "shrunk JPEG": lambda picture: saved(scaled(picture, 0.7), "JPEG", 80),
}


TURNS = [lambda picture, how=how: picture.transpose(how) for how in Image.Transpose]


def scenes(count, side=96):
    return [Image.fromarray(photo) for photo in photos(side, side, count)]


def frames(count, noise, with_part, side=64):
    """A fixed camera's, with a small part at a new place in each."""
    rng, background = np.random.default_rng(1), photos(side, side)[0]
    for n in range(count):
        frame = background + rng.normal(0, noise, background.shape)
        if with_part:
            top, left = 4 + 6 * (n // 9), 4 + 6 * (n % 9)
            frame[top : top + 3, left : left + 3] = 255 * (background[top, left].mean() < 128)
        yield Image.fromarray(frame.clip(0, 255).astype(np.uint8))


class InMemory:
    def __init__(self, images, size, labels=None):
        self.images = np.stack([image.resize((size, size), Image.Resampling.BILINEAR) for image in images])
        self.checksums = np.array([hash(image.tobytes()) for image in self.images])
        self.labels = np.array(labels or [0] * len(self.images))
        self.image_shape, self.read = self.images.shape[1:], self.images.__getitem__

    def groups(self):
        return pictures.group_pictures(self, signatures_of(self.images))[0].tolist()


@pytest.mark.parametrize("size", [32, 75, 224])
def test_every_kind_of_copy_joins_its_original(size):
    originals = scenes(2 * len(COPIES))
    copies = [copy(picture) for copy, picture in zip([*COPIES.values()] * 2, originals, strict=True)]
    assert InMemory(originals + copies, size).groups() == [*range(len(originals))] * 2


@pytest.mark.parametrize("size", [32, 224])
@pytest.mark.parametrize("copy", ["exact", "coarse JPEG", "halved"])
def test_flips_and_quarter_turns_join_their_original(size, copy):
    originals = [picture.resize((120, 90)) for picture in scenes(3)]
    copies = [COPIES[copy](turn(picture)) for turn in TURNS for picture in originals]
    assert InMemory(originals + copies, size).groups() == [0, 1, 2] * 8


def test_many_copies_of_one_picture_are_one_group():
    first, second = scenes(2)
    assert InMemory([second, *(copy(first) for copy in COPIES.values())], 48).groups() == [0] + [1] * len(COPIES)


@pytest.mark.parametrize("size", [32, 224])
@pytest.mark.parametrize(
    ("count", "noise", "with_part"), [(2, 0, True), (40, 0, True), (40, 2, True), (40, 2, False), (8, 5, False)]
)
def test_a_fixed_cameras_frames_are_no_copies(size, count, noise, with_part):
    assert InMemory(frames(count, noise, with_part), size).groups() == [*range(count)]


def test_jpeg_frames_of_a_plain_belt_in_flickering_light_are_no_copies():
    rng, belt, shots = np.random.default_rng(0), np.linspace(60, 180, 64)[:, None, None] * np.ones((64, 3)), []
    for _ in range(60):
        frame = belt * rng.normal(1, 0.01) + rng.normal(0, 3, belt.shape)
        shots.append(saved(Image.fromarray(frame.astype(np.uint8)), "JPEG", 90))
    assert InMemory(shots, 64).groups() == [*range(60)]


def test_a_copy_is_found_among_a_fixed_cameras_frames():
    shots = list(frames(30, 2, True))
    assert InMemory([*shots, saved(shots[7], "JPEG", 90)], 64).groups() == [*range(30), 7]


@pytest.mark.parametrize("size", [8, 16, 32, 64])
def test_one_drawing_under_other_noise_is_no_copy(shapes_template, size):
    assert InMemory(map(Image.open, sorted(shapes_template.rglob("*.png"))), size).groups() == [*range(90)]


def test_plain_colours_that_differ_by_a_shade_are_no_copies():
    assert InMemory([Image.new("RGB", (8, 8), (9, 9 + n, 9)) for n in (0, 1, 2, 0)], 32).groups() == [0, 1, 2, 0]


def test_the_trees_find_the_pairs_that_were_planted():
    rng = np.random.default_rng(0)
    images = rng.integers(20, 235, (3000, 8, 8, 3), np.uint8)
    images[2900:] = images[:100] + rng.integers(0, 2, (100, 8, 8, 3), np.uint8)
    images[2950:] = np.rot90(images[2950:], axes=(1, 2))
    assert sorted(likely_copies(signatures_of(images))[0].tolist()) == [[n, 2900 + n] for n in range(100)]


@needs_shared("pacs-sample")
def test_sketches_on_white_are_no_copies_but_their_copies_are():
    drawings = [Image.open(path).convert("RGB") for path in sorted((SHARED / "pacs-sample/sketch").glob("*/*"))]
    copies = [copy(sketch) for copy, sketch in zip(COPIES.values(), drawings[::20], strict=True)]
    assert InMemory(drawings + copies, 224).groups() == [*range(140), *range(0, 140, 20)]


@pytest.fixture
def leaky(fdg, tmp_path, workspace):
    """Site a validates on a copy of a training image, under another class. Site b has copies of two of a's."""
    unused = iter(scenes(16))
    for site in "ab":
        for part, count in (("train", 3), ("val", 1)):
            for label in "xy":
                (tmp_path / "sites" / site / part / label).mkdir(parents=True)
                for n in range(count):
                    next(unused).save(tmp_path / "sites" / site / part / label / f"{n}.png")
    for original, copy in (("train/x/0", "a/val/y"), ("train/y/1", "b/train/y"), ("val/x/0", "b/val/x")):
        scaled(Image.open(tmp_path / f"sites/a/{original}.png"), 0.75).save(tmp_path / "sites" / copy / "copy.jpg")
    fdg("augment", "sites", "--size", 32, *PLAIN)
    return workspace / "shards" / "sites"


def test_no_score_counts_a_copy_and_training_is_unchanged(fdg, leaky):
    assert (
        "3 identical, resized, flipped, turned or saved-again copies" in fdg.stderr
        and "1 under another class" in fdg.stderr
    )
    shards = Shards(leaky)
    split = split_for(shards, settings_for(backbone="digits", target="b"))
    assert (len(split.train), len(split.validation), len(split.target), len(split.source_rows)) == (6, 2, 8, 9)
    assert not any("copy" in shards.paths[row] for row in [*split.validation, *split.target])
    assert "1 of the 3 validation images" in split.notes[0] and "a/val/y/copy.jpg = a/train/x/0.png" in split.notes[0]
    assert "2 of the 10 target images" in split.notes[1] and "b/val/x/copy.jpg = a/val/x/0.png" in split.notes[1]


def test_a_benchmark_keeps_its_copies_and_counts_them(leaky):
    shards = Shards(leaky)
    shards.manifest = shards.manifest.model_copy(update={"known": "pacs"})
    split = split_for(shards, settings_for(backbone="digits", target="b"))
    assert (len(split.validation), len(split.target)) == (3, 10)
    assert "2 of the 10 target images" in split.notes[1] and "published protocol" in split.notes[1]


def test_a_score_of_copies_alone_is_refused_and_the_advice_works(fdg, tmp_path, workspace):
    source = make_dataset(tmp_path / "twins", "ab", "xy", 3, pattern="{domain}/train/{label}/{n}.png")
    shutil.copytree(source / "a/train", source / "b/val")
    shutil.copytree(source / "b/train", source / "a/val")
    make_dataset(source, "ab", "xy", 3, seed=1, pattern="{domain}/train/{label}/more{n}.png")
    shutil.copytree(source / "a", source / "c")
    fdg("augment", source, "--size", 32, *PLAIN)
    with pytest.raises(FdgError, match=r"Every image of c is a copy .* hold out both"):
        split_for(Shards(workspace / "shards/twins"), settings_for(backbone="digits", target="c"))
    assert len(split_for(Shards(workspace / "shards/twins"), settings_for(backbone="digits", target=["a", "c"])).target)
    shutil.rmtree(source / "c")
    fdg("augment", source, *PLAIN)
    with pytest.raises(FdgError, match="Every validation image is a copy") as refusal:
        split_for(Shards(workspace / "shards/twins"), settings_for(backbone="digits", target=[]))
    fdg(*str(refusal.value).partition("run: fdg ")[2].split(), *PLAIN)
    assert len(split_for(Shards(workspace / "shards/twins"), settings_for(backbone="digits", target=[])).validation)


def prepare(fdg, root, pictures):
    for path, picture in pictures.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        picture.save(root / path)
    return Shards(root / fdg("augment", root, "--size", 32, *PLAIN)["shards"])


def test_a_pictures_turns_stay_on_one_side_of_the_split(fdg, tmp_path):
    tiles = {
        f"{'xy'[n % 2]}/{k}-{n}.png": turn(tile) for n, tile in enumerate(scenes(20)) for k, turn in enumerate(TURNS)
    }
    shards = prepare(fdg, tmp_path / "tiles", tiles)
    tile_of = np.array([path.partition("-")[2] for path in shards.paths])
    assert set(tile_of[shards.roles == "v"]).isdisjoint(tile_of[shards.roles == "t"])
    assert len(split_for(shards, settings_for(backbone="digits", target=[])).validation) == 2 * len(TURNS)


@pytest.mark.parametrize("turn", [Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.ROTATE_180])
def test_classes_that_differ_by_a_turn_lose_no_image(fdg, tmp_path, turn):
    """Site b's sixes are site a's nines, turned."""
    sixes = {f"{'ab'[n % 2]}/six/{n}.png": picture for n, picture in enumerate(scenes(12))}
    nines = {f"{'ba'[n % 2]}/nine/{n}.png": picture.transpose(turn) for n, picture in enumerate(scenes(12))}
    shards = prepare(fdg, tmp_path / "digits", sixes | nines)
    assert len(split_for(shards, settings_for(backbone="digits", target="b")).target) == 12
    assert len(class_conflicts(shards)) == 0
    finder = CopyFinder(shards, np.flatnonzero(shards.labels == shards.class_names.index("six")))
    new = InMemory([COPIES["fine JPEG"](sixes["a/six/0.png"].transpose(Image.Transpose.ROTATE_90))] * 2, 32).images
    assert (finder.find(new, ["six", "nine"]) >= 0).tolist() == [True, False]


def test_every_picture_under_two_classes_is_listed(fdg, tmp_path):
    pictures = {f"{'xy'[n % 2]}/{n}.png": picture for n, picture in enumerate(scenes(16))}
    twins = {
        f"y/twin{n}.png": copy(pictures[f"x/{n}.png"]) for n, copy in zip(range(0, 14, 2), COPIES.values(), strict=True)
    }
    twins["y/twin14.png"] = pictures["x/14.png"].transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    shards = prepare(fdg, tmp_path / "pets", pictures | twins | {"y/again.png": pictures["y/1.png"]})
    expected = {(f"x/{n}.png", f"y/twin{n}.png") for n in range(0, 16, 2)}
    assert {(shards.paths[first], shards.paths[second]) for first, second in class_conflicts(shards)} == expected
    assert set(shards.manifest.conflicts) == expected


def test_images_from_elsewhere_are_looked_up_among_the_given_rows(leaky, tmp_path):
    shards = Shards(leaky)
    names = ["a/train/x/1.png", "a/train/x/2.png", "b/train/x/0.png", "a/val/y/copy.jpg"]
    exact, changed, unseen, of_a_copy = (Image.open(tmp_path / "sites" / name) for name in names)
    images = InMemory([exact, COPIES["shrunk JPEG"](changed), unseen, of_a_copy, scenes(20)[-1]], 32).images
    found = CopyFinder(shards, split_for(shards, settings_for(backbone="digits", target="b")).train).find(images)
    expected = [*names[:2], None, "a/train/x/0.png", None]
    assert [shards.paths[row] if row >= 0 else None for row in found] == expected


def test_sketches_know_their_pictures_again_at_another_size(fdg, leaky, workspace):
    fdg("augment", "sites", "--size", 100, "--name", "large", *PLAIN)
    small, large = Shards(leaky), Shards(workspace / "shards/large")
    is_shown = shown_in(large, np.arange(len(large)), sketches(small, np.flatnonzero(small.domains == 0)))
    was_seen = np.array([path.startswith("a/") or "copy" in path for path in large.paths])
    assert is_shown[was_seen].mean() > 0.8 and not is_shown[~was_seen].any()


def test_the_groups_are_a_cache(leaky, monkeypatch):
    (cache,) = leaky.glob(".pictures*")
    expected, sound = Shards(leaky).pictures.tolist(), cache.read_bytes()
    assert len(set(expected)) == len(expected) - 3
    for damaged in (b"", sound[:-40], sound[:1500] + bytes(200) + sound[1700:], None):
        cache.unlink() if damaged is None else cache.write_bytes(damaged)
        assert Shards(leaky).pictures.tolist() == expected
    monkeypatch.setattr(pictures, "group_pictures", None)
    assert Shards(leaky).pictures.tolist() == expected


@pytest.mark.parametrize("size", [8, 32, 45, 224])
def test_a_signature_is_the_corner_of_the_cosine_transform(size):
    images = np.random.default_rng(size).integers(0, 256, (3, size, size, 3), np.uint8)
    images.flags.writeable = False
    waves = dctn(images @ TO_YCBCR.T.astype(float) - (128, 0, 0), axes=(1, 2), norm="ortho") / size
    brightness, colour = waves[:, :8, :8, 0], waves[:, :2, :2, 1:].swapaxes(2, 3)
    expected = np.concatenate([brightness.reshape(3, -1), colour.reshape(3, -1)], axis=1)
    np.testing.assert_allclose(signatures_of(images), expected, rtol=1e-3, atol=1e-3)
