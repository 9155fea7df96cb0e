"""CSV, JSON Lines and parquet tables, as spreadsheets, Kaggle and the Hugging Face Hub have them."""

import csv
import io
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fdgcli import FdgError
from fdgcli.data.sources.find import Source
from fdgcli.data.sources.listing import list_images
from fdgcli.evaluate.image_files import ImageFiles
from fdgcli.report.text import to_csv

from ..benchmark_files import parquet_of
from .listed import paths_of, reading, touch, zipped

ROLES = ("train", "validation", "test")
SPLIT = ("lab ward", "cat dog", [8, 8, 8])


def table_of(rows, ending, **dialect):
    if ending == "parquet":
        return parquet_of(rows)
    if ending == "jsonl":
        return "\n".join(map(json.dumps, rows)).encode()
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return out.getvalue().encode()


def write(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(table_of(rows, file.suffix[1:]))
    return file


def facts(path):
    return {"label": re.search("cat|dog", path)[0], "domain": re.search("lab|ward", path)[0]}


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("place", "pattern", "columns"),
    [
        ("{r}", "{d}{c}{n}.jpg", ["label", "domain"]),
        ("data/{r}", "{d}/{c}{n}.jpg", ["label"]),
        ("{d}/{r}", "images/{c}{n}.jpg", ["label"]),
        (".", "{r}/{d}/batch{n}/{c}.jpg", ["label"]),
    ],
)
def test_metadata_files_give_the_labels_and_their_folders_the_rest(tmp_path, ending, place, pattern, columns):
    root, tables = tmp_path / "own", {}
    for path in paths_of(f"{place}|{pattern}", roles=ROLES):
        folder, name = path.split("|")
        touch(root / folder, [name])
        tables.setdefault(folder, []).append({"file_name": name} | {key: facts(path)[key] for key in columns})
    for folder, rows in tables.items():
        write(root / folder / f"metadata.{ending}", rows)
    assert reading(root) == SPLIT


@pytest.mark.parametrize("labels", [None, {"cat": "cat", "dog": "dog"}, {"cat": 1, "dog": 0}])
def test_metadata_that_agrees_with_the_folders_or_has_no_labels_changes_nothing(tmp_path, labels):
    root = touch(tmp_path / "own", paths := paths_of("{d}/{c}/{n}.jpg"))
    before = list_images(root)
    rows = [{"file_name": p} | ({"label": labels[facts(p)["label"]]} if labels else {"text": "A pet"}) for p in paths]
    write(root / "metadata.csv", rows)
    assert list_images(root) == before


def test_a_label_that_corrects_its_folder_wins_and_makes_no_domains(tmp_path):
    root = touch(tmp_path / "own", paths := paths_of("{c}/{n}.jpg"))
    write(root / "metadata.csv", [{"file_name": p, "label": "cat" if p == "dog/0.jpg" else p[:3]} for p in paths])
    found = {entry.path: (entry.domain, entry.label) for entry in list_images(root).entries}
    assert (found["dog/0.jpg"], found["dog/1.jpg"]) == (("own", "cat"), ("own", "dog"))


@pytest.mark.parametrize(
    ("label", "message"),
    [("1E+00", "only in spelling"), ("#DIV/0!", "line 4"), ("NaN", "line 4"), ("NA", "line 4"), ("1\0", "line 4")],
)
def test_a_label_that_a_spreadsheet_spoilt_is_refused(tmp_path, label, message):
    touch(tmp_path, [f"{n}.jpg" for n in range(3)])
    file = write(tmp_path / "a.csv", [{"path": f"{n}.jpg", "label": c} for n, c in enumerate([0, 1, label])])
    with pytest.raises(FdgError, match=message):
        list_images(file)


def test_a_kaggle_zip_with_ids_for_paths_and_unlabelled_test_rows(tmp_path, caplog):
    rows = [{"id": f"{n:03}", "hospital": "a", "target": n % 2} for n in range(4)]
    files = {f"{part}_images/{row['id']}.png": b"" for row in rows for part in ("train", "test")}
    files |= {"train.csv": table_of(rows, "csv"), "sample_submission.csv": table_of(rows, "csv"), "test.csv": "id\n000"}
    (tmp_path / "own.zip").write_bytes(zipped(files))
    assert reading(tmp_path / "own.zip") == ("own", "0 1", [2, 2, 0])
    assert "4 images are in no table" in caplog.text


def test_a_csv_without_domains_is_one_domain(tmp_path):
    touch(tmp_path, paths := paths_of("set/{d}/{c}/{n}.jpg"))
    file = write(tmp_path / "labels.csv", [{"Image Path": path, "Class": facts(path)["label"]} for path in paths])
    assert reading(file) == ("labels", "cat dog", [6, 2, 0])
    assert ImageFiles.of(file, 8, ["cat", "dog"]).domain_names == ("labels",)


