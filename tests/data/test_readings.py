"""A source with one sensible reading gets it. One with several gets a message whose flags give each of them."""

import io
import json
import os
import re
import shlex
import tarfile
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from fdgcli import FdgError, augment_dataset
from fdgcli.data.sources.hints import Hints
from fdgcli.evaluate.image_files import ImageFiles

from ..support import make_dataset
from .listed import list_and_split, paths_of, reading, touch, zipped
from .test_tables import table_of, write

ROLES = ("train", "valid", "test")
TWO_SITES, ONE_SITE_SPLIT = ("lab ward", "cat dog", [4, 4, 0]), ("own", "cat dog", [4, 4, 4])


def folders(tmp_path, *patterns, **options):
    paths = [path for pattern in patterns for path in paths_of(pattern, roles=ROLES, **options)]
    return touch(tmp_path / "own", paths)


def hinted(source, layout=None, columns=None):
    return reading(source, None, None, Hints.parse(layout, columns))


def refusal(source):
    with pytest.raises(FdgError) as caught:
        list_and_split(source)
    return str(caught.value)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["{r}/{c}/{n}.jpg", "README.roboflow.txt", "train.cache"], ONE_SITE_SPLIT),
        (["{c}/{r}/{n}.jpg"], ONE_SITE_SPLIT),
        (["images/{r}/{c}/{n}.jpg"], ONE_SITE_SPLIT),
        (["{r}/images/{c}/{n}.jpg"], ONE_SITE_SPLIT),
        (["{r}2017/{c}/{n}.jpg"], ONE_SITE_SPLIT),
        (["seg_{r}/seg_{r}/{c}/{n}.jpg", "seg_pred/seg_pred/{n}.jpg"], ONE_SITE_SPLIT),
        (["{d}_{r}/{c}/{n}.jpg"], ("lab ward", "cat dog", [8, 8, 8])),
        (["train/{c}/{n}.jpg", "dev/{c}/{n}.jpg"], ("own", "cat dog", [4, 4, 0])),
        (["train/{c}/{n}.jpg", "test/{n}.jpg"], ("own", "cat dog", [2, 2, 0])),
        (["train/{c}/{n}.jpg", "test/unknown/{n}.jpg"], ("own", "cat dog", [2, 2, 0])),
        (["train/{c}/images/{n}.jpg", "test/images/{n}.jpg"], ("own", "cat dog", [2, 2, 0])),
        (["train/{c}/{n}.jpg"], ("own", "cat dog", [2, 2, 0])),
        (["{c}/{n}.jpg", "{c}/more_{c}/a.jpg"], ("own", "cat dog", [4, 2, 0])),
        (["{c}/patient_{c}{n}/a.jpg"], ("own", "cat dog", [2, 2, 0])),
        (["{d}/patient_{d}{n}/{c}/a.jpg"], TWO_SITES),
        (["{d}/{c}/{n}.jpg", "{d}/no_label/{n}.jpg", "{d}/_unlabeled/{n}.jpg", "Unlabeled/a.jpg"], TWO_SITES),
        (["{d}/{c}/{n}.png", "{d}/{c}/{n}_mask.png", "{d}/{c}/{n}_mask_1.png", "{d}/{c}/{n}-seg.png"], TWO_SITES),
        (["{d}/{c}/images/{n}.png", "{d}/{c}/masks/{n}.png"], TWO_SITES),
        (["images/{d}/{c}/{n}.png", "ground_truth/{d}/{c}/{n}.png"], TWO_SITES),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_folders_with_one_sensible_reading(tmp_path, patterns, expected):
    assert reading(folders(tmp_path, *patterns)) == expected


