"""A message that names a remedy is followed, and the source is then read rightly.

Where a flag chooses among readings, test_readings.py follows it. The messages on subjects are in test_subjects.py.
"""

import json
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fdgcli import FdgError
from fdgcli.data.sources.hints import Hints

from ..benchmark_files import parquet_of
from ..support import TINY, make_dataset
from .listed import list_and_split, touch, zipped
from .test_layouts import pacs, write_lists

PLAIN = ("--size", 16, "--levels", 0)
LABELS = {f"{n}.jpg": ("cat", "dog")[n % 2] for n in range(12)}
FLAT = dict.fromkeys(LABELS, "")
IN_CLASSES = {f"{label}/{name}": "" for name, label in LABELS.items()}


def rows(header="path,label", line="{path},{label}", labels=LABELS):
    return "\n".join([header, *(line.format(path=path, label=label) for path, label in labels.items())])


def parquet(*columns):
    return parquet_of([dict.fromkeys(columns, name.encode()) | {"label": label} for name, label in LABELS.items()])


TABLE, HALVES = rows(), [dict([*LABELS.items()][start : start + 4]) for start in (0, 4, 8)]
SWAPPED = rows(labels={name: "dog" if label == "cat" else "cat" for name, label in LABELS.items()})
TWICE = {f"{folder}/{name}": "" for folder in ("new", "old") for name in LABELS}
UNEVEN = {f"{('lab/', 'ward/', '')[n // 5]}{name}": label for n, (name, label) in enumerate(LABELS.items())}

# The advice: the files that get it, and what following it changes. None removes a file, and "flags" and "source" are
# what the command is given.
CASES = {
    "Put them in a folder for each class": (FLAT, dict.fromkeys(FLAT) | IN_CLASSES),
    "add a table with the columns path and label": (FLAT, {"a.csv": TABLE}),
    "Save it as 'CSV UTF-8'": (FLAT | {"labels.xlsx": "PK"}, {"labels.csv": "\ufeff" + TABLE}),
    "Save it as UTF-8": (FLAT | {"a.csv": TABLE.encode("utf-16")}, {"a.csv": TABLE}),
    "--columns path=NAME": (
        FLAT | {"a.csv": rows("shot,label", labels={name[:-4]: c for name, c in LABELS.items()}), "source": "a.csv"},
        {"flags": "path=shot"},
    ),
    "Add 'path'": (
        FLAT | {"a.csv": rows("row,label", "r,{label}")},
        {"a.csv": rows("row,label,path", "r,{label},{path}")},
    ),
    "Keep one row for each image": (FLAT | {"a.csv": TABLE + "\n0.jpg,cat"}, {"a.csv": TABLE}),
    "or name one table": (FLAT | {"a.csv": TABLE, "b.csv": SWAPPED}, {"source": "a.csv"}),
    "To use it alone, name it": (
        {f"{site}/{path}": "" for site in ("lab", "ward") for path in IN_CLASSES}
        | {"a.csv": "path,label\nlab/cat/0.jpg,dog\nlab/dog/1.jpg,dog\nlab/cat/2.jpg,cat"},
        {"source": "a.csv", "expected": {"0.jpg": "dog", "1.jpg": "dog", "2.jpg": "cat"}},
    ),
    "Rename or move it": (
        FLAT | {f"{name}.csv": rows(labels=part) for name, part in zip(("train", "val", "more"), HALVES, strict=True)},
        {"more.csv": None, "more_train.csv": rows(labels=HALVES[2])},
    ),
    "Give paths from the table's folder": (TWICE | {"a.csv": TABLE}, {"a.csv": rows(line="new/{path},{label}")}),
    "Add a domain column": (
        dict.fromkeys(UNEVEN, "") | {"a.csv": rows(labels=UNEVEN)},
        {"a.csv": rows("path,label,domain", "{path},{label},lab", UNEVEN)},
    ),
    "Use --layout or --columns": (
        FLAT | {"a.csv": rows("path,label,kind", "{path},of {path},{label}")},
        {"flags": "label=kind"},
    ),
    "Give them one name": (FLAT | {"a.csv": TABLE.replace("cat", "Cat", 1)}, {"a.csv": TABLE}),
    "Call one 'image'": (
        {"a.parquet": parquet("photo", "depth")},
        {"a.parquet": parquet("image", "depth"), "expected": None},
    ),
    "parquet.*Fetch it again": (
        {"a.parquet": parquet("image")[:-9]},
        {"a.parquet": parquet("image"), "expected": None},
    ),
    "zip.*fetch it again": ({"a.zip": zipped(IN_CLASSES)[:-30]}, {"a.zip": zipped(IN_CLASSES)}),
    "Give a folder, a table": (IN_CLASSES | {"source": "cat/0.jpg"}, {"source": "."}),
    "Give more of its path": (
        {f"{site}/{path}": "" for site in ("lab", "ward") for path in IN_CLASSES}
        | {"train.txt": "cat/0.jpg", "val.txt": "dog/1.jpg"},
        {"train.txt": "lab/cat/0.jpg\nward/cat/0.jpg", "val.txt": "lab/dog/1.jpg\nward/dog/1.jpg"}
        | {"expected": {"0.jpg": "cat", "1.jpg": "dog"}},
    ),
    "For such labels, use a table": (
        {f"{site}/{'ab'[n // 6]}/{name}": "" for site in ("lab", "ward") for n, name in enumerate(LABELS)}
        | {"train.txt": "lab/a/0.jpg 0\nlab/a/1.jpg 1", "val.txt": "lab/b/6.jpg 0"},
        {"train.txt": None, "val.txt": None, "a.csv": "path,label\nlab/a/0.jpg,0\nlab/a/1.jpg,1", "source": "a.csv"}
        | {"expected": {"0.jpg": "0", "1.jpg": "1"}},
    ),
}