@pytest.mark.parametrize(
    ("labels", "classes"), [("0 1.0 1 2.00", "0 1 2"), ("0.0 1.0 1.0 1.0", "0.0 1.0"), ("-1 1 1.5 10", "-1 1 1.5 10")]
)
def test_numeric_labels(tmp_path, labels, classes):
    touch(tmp_path, [f"{n}.jpg" for n in range(4)])
    rows = [{"path": f"{n}.jpg", "label": label} for n, label in enumerate(labels.split())]
    assert reading(write(tmp_path / "own.csv", rows))[1] == classes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'path,label\n0.jpg,"cat\n1.jpg,dog\n', "line 2: a quote is left open"),
        ("a.csv", 'path,label,note\n0.jpg,cat,"big\n1.jpg,dog,small\n', "line 2: a quote is left open"),
        ("a.csv", 'path,label,note\n0.jpg,cat,"5\n1.jpg,dog,7"\n2.jpg,dog,\n', "line 2: a quote is left open"),
        ("a.csv", 'path,label\n0.jpg,"' + "x" * 200_000, "line 2: a quote is left open"),
        ("a.csv", "path,class,category\n0.jpg,cat,pet\n", "(?s)--columns label=class .*--columns label=category"),
        ("a.csv", "path,label,split\n0.jpg,cat,7\n", "line 2: Unknown split '7'"),
        ("a.csv", "path,label\nelsewhere/9.jpg,cat\n", "names elsewhere/9.jpg, which is not in"),
        ("a.jsonl", '{"file_name": "0.jpg", "label": "cat"}\n{"file_name": "1.j', "line 2: expected one whole JSON"),
        ("a.jsonl", '{"file_name": "0.jpg", "label": ["cat", "dog"]}', "line 1: expected one name or number"),
        ("a.jsonl", '{"file_name": "0.jpg", "label": NaN}', "No image of .* has a label"),
    ],
    ids=lambda value: value[:40],
)
def test_a_wrong_table_names_the_cause(tmp_path, name, content, message):
    (touch(tmp_path, ["0.jpg", "1.jpg", "2.jpg"]) / name).write_text(content)
    with pytest.raises(FdgError, match=message):
        list_images(tmp_path / name)


def test_a_table_too_large_gets_a_short_message(tmp_path, monkeypatch):
    def run_out(*_):
        raise MemoryError

    file = write(tmp_path / "own.csv", [{"path": "0.jpg", "label": "cat"}])
    monkeypatch.setattr("fdgcli.data.sources.facts.Facts.add", run_out)
    with pytest.raises(FdgError, match="too little memory"):
        list_images(file)
    with file.open("ab") as grown:
        grown.truncate(10**9 + 1)
    with pytest.raises(FdgError, match="limit of 1 GB"):
        list_images(file)


NAMES = st.text("abÄ日,;\t|\"' ", min_size=1, max_size=5).filter(lambda name: name == name.strip())
NOTES = st.text('ab,;" \n', max_size=8)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    cells=st.lists(st.tuples(NAMES, NAMES, NOTES), min_size=1, max_size=4),
    order=st.permutations(["path", "label", "domain", "note"]),
    ending=st.sampled_from(["csv", "jsonl", "parquet"]),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_table_gives_back_what_was_written(tmp_path, cells, order, ending, delimiter, quoting):
    rows = [{"path": f"{n}.jpg", "label": c, "domain": d, "note": note} for n, (c, d, note) in enumerate(cells)]
    file = touch(tmp_path / "own", [row["path"] for row in rows]) / f"table.{ending}"
    ordered = [{key: row[key] for key in order} for row in rows]
    file.write_bytes(table_of(ordered, ending, delimiter=delimiter, quoting=quoting))
    assert Source(file).read().entries == [(row["domain"], row["label"], row["path"], "", "") for row in rows]


@pytest.mark.parametrize("encoded", [True, False])
@pytest.mark.parametrize(
    "pattern", ["data/{r}-00000-of-00001", "{r}", "default/{r}/0000", "{d}/{r}-00000-of-00001", "data/{d}_{r}"]
)
def test_parquet_files_give_their_rows_roles_and_domains(tmp_path, pattern, encoded):
    root, tables = touch(tmp_path / "own", ["README.md", "assets/teaser.png"]), {}
    for path in paths_of(pattern + "|pictures/{r}{d}{c}{n}.jpg", roles=ROLES):
        name, picture = path.split("|")
        image = {"bytes": picture.encode() if encoded else None, "path": picture}
        touch(root, [] if encoded else [picture])
        columns = {"label": facts(path)["label"]} if "{d}" in pattern and encoded else facts(path)
        tables.setdefault(name, []).append({"image": image} | columns)
    for name, rows in tables.items():
        write(root / f"{name}.parquet", rows)
    assert reading(root) == SPLIT
    assert all(("test" in entry.path) == (entry.role == "x") for entry in list_images(root).entries)


