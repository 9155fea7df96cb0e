"""Folders and archives as people have them: each is read rightly, or what is doubtful is named."""

import io
import tarfile

import pytest

from fdgcli import FdgError
from fdgcli.evaluate.image_files import ImageFiles

from .listed import list_and_split, paths_of, reading, touch, warnings_in, zipped

ROLES = ("train", "val", "test")
UNSPLIT, SPLIT = ("lab ward", "cat dog", [4, 4, 0]), ("lab ward", "cat dog", [8, 8, 8])
LAYOUTS = [
    "{d}/images/{c}/{n}.jpg",
    "{d}/{d}/{c}/{n}.jpg",
    "{d}/resized/{c}/{n}.jpg",
    "{d}/{c}/images/{n}.jpg",
    "{d}/{c}/patient_{d}_{c}_{n}/scan.jpg",
    "{d}/{d}_photos/{c}/{n}.jpg",
    "images/{d}/{c}/{n}.jpg",
    "Office/v2/{d}/{c}/{n}.jpg",
    "Office/{d}/images/{c}/{n}.jpg",
    "{d}/images/{r}/{c}/{n}.jpg",
    "{d}/{r}/images/{c}/{n}.jpg",
    "{r}/{d}/images/{c}/{n}.jpg",
    "{r}_set/{d}/{c}/{n}.jpg",
    "{d}/{c}/{r}/{n}.jpg",
    "wrapper/{r}/{d}/{c}/{n}.jpg",
    "wrapper/{d}/{r}/{c}/{n}.jpg",
]


@pytest.mark.parametrize("pattern", LAYOUTS)
@pytest.mark.parametrize("packed", [False, True])
def test_levels_that_only_wrap_or_split_are_no_domains_and_no_classes(tmp_path, pattern, packed):
    paths, source = paths_of(pattern, roles=ROLES), tmp_path / ("own.zip" if packed else "own")
    source.write_bytes(zipped(paths)) if packed else touch(source, paths)
    assert reading(source) == (SPLIT if "{r}" in pattern else UNSPLIT)
    scored = ImageFiles.of(source, 8, ["cat", "dog"])
    assert (scored.domain_names, scored.class_names, len(scored.paths)) == (("lab", "ward"), ("cat", "dog"), len(paths))


def test_one_domain_may_have_an_extra_level_or_a_single_class(tmp_path):
    paths = paths_of("{d}/{c}/{n}.jpg") + paths_of("van/raw/{c}/{n}.jpg") + paths_of("zoo/cat/day{n}/a.jpg")
    assert reading(touch(tmp_path / "own", paths)) == ("lab van ward zoo", "cat dog", [7, 7, 0])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{c}/{n}.jpg", ("own", "cat dog", [2, 2, 0])),
        ("lab/{c}/patient_{c}{n}/a.jpg", ("lab", "cat dog", [2, 2, 0])),
        ("lab/{r}/{c}/{n}.jpg", ("lab", "cat dog", [4, 4, 4])),
    ],
)
def test_a_single_domain_is_no_wrapper(tmp_path, pattern, expected):
    assert reading(touch(tmp_path / "own", paths_of(pattern, roles=ROLES))) == expected


@pytest.mark.parametrize(
    ("patterns", "warning"),
    [
        (["{d}/mug/{n}.jpg"], "only one class, 'mug'"),
        (["{d}/{c}/{n}.jpg", "{d}/rare/a.jpg"], "no validation image of rare"),
        (["{d}/train/{c}/{n}.jpg", "{d}/val/{c}/{n}.jpg", "lab/val/new/a.jpg"], "no training image of new"),
        (["{d}/images/{c}/{n}.jpg", "{d}/masks/{c}/{n}.jpg"], "left out: lab/masks/cat/0.jpg"),
        (["{d}/{c}/{n}.jpg", "more.zip"], "left out: more.zip"),
        (["{d}/{c}/{n}.jpg", "notes/lab_train.txt"], "notes/lab_train.txt"),
    ],
)
def test_a_doubtful_reading_is_named(tmp_path, caplog, patterns, warning):
    list_and_split(touch(tmp_path / "own", [path for pattern in patterns for path in paths_of(pattern, roles=ROLES)]))
    assert any(warning in message for message in warnings_in(caplog))


def test_a_plain_source_is_shown_and_gets_no_warning(tmp_path, caplog):
    caplog.set_level("INFO", "fdgcli")
    paths = paths_of("{d}/{r}/{c}/{n}.jpg", classes=("bus", "train"), roles=ROLES)
    litter = ["lab/train/bus/Icon\r", "$RECYCLE.BIN/x/y.jpg", "lab/val/bus/0.jpg:Zone.Identifier", "README.md"]
    list_and_split(touch(tmp_path / "own", paths + litter))
    assert "Read 24 images. Domains: lab (12), ward (12). Classes: bus (12), train (12)." in caplog.text
    assert "Split: 8 train, 8 validation, 8 test" in caplog.text and not warnings_in(caplog)