def read(root, files):
    for name, content in files.items():
        if name not in ("source", "flags", "expected"):
            file = touch(root, [name]) / name
            file.unlink() if content is None else file.write_bytes(
                content.encode() if isinstance(content, str) else content
            )
    return list_and_split(root / files.get("source", "."), hints=Hints.parse(columns=files.get("flags")))


@pytest.mark.parametrize("advice", CASES)
def test_advice_on_a_source(tmp_path, advice):
    before, change = CASES[advice]
    with pytest.raises(FdgError, match=advice):
        read(tmp_path / "own", before)
    entries = read(tmp_path / "own", before | change).entries
    if expected := change.get("expected", LABELS):
        assert {Path(entry.path).name: entry.label for entry in entries} == expected
    else:  # Images in a parquet file have no names.
        assert sorted(entry.label for entry in entries) == sorted(LABELS.values())


def command_in(message):
    return shlex.split(re.search(r"(?i)run: fdg (.*)", message)[1])


def test_archives_that_clash_or_need_a_password_are_read_once_unpacked(tmp_path):
    (source := tmp_path / "own").mkdir()
    for site in ("lab", "ward"):
        (source / f"{site}.zip").write_bytes(zipped({f"all/{path}": site for path in IN_CLASSES}))
    with pytest.raises(FdgError, match="Unpack each apart"):
        list_and_split(source)
    for site in ("lab", "ward"):
        zipfile.ZipFile(source / f"{site}.zip").extractall(source / site)
    assert list_and_split(source).domains == ("lab", "ward")

    locked = bytearray(zipped(IN_CLASSES))
    locked[locked.index(b"PK\x01\x02") + 8] |= 1  # the flag of an encrypted entry
    (tmp_path / "locked.zip").write_bytes(locked)
    with pytest.raises(FdgError, match="Unpack it yourself, and give the folder"):
        list_and_split(tmp_path / "locked.zip")
    assert list_and_split(touch(tmp_path / "locked", IN_CLASSES)).classes == ("cat", "dog")


def test_one_of_several_copies_and_of_several_lists_is_chosen(tmp_path):
    for name in ("first", "second"):
        pacs(tmp_path / "copies" / name)
    with pytest.raises(FdgError, match="Name one as --source"):
        list_and_split(tmp_path / "copies", "pacs")
    source = tmp_path / "copies/first"
    write_lists(source / "splits")
    changed = next(write_lists(source / "lists").iterdir())
    changed.write_text(changed.read_text() + "\n")
    with pytest.raises(FdgError, match="Choose one with --splits DIR"):
        list_and_split(source, "pacs")
    assert list_and_split(source, "pacs", source / "splits").split == "the official lists"


def test_lists_that_were_passed_over_are_taken_with_the_flag(tmp_path, caplog):
    source = pacs(tmp_path / "PACS")
    write_lists(tmp_path / "PACS/notes")
    (tmp_path / "PACS/notes/photo.png").touch()
    (source / "old_train.txt").touch()
    list_and_split(source, "pacs")
    assert "--splits chooses their folder" in caplog.text
    assert "which --splits DIR takes" in caplog.text
    assert list_and_split(source, "pacs", source / "notes").split == "the official lists"