@pytest.mark.parametrize(
    ("patterns", "layout", "domains"),
    [
        (["{d}/202{n}/{c}/a.jpg"], "domain/_/class", "lab ward"),
        (["{d}/{c}/view{n}/a.jpg"], "domain/class/_", "lab ward"),
        (["{c}/site_{n}/a.jpg"], "class/domain", "site_0 site_1"),
        (["{c}/{c}_of_{d}/a.jpg"], "class/_", "own"),
        (["fold_{n}/{c}/a.jpg"], "_/class", "own"),
        (["patient_{n}/{c}/a.jpg"], "domain/class", "patient_0 patient_1"),
        (["{c}/{n}.jpg", "{c}/output/{n}.jpg"], "class/_", "own"),
        (["{r}/{c}/{n}.jpg", "extra/{c}/{n}.jpg"], "_/class", "own"),
        (["wrapper/{r}/{d}/202{n}/{c}/a.jpg"], "split/domain/_/class", "lab ward"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_folders_with_several_readings_are_refused_with_the_flag_for_each(tmp_path, patterns, layout, domains):
    source = folders(tmp_path, *patterns)
    assert f"--layout {layout}  (" in refusal(source)
    assert hinted(source, layout)[:2] == (domains, "cat dog")


@pytest.mark.parametrize(
    "patterns",
    [
        *(["{n}.jpg"], ["images/{n}.jpg"], ["{r}/{n}.jpg"], ["{r}/images/{n}.jpg", "{r}/labels/{n}.txt"]),
        *(["patient_{n}/a.jpg"], ["images_part_{n}/a.jpg"], ["{c}/{n}.jpg", "test/{n}.jpg"]),
        *(["{d}/{c}/{n}.jpg", "{d}/images/{n}.jpg"], ["{c}/{n}.jpg", "again/{c}/{n}.jpg"]),
        ["{d}/images/{n}.jpg", "{d}/labels/{n}.txt"],
        ["batch_a/{n}.jpg", "new/{n}.jpg", "labels.xlsx"],
    ],
    ids=lambda patterns: patterns[-1],
)
def test_folders_that_are_no_classes_never_become_classes(tmp_path, patterns):
    assert re.search("have no labels|may hold labels|--layout", refusal(folders(tmp_path, *patterns)))


def draw(root, paths, is_mask):
    random = np.random.default_rng(0)
    for path in paths:
        pixels = random.integers(0, 256, (8, 8), np.uint8)
        Image.fromarray(pixels // 128 * 255 if is_mask(path) else pixels).save(touch(root, [path]) / path)
    return root


@pytest.mark.parametrize(
    "masks", ["{c}/{n}.png", "{c}/{n}_anno.png", "{c}/mask_{n}.png", "{c}_masks/{n}.png", "masks/{c}{n}.png"]
)
def test_masks_that_their_names_leave_open_are_known_by_their_pixels(tmp_path, masks):
    source = draw(tmp_path / "own", paths_of("{c}/{n}.bmp") + paths_of(masks), lambda path: path.endswith(".png"))
    assert sorted(entry.path for entry in list_and_split(source).entries) == paths_of("{c}/{n}.bmp")


@pytest.mark.parametrize("are_drawings", [False, True])
@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("face", "face_mask"), ("gloves", "masks")])
def test_a_class_may_be_called_mask(tmp_path, classes, are_drawings):
    source = draw(tmp_path / "own", paths_of("{c}/{n}.png", classes=classes), lambda _: are_drawings)
    assert reading(source) == ("own", " ".join(classes), [2, 2, 0])


def test_eval_finds_a_class_called_train_below_a_split(tmp_path):
    scored = ImageFiles.of(folders(tmp_path, "{r}/{d}/{c}/{n}.jpg", classes=("bus", "train")), 8, ["bus", "train"])
    assert (scored.domain_names, Counter(scored.labels.tolist())) == (("lab", "ward"), {0: 12, 1: 12})
    assert ImageFiles.of(tmp_path / "own", 8, ["lab", "ward"], layout="split/class").class_names == ("lab", "ward")


def table(tmp_path, row, name="labels.csv", pattern="images/{n}.jpg", count=12):
    paths = [pattern.format(n=n, c=("cat", "dog")[n % 2], third=n % 3) for n in range(count)]
    rows = [row(n, path, ("cat", "dog")[n % 2]) for n, path in enumerate(paths)]
    return write(touch(tmp_path / "own", paths) / name, rows)


@pytest.mark.parametrize(
    ("row", "domains", "roles"),
    [
        (lambda n, p, c: {"img_id": n + 1, "img_filename": p, "y": c, "split": [0, 0, 1, 2][n // 3]}, 1, [6, 3, 3]),
        (lambda n, p, c: {"fname": p, "labels": c, "is_valid": n > 7}, 1, [8, 4, 0]),
        (lambda n, p, c: {"file": p, "class id": n % 2, "class": c, "stage": ROLES[n // 4]}, 1, [4, 4, 4]),
        (lambda n, p, c: {"id": n, "kind": c, "age": n // 6}, 1, [10, 2, 0]),
        (lambda n, p, c: {"image": n, "cat": 1.0 - n % 2, "dog": n % 2, "Unlabeled": 0}, 1, [10, 2, 0]),
        (lambda n, p, c: {"photo": p, "dx": c, "hospital": n // 4}, 3, [6, 6, 0]),
    ],
)
@pytest.mark.parametrize("by_folder", [False, True])
def test_the_usual_columns(tmp_path, row, domains, roles, by_folder):
    file = table(tmp_path, row)
    found = reading(file.parent if by_folder else file)
    assert (len(found[0].split()), *found[1:]) == (domains, "cat dog", roles)


@pytest.mark.parametrize(
    ("row", "flag"),
    [
        (lambda n, p, c: {"path": p, "the kind": c, "grade": n % 3}, "label=the kind"),
        (lambda n, p, c: {"path": p, "class": c, "category": n % 3}, "label=class"),
        (lambda n, p, c: {"path": p, "label": c, "dataset": f"d{n // 6}"}, "domain=dataset"),
        (lambda n, p, c: {"path": p, "label": c, "site": n // 6, "scanner": n // 4}, "domain=site"),
        (lambda n, p, c: {"path": p, "label": c, "split": n % 5}, "split="),
    ],
)
def test_columns_with_several_readings_are_refused_with_the_flag_for_each(tmp_path, row, flag):
    file = table(tmp_path, row)
    assert f"--columns {shlex.quote(flag)}" in refusal(file)
    assert hinted(file, columns=flag)[1] == "cat dog"


@pytest.mark.parametrize(
    ("layout", "columns", "message"),
    [
        ("class/clas", None, "Unknown level in --layout 'clas'"),
        ("class/class", None, "twice"),
        ("split", None, "Unknown split 'images'"),
        ("split/class", None, "more levels"),
        (None, "dx", "is like label=dx"),
        (None, "lable=dx", "Did you mean 'label'"),
        (None, "group=visit", "has the column 'visit'"),
        (None, "label=dx", "has the columns path, label"),
    ],
)
def test_a_wrong_flag_names_the_cause(tmp_path, layout, columns, message):
    with pytest.raises(FdgError, match=message):
        hinted(table(tmp_path, lambda n, p, c: {"path": p, "label": c}), layout, columns)


@pytest.mark.parametrize(
    "row",
    [
        lambda n, p, c: {"experiment": n % 3, "well": n, "sirna": c},
        lambda n, p, c: {"path": p, "finding": c},
        lambda n, p, c: {"path": f"elsewhere_{n}.png", "label": c},
    ],
)
def test_a_table_that_looks_like_labels_is_never_passed_over(tmp_path, row):
    source = table(tmp_path, row, "metadata.csv", "run_{third}/{n}.jpg").parent
    assert "--layout class" in refusal(source)
    assert hinted(source, "class")[1] == "run_0 run_1 run_2"


def test_any_tables_labels_beat_folders_and_a_table_of_a_few_images_hides_no_others(tmp_path):
    source, paths = folders(tmp_path, "{d}/{c}/{n}.jpg"), paths_of("{d}/{c}/{n}.jpg")
    write(source / "checked.csv", [{"path": path, "label": ("ill", "well")["0" in path]} for path in paths])
    assert reading(source)[:2] == ("lab ward", "ill well")
    write(source / "checked.csv", [{"path": paths[0], "label": "cat"}])
    assert reading(source) == TWO_SITES
    write(source / "checked.csv", [{"path": paths[0], "label": "dog"}])
    assert "--layout domain/class" in refusal(source)
    (source / "checked.csv").write_text("path,label\nlab/cat/0.jpg,Käfer", "utf-16")
    assert "not UTF-8" in refusal(source)


def sides(listing, group_of):
    return [{group_of(entry.path) for entry in listing.entries if entry.role == role} for role in "tv"]


@pytest.mark.parametrize(
    ("pattern", "columns"),
    [
        ("images/{n}.jpg", lambda n: {"lesion_id": n // 5}),
        ("images/{n}.jpg", lambda n: {"Patient ID": n // 5, "lesion_id": n, "domain": n % 3}),
        ("slide_{group}/{n}.jpg", lambda n: {}),
        ("P{group}/{n}.jpg", lambda n: {"patient": n // 5}),
        ("images/patient_{group}_x_{n}.jpg", lambda n: {}),
        ("{c}/IMG{group}_jpg.rf.{n}.jpg", None),
        ("{c}/patient_{group}/{n}.jpg", None),
        ("{c}/{c}-{group}/{n}.jpg", None),
    ],
)
def test_a_patient_stays_on_one_side(tmp_path, pattern, columns):
    classes = ["cat" if (n // 5 if "{c}" in pattern else n) % 2 else "dog" for n in range(200)]
    groups = {pattern.format(n=n, c=classes[n], group=n // 5): n // 5 for n in range(200)}
    source = touch(tmp_path / "own", groups)
    if columns:
        write(source / "a.csv", [{"path": path, "label": classes[n]} | columns(n) for n, path in enumerate(groups)])
    listing = list_and_split(source)
    train, validation = sides(listing, groups.get)
    assert not train & validation and 3 <= len(validation) <= 7 and listing.split.endswith("90/10 of whole groups")
    train, validation = sides(list_and_split(source, hints=Hints.parse(columns="group=")), groups.get)
    assert train & validation


def test_too_few_patients_are_refused_and_ids_may_lie_in_a_table_of_their_own(tmp_path):
    file = table(tmp_path, lambda n, p, c: {"image": n, "label": c})
    write(file.with_name("people.csv"), [{"image": n, "patient_id": n % 2} for n in range(12)])
    assert "--columns group=" in refusal(file.parent)


def label_studio(n, path, label):
    return {"annotation_id": n, "annotator": 1 + n % 3, "id": n, "image": path, "lead_time": 2.5, "state": label}


def exports():
    """Each export's files. Image n is a cat if n is even, and the last has no label."""
    labels = [("cat", "dog")[n % 2] for n in range(6)] + [None]
    uploads = [f"/data/upload/1/{n:08x}-{n}%20a.jpg" for n in range(7)]
    images = {f"data/{n} a.jpg": "" for n in range(7)}
    rows = [label_studio(n, uploads[n], labels[n]) for n in (0, *range(7))]
    yield "Label Studio CSV", images | {"project-1.csv": table_of(rows, "csv")}
    yield "Label Studio JSON-MIN", images | {"project-1.json": json.dumps(rows)}
    tasks = [
        {"data": {"image": f"/data/local-files/?d=my/data/{n}%20a.jpg"}}
        | {"annotations": [{"result": [{"from_name": "state", "value": {"choices": [label]}}]}] * bool(label)}
        for n, label in enumerate(labels)
    ]
    yield "Label Studio JSON", images | {"project-1.json": json.dumps(tasks)}
    tags = [f'<image name="{n} a.jpg">{f"<tag label={c!r}/>" * bool(c)}</image>' for n, c in enumerate(labels)]
    yield "CVAT", images | {"annotations.xml": f"<annotations>{''.join(tags)}</annotations>"}
    numbers = {f"{n} a": label and n % 2 for n, label in enumerate(labels)}
    yield "FiftyOne", images | {"labels.json": json.dumps({"classes": ["cat", "dog"], "labels": numbers})}
    samples = [{"filepath": f"data/{n} a.jpg", "ground_truth": c and {"label": c}} for n, c in enumerate(labels)]
    yield "FiftyOne's own", images | {"samples.json": json.dumps({"samples": samples}), "metadata.json": "{}"}
    marks = "".join(f"{n} a.jpg, {int(c == 'cat')}, {int(c == 'dog')}\n" for n, c in enumerate(labels))
    yield "Roboflow", images | {"data/_classes.csv": f"filename, cat, dog\n{marks}"}
    yield "WebDataset", images | {f"data/{n} a.json": json.dumps({"label": c}) for n, c in enumerate(labels)}


@pytest.mark.parametrize(("tool", "files"), [*exports()], ids=lambda value: value if isinstance(value, str) else "")
def test_the_exports_of_labelling_tools(tmp_path, tool, files):
    (tmp_path / "own.zip").write_bytes(zipped(files))
    found = {entry.path: (entry.domain, entry.label) for entry in list_and_split(tmp_path / "own.zip").entries}
    assert found == {f"data/{n} a.jpg": ("own", ("cat", "dog")[n % 2]) for n in range(6)}


def test_roboflows_tables_give_its_split_and_an_image_has_one_class(tmp_path):
    source = folders(tmp_path, "{r}/{r}{c}{n}.jpg")
    for role in ROLES:
        names = paths_of(role + "{c}{n}.jpg")
        write(
            source / role / "_classes.csv", [{"filename": p, "cat": +("cat" in p), "dog": +("dog" in p)} for p in names]
        )
    assert reading(source) == ONE_SITE_SPLIT
    write(
        source / "train/_classes.csv",
        [{"filename": p, "cat": 1, "dog": +("dog" in p)} for p in paths_of("train{c}{n}.jpg")],
    )
    assert "train/_classes.csv" in refusal(source)


@pytest.mark.parametrize(
    ("pattern", "domains"),
    [("{r}-00000{n}", "own"), ("pets-{d}-{r}-000{n}", "pets-lab pets-ward"), ("{r}/000{n}", "own")],
)
def test_webdataset_shards_whose_keys_repeat(tmp_path, pattern, domains):
    shards = paths_of(pattern + ".tar", roles=ROLES)
    for shard in shards:
        with tarfile.open(touch(tmp_path / "own", [shard]) / shard, "w") as archive:
            for name, content in (("0.jpg", shard), ("0.cls", "3"), ("1.jpg", shard), ("1.cls", "7\n")):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content.encode()))
    assert reading(tmp_path / "own") == (domains, "3 7", [2 * len(shards) // 3] * 3)


def test_a_reading_is_remembered(fdg, tmp_path):
    make_dataset(tmp_path / "own", count=2, pattern="{label}/{domain}/{n}.png")
    first = fdg("augment", "own", "--layout", "class/domain", "--size", 16, "--levels", 0)
    again = fdg("augment", "own", "--levels", 0)
    assert again["classes"] == ["bar", "disc", "ring"] and again["fingerprint"] == first["fingerprint"]
    assert fdg("augment", "own", "--layout", "", "--levels", 0)["classes"] == ["ink", "neon", "sand"]


def test_several_sources_are_the_sites_of_one_dataset(fdg, shapes):
    whole = augment_dataset(shapes, size=16, levels=0)
    sites = fdg("augment", *(shapes / name for name in ("sand", "ink", "neon")), "--size", 16, "--levels", 0)
    assert (sites["dataset"], sites["fingerprint"]) == ("ink+neon+sand", whole["fingerprint"])
    assert augment_dataset("ink+neon+sand", levels=0)["fingerprint"] == whole["fingerprint"]
    assert "none may hold another" in fdg.fails("augment", shapes, shapes / "ink")


def test_sites_of_one_name_are_told_apart_by_the_folders_above(tmp_path):
    source = folders(tmp_path, "{d}/export/{c}/{n}.jpg")
    assert reading([source / "lab/export", source / "ward/export"]) == TWO_SITES


def test_a_table_without_a_header_loses_no_row(tmp_path):
    source = folders(tmp_path, "{c}{n}.jpg")
    (source / "a.csv").write_text("".join(f"{path};{path[:3]}\n" for path in paths_of("{c}{n}.jpg")))
    assert reading(source) == ("own", "cat dog", [2, 2, 0])


def test_one_unreadable_table_of_a_split_stops_the_reading(tmp_path):
    source = folders(tmp_path, "{r}{c}{n}.jpg")
    write(source / "train.csv", [{"path": path, "label": path[5:8]} for path in paths_of("train{c}{n}.jpg")])
    (source / "valid.csv").write_text("path,label\nvalidcat0.jpg,Käfer", "cp1252")
    assert "valid.csv is not UTF-8" in refusal(source)


def test_an_archive_that_changed_is_unpacked_again_though_it_kept_its_size_and_date(tmp_path):
    for classes in ("ab", "cd"):
        (tmp_path / "own.zip").write_bytes(zipped(paths_of("{c}/{n}.jpg", classes=classes)))
        os.utime(tmp_path / "own.zip", (1e9, 1e9))
        assert list_and_split(tmp_path / "own.zip").classes == tuple(classes)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "run_0/0.jpg 1"),
        ("annotations.json", '{"images": [{"file_name": "run_0/0.jpg"}]}'),
        ("clinic.csv", "patient,outcome\nrun_0,a\nrun_1,a\nrun_2,b\nrun_3,b"),
    ],
)
def test_labels_that_fdg_cannot_use_are_not_passed_over(tmp_path, name, text):
    source = touch(tmp_path / "own", [f"run_{n % 4}/{n}.jpg" for n in range(16)])
    (source / name).write_text(text)
    assert name in refusal(source) and hinted(source, "class")[1] == "run_0 run_1 run_2 run_3"


def test_masks_that_a_table_lists_are_left_out(tmp_path):
    paths = paths_of("{c}{n}.png") + paths_of("{c}{n}_mask.png")
    file = write(touch(tmp_path / "own", paths) / "own.csv", [{"path": path, "label": path[:3]} for path in paths])
    assert reading(file) == ("own", "cat dog", [2, 2, 0])


def test_the_preview_shows_a_plugins_view(fdg, shapes, tmp_path, monkeypatch):
    from fdgcli.report import preview

    sheets, draw = [], preview.picture_sheet
    monkeypatch.setattr(preview, "picture_sheet", lambda columns, rows: sheets.append(columns) or draw(columns, rows))
    code = "class Negative(View):\n    name = 'negative'\n    def compute(self, images, _): return 255 - images"
    (tmp_path / "mine.py").write_text(f"from fdgcli import View\n{code}")
    fdg("augment", shapes, "--size", 16, "--plugin", "mine.py", "--views", "negative", "--preview", "sheet.png")
    assert np.array_equal(sheets[0]["negative"], 255 - np.array(sheets[0]["original"]))