def test_numbered_parquet_files_are_one_domain_and_a_test_file_may_lack_labels(tmp_path):
    for name in ("train-0", "train-1", "test-0"):
        rows = [{"image": b"x"} | ({"label": label} if "train" in name else {}) for label in ("cat", "dog")]
        write(tmp_path / f"own/{name}.parquet", rows)
    assert reading(tmp_path / "own") == ("own", "cat dog", [2, 2, 0])


def test_parquets_label_beats_its_folder_and_unlabelled_test_rows_are_left_out(tmp_path, caplog):
    for part, labels in (("train", [0, 0, 1, 1]), ("test", [-1, 1])):
        rows = [
            {"image": {"bytes": b"x", "path": None}, "image_path": f"images/{part}{n}.jpg", "label": label}
            for n, label in enumerate(labels)
        ]
        (touch(tmp_path / "own", ["README.md"]) / f"{part}.parquet").write_bytes(parquet_of(rows, ["cat", "dog"]))
    assert (
        reading(tmp_path / "own") == ("own", "cat dog", [2, 2, 1])
        and "1 rows of test.parquet have no label" in caplog.text
    )
    assert [entry.label for entry in list_images(tmp_path / "own/test.parquet").entries] == ["dog"]


def test_a_comma_in_a_columns_name_does_not_hide_the_separator(tmp_path):
    (touch(tmp_path, ["0.jpg"]) / "a.csv").write_text("width, in mm, outer;path;label\n1,5;0.jpg;cat\n")
    assert list_images(tmp_path / "a.csv").classes == ("cat",)


def test_what_fdg_writes_is_read_back(tmp_path):
    rows = [("two\nlines.png", "+ve"), ("=sum.png", "-ve"), ('it\'s, "so".png', "@home")]
    (touch(tmp_path, dict(rows)) / "a.csv").write_text(to_csv([("path", "label"), *rows]))
    assert [(entry.path, entry.label) for entry in Source(tmp_path / "a.csv").read().entries] == rows


@pytest.mark.parametrize("place", [".", "march", "Downloads/new"])
@pytest.mark.parametrize("old", [["old"], ["old/lab", "old/ward"]])
def test_a_table_that_is_partly_filled_in_is_one_more_site(tmp_path, place, old):
    touch(tmp_path, paths_of("old/{d}/{c}/{n}.jpg") + [f"march/{n}.jpg" for n in range(6)])
    labels = {f"march/{n}.jpg": label for n, label in enumerate(["cat", "", "dog", "fox", ""])}
    file = write(tmp_path / place / "labels.csv", [{"path": path, "label": label} for path, label in labels.items()])
    listing = list_images([*(tmp_path / name for name in old), file])
    added = {(listing.root / e.path).resolve(): e.label for e in listing.entries if e.domain == "labels"}
    assert listing.domains == ("lab", "labels", "ward")
    assert added == {tmp_path / path: label for path, label in labels.items() if label}


def test_a_folder_that_holds_its_partly_filled_table_is_one_more_site(tmp_path):
    touch(tmp_path, paths_of("old/{d}/{c}/{n}.jpg") + [f"march/{n}.jpg" for n in range(6)])
    write(
        tmp_path / "march/labels.csv",
        [{"path": f"march/{n}.jpg", "label": c} for n, c in enumerate(["cat", "", "dog"])],
    )
    entries = list_images([tmp_path / "old", tmp_path / "march"]).entries
    assert [(e.path, e.label) for e in entries if e.domain == "march"] == [
        ("march/0.jpg", "cat"),
        ("march/2.jpg", "dog"),
    ]


@pytest.mark.parametrize("prefix", ["own/", "{root}/own/"])
@pytest.mark.parametrize("pattern", ["{d}/{c}/{n}.jpg", "{d}/{r}/{c}/{n}.jpg", "{c}/{n}.jpg"])
def test_a_corrected_review_table_is_its_source_with_the_corrections(tmp_path, pattern, prefix):
    paths = paths_of(pattern, count=6, roles=ROLES)
    before = list_images(touch(tmp_path / "own", paths)).entries
    expected = [before[0]._replace(label="dog"), *before[1:]]
    reason = "the same picture as dog/1.jpg, under two classes"
    rows = [
        {"path": prefix.format(root=tmp_path) + e.path, "label": e.label, "suggested": "cat", "reason": reason}
        for e in expected
    ]
    found = list_images(write(tmp_path / "own.csv", rows)).entries
    assert {e._replace(path=e.path.removeprefix("own/")) for e in found} == set(expected)