def test_terra_incognitas_photos_are_read_once_their_annotations_are_there(tmp_path):
    source = touch(tmp_path / "raw", ["eccv_18_all_images_sm/0.jpg"])
    with pytest.raises(FdgError, match="Unpack it beside them"):
        list_and_split(source, "terra-incognita")
    photo, cat = {"id": 0, "file_name": "0.jpg", "location": 38}, {"id": 1, "name": "cat"}
    content = {"categories": [cat], "images": [photo], "annotations": [{"image_id": 0, "category_id": 1}]}
    (source / "train_annotations.json").write_text(json.dumps(content))
    assert list_and_split(source, "terra-incognita").classes == ("cat",)


def test_a_table_that_was_given_as_a_benchmark_is_read_by_the_command(fdg, tmp_path):
    source = make_dataset(tmp_path / "my photos", "a", ("cat", "dog"), 3, pattern="{label}{n}.png")
    (source / "a.csv").write_text(rows(labels={path.name: path.name[:3] for path in source.iterdir()}))
    assert fdg(*command_in(fdg.fails("augment", "pacs", "--source", source / "a.csv")), *PLAIN)["images"] == 6


def test_a_dataset_that_is_not_prepared_is_prepared_by_the_command(fdg, shapes):
    source = shapes.rename("my shapes")
    fdg(*command_in(fdg.fails("train", source, *TINY)), "--size", 32, "--levels", 0)
    assert fdg("train", source, *TINY, "--dry-run")["runs"]


@pytest.mark.parametrize("damage", ["manifest", "shard"])
def test_a_damaged_dataset_is_mended_by_repeating_augment(fdg, shapes, prepared, damage):
    before = fdg("augment", "shapes")["fingerprint"]
    victim = prepared / "manifest.json" if damage == "manifest" else next(prepared.glob("original-*"))
    victim.write_text(victim.read_text().replace('"size": 32', '"size": 31') if damage == "manifest" else "")
    assert "repeat fdg augment" in fdg.fails("datasets", "--verify")
    victim.unlink()
    assert fdg("augment", shapes, "--size", 32, "--decoder", "cpu", "--backend", "cpu")["fingerprint"] == before
    assert fdg("datasets", "--verify")["damage"] == []


def test_a_name_that_is_taken_is_changed_or_freed(fdg, shapes, prepared):
    message = fdg.fails("augment", shapes, *PLAIN)
    assert fdg("augment", shapes, *PLAIN, "--name", "small")["size"] == 16
    shutil.rmtree(message.partition("or delete ")[2].strip().removesuffix("."))
    assert fdg("augment", shapes, *PLAIN)["size"] == 16


def test_a_source_that_has_moved_is_prepared_under_a_new_name(fdg, shapes, prepared, tmp_path):
    moved = shapes.rename(tmp_path / "moved")
    assert "give that with a new --name" in fdg.fails("augment", "shapes")
    assert fdg("augment", moved, *PLAIN, "--name", "again")["images"] == 90


def test_a_domain_without_a_readable_image_is_removed(fdg, shapes):
    for file in shapes.glob("ink/*/*"):
        file.write_text("no")
    assert "Mend or remove that domain" in fdg.fails("augment", shapes, *PLAIN, "--skip-bad")
    shutil.rmtree(shapes / "ink")
    assert fdg("augment", shapes, *PLAIN)["domains"] == ["neon", "sand"]


def test_sources_too_small_to_validate_get_more_images(fdg, tmp_path):
    fdg("augment", make_dataset(tmp_path / "few", count=1), "--size", 32, "--levels", 0)
    assert "Add images" in fdg.fails("train", *TINY, "--dry-run")
    fdg("augment", make_dataset(tmp_path / "few", count=2), "--levels", 0)
    assert fdg("train", *TINY, "--dry-run")["runs"]


def stack(path):
    pages = [Image.new("L", (8, 8), 40 * n) for n in range(5)]
    pages[0].save(path, "TIFF", save_all=True, append_images=pages[1:])
    return pages[2]


def infrared(path):
    bands = np.random.default_rng(0).integers(20, 200, (8, 8, 4), np.uint8)
    Image.fromarray(bands).save(path, "TIFF")
    return Image.fromarray(bands[..., :3])