def test_many_domains_get_few_warnings(tmp_path, caplog):
    paths = paths_of("{d}/cat/{n}.jpg", domains=range(100)) + paths_of("{d}/stray.jpg", domains=range(100))
    list_and_split(touch(tmp_path / "own", [*paths, "1/dog/a.jpg"]))
    assert len(warnings_in(caplog)) <= 5 and "no images of dog and 96 more" in caplog.text


def test_unicode_forms_are_one_name_and_a_lone_form_is_kept(tmp_path):
    paths = paths_of("a/{c}/{n}.jpg", classes=("K\u00e4fer", "Mo\u0308we"))
    paths += paths_of("b/{c}/{n}.jpg", classes=("Ka\u0308fer", "Mo\u0308we"))
    assert list_and_split(touch(tmp_path / "own", paths)).classes == ("K\u00e4fer", "Mo\u0308we")


def test_eval_joins_no_classes_that_a_domain_keeps_apart(tmp_path):
    source = touch(tmp_path / "own", paths_of("{c}/{n}.jpg", classes=("a", "A", "Big_Cat", "-1", "2.0")))
    assert ImageFiles.of(source, 8, ["1", "2", "a", "big cat"]).class_names == ("-1", "2", "A", "a", "big cat")


@pytest.mark.parametrize(
    ("pattern", "expected"), [("{r}/{c}/{n}.jpg", "own"), ("{c}/{r}/{n}.jpg", "own"), ("{c}/x{n}/a.jpg", "own")]
)
def test_eval_knows_class_folders_by_the_runs_classes(tmp_path, pattern, expected):
    scored = ImageFiles.of(touch(tmp_path / "own", paths_of(pattern, roles=ROLES)), 8, ["cat", "dog"])
    assert (" ".join(scored.domain_names), scored.class_names) == (expected, ("cat", "dog"))


def test_a_benchmark_with_its_split_above_its_domains(tmp_path):
    paths = paths_of("{r}/{d}/{c}/{n}.jpg", domains=("Art", "Clipart"), roles=ROLES)
    assert reading(touch(tmp_path / "own", paths), "office-home") == ("art clipart", *SPLIT[1:])


@pytest.mark.parametrize(
    ("names", "pattern", "expected"), [(("lab", "ward"), "{c}/{n}.jpg", UNSPLIT), (ROLES, "{d}/{c}/{n}.jpg", SPLIT)]
)
def test_archives_that_only_their_names_tell_apart_are_not_mixed(tmp_path, names, pattern, expected):
    (tmp_path / "own").mkdir()
    for name in names:
        (tmp_path / "own" / f"{name}.zip").write_bytes(zipped(paths_of(pattern)))
    assert reading(tmp_path / "own") == expected


def test_one_archive_never_overwrites_anothers_image(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.zip").write_bytes(zipped({"lab/cat/0.jpg": name}))
    with pytest.raises(FdgError, match=r"different files called 0\.jpg"):
        list_and_split(tmp_path)


@pytest.mark.parametrize(("name", "warns"), [("Käfer".encode(), False), ("Käfer".encode("cp437"), True)])
def test_zips_from_macos_and_windows(tmp_path, caplog, name, warns):
    mark = "#" * len(name)
    content = zipped(["lab\\", f"lab\\{mark}\\", f"lab\\{mark}\\0.jpg", "lab/dog/0.jpg", "__MACOSX/lab/dog/._0.jpg"])
    (tmp_path / "own.zip").write_bytes(content.replace(mark.encode(), name))
    assert list_and_split(tmp_path / "own.zip").classes == ("Käfer", "dog") and ("code page" in caplog.text) == warns


def test_a_tar_keeps_its_links_and_dates(tmp_path):
    with tarfile.open(tmp_path / "own.tgz", "w:gz") as archive:
        for name, kind, link in (
            ("0", tarfile.REGTYPE, ""),
            ("1", tarfile.SYMTYPE, "0"),
            ("2", tarfile.LNKTYPE, "a/b/0"),
        ):
            member = tarfile.TarInfo(f"./a/b/{name}")
            member.type, member.linkname, member.size, member.mtime = kind, link, 0 if link else 2, 1000
            archive.addfile(member, io.BytesIO(b"hi"))
    listing = list_and_split(tmp_path / "own.tgz")
    files = [listing.root / entry.path for entry in listing.entries]
    assert [(file.read_bytes(), file.stat().st_mtime) for file in files] == [(b"hi", 1000)] * 3


def test_another_kind_of_file_is_not_called_cut_short(tmp_path):
    (tmp_path / "own.rar").write_bytes(b"Rar!")
    with pytest.raises(FdgError, match="of no kind that fdg reads"):
        list_and_split(tmp_path / "own.rar")