def floats(path):
    values = np.linspace(0, 900, 64, dtype=np.float32).reshape(8, 8)
    Image.fromarray(values).save(path, "TIFF")
    return Image.fromarray((values / 900 * 255).astype(np.uint8))


@pytest.mark.parametrize(
    ("write", "advice"),
    [(stack, "save each page"), (infrared, "save the three bands"), (floats, "save it with 8 or 16")],
)
def test_a_file_that_is_saved_as_advised_is_read(fdg, tmp_path, write, advice):
    source = make_dataset(tmp_path / "own", "a", "xy", 2)
    as_advised = write(source / "a/x/odd.tif")
    assert advice in fdg.fails("augment", source, *PLAIN)
    as_advised.save(source / "a/x/odd.tif")
    assert fdg("augment", source, *PLAIN)["images"] == 5


@pytest.mark.parametrize(
    ("advice", "before", "after"),
    [
        ("give it a window", {}, {"WindowCenter": 0, "WindowWidth": 400}),
        (
            "save each frame",
            {"NumberOfFrames": 2, "Rows": 4},
            {"NumberOfFrames": 1, "Rows": 8, "WindowCenter": 0, "WindowWidth": 9},
        ),
    ],
)
def test_a_dicom_file_that_is_changed_as_advised_is_read(fdg, tmp_path, advice, before, after):
    source, slice_ = make_dataset(tmp_path / "own", "a", "xy", 2), pytest.importorskip("pydicom").Dataset()
    slice_.set_pixel_data(np.arange(-32, 32, dtype=np.int16).reshape(8, 8), "MONOCHROME2", 16)
    slice_.update({"SOPClassUID": "1.2.3"} | before)
    slice_.save_as(source / "a/x/odd.dcm", enforce_file_format=True)
    assert advice in fdg.fails("augment", source, *PLAIN)
    slice_.update(after)
    slice_.save_as(source / "a/x/odd.dcm", enforce_file_format=True)
    assert fdg("augment", source, *PLAIN)["images"] == 5


@pytest.mark.parametrize(("engine", "wanted"), [("--backend", "cuda"), ("--decoder", "dali")])
def test_an_engine_that_cannot_run_gives_way_to_the_cpu(fdg, shapes, monkeypatch, engine, wanted):
    monkeypatch.setattr("fdgcli.augment.engines.has_dali", lambda: False)
    monkeypatch.setattr("fdgcli.augment.engines.cuda_obstacle", lambda _: "CuPy finds no GPU")
    flags = fdg.fails("augment", shapes, *PLAIN, engine, wanted).rpartition("Or use ")[2].strip(".\n").split()
    assert fdg("augment", shapes, *PLAIN, *flags)["images"] == 90


def test_copies_of_a_run_without_a_record_are_left_out_once_its_data_is_prepared_again(
    fdg, shapes, prepared, monkeypatch
):
    with monkeypatch.context() as first_release:
        first_release.setattr("fdgcli.train.lineage.Seen.write", lambda *_: None)
        run = fdg.train("--method", "erm", "--epochs", 1)
    shutil.rmtree(prepared)
    assert "prepare shapes again" in " ".join(fdg("eval", run["run"], "--data", shapes)["runs"][0]["notes"])
    fdg("augment", shapes, "--size", 32, "--levels", 0, "--decoder", "cpu")
    assert np.sum(fdg("eval", run["run"], "--data", shapes)["runs"][0]["confusion"]) == 30


def test_a_run_near_chance_learns_with_more_epochs(fdg, prepared):
    short = fdg.train("--method", "erm", "--epochs", 1, "--lr", 2e-5)
    assert "more --epochs" in " ".join(short["notes"])
    assert "near chance" not in " ".join(fdg.train("--method", "erm", "--epochs", 20, "--lr", 2e-5)["notes"])


def test_a_damaged_run_is_deleted_and_trained_again(fdg, prepared):
    run = fdg.train("--method", "erm", "--epochs", 1)
    Path(run["run"], "model.safetensors").write_text("")
    assert "delete the run's folder and train it again" in fdg.fails("eval", run["run"])
    shutil.rmtree(run["run"])
    assert fdg.train("--method", "erm", "--epochs", 1)["val_accuracy"] == run["val_accuracy"]


def test_a_dataset_goes_with_all_its_runs_by_the_command(fdg, prepared):
    for seed in (0, 1):
        fdg("train", "--backbone", "digits", "--recipe", "probe", "--method", "erm", "--seed", seed)
    assert len(fdg(*command_in(fdg.fails("clean", "shapes")))["removed"]) == 7
