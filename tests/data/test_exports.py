"""What the labelling tools write besides one label for each image."""

import io
import json
import tarfile

import pytest

from fdgcli.data.sources.hints import Hints
from fdgcli.data.sources.listing import list_images

from .listed import reading, touch
from .test_readings import refusal
from .test_tables import table_of

COUNT = 12


@pytest.fixture
def export(tmp_path):
    def write(name, text, pattern="data/{n}.jpg"):
        source = touch(tmp_path / "own", [pattern.format(n=n) for n in range(COUNT)])
        (source / name).write_text(text if isinstance(text, str) else json.dumps(text))
        return source

    return write


def by_number(source, field="label"):
    entries = list_images(source).entries
    return {int("".join(filter(str.isdigit, entry.path))): getattr(entry, field) for entry in entries}


def cycle(*values):
    return {n: values[n % len(values)] for n in range(COUNT)}


@pytest.mark.parametrize("classes", [("W", "Y", "Z"), ("target", "clutter"), ("label", "split", "domain", "patient")])
def test_each_of_roboflows_columns_is_a_class(export, classes):
    rows = [f"{n}.jpg, {', '.join(str(+(own == name)) for name in classes)}" for n, own in cycle(*classes).items()]
    assert by_number(export("data/_classes.csv", "\n".join([f"filename, {', '.join(classes)}", *rows]))) == cycle(
        *classes
    )


def test_a_column_that_was_added_to_roboflows_table_is_no_class(export):
    rows = [f"{n % 2}.0,{n}.jpg,{1 - n % 2}.0,{'ab'[n // 6]}" for n in range(COUNT)]
    source = export("data/_classes.csv", "\n".join(["Y,filename,N,domain", *rows]))
    assert reading(source)[:2] == ("a b", "N Y")
    rows[3] = rows[3].replace("1.0", "n/a")
    source = export("data/_classes.csv", "\n".join(["Y,filename,N,domain", *rows]))
    assert "line 5: the class Y is marked with 'n/a'" in refusal(source)


@pytest.mark.parametrize("question", ["choice", "state", "label"])
@pytest.mark.parametrize("field", ["label", "class"])
def test_an_annotators_answer_beats_the_imported_label(export, field, question):
    answers = {0: "dog", 1: "dog", 2: "cat", 3: "cat"}
    tasks = [
        {"data": {"image": f"/data/local-files/?d=data/{n}.jpg", field: label}, "annotations": []}
        for n, label in cycle("cat", "dog").items()
    ]
    for n, answer in answers.items():
        tasks[n]["annotations"].append({"result": [{"from_name": question, "value": {"choices": [answer]}}]})
    assert by_number(export("project.json", tasks)) == cycle("cat", "dog") | answers


def studio_csv(export, field, question, answered):
    """Every imported label is wrong. The columns are in the order of their names, as Label Studio has them."""
    rows = [
        {"annotation_id": n + 1 if n < answered else "", "image": f"data/{n}.jpg", field: ("dog", "cat")[n % 2]}
        | {question: label if n < answered else ""}
        for n, label in cycle("cat", "dog").items()
    ]
    return export("project.csv", table_of([dict(sorted(row.items())) for row in rows], "csv").decode())


@pytest.mark.parametrize(
    ("field", "question", "answered"),
    [("label", "choice", COUNT), ("label", "Choice", 4), ("label", "state", 4), ("class", "label", 4)],
)
def test_an_annotators_answer_beats_the_imported_label_in_a_csv_file(export, field, question, answered):
    expected = {n: ("cat", "dog")[(n + (n >= answered)) % 2] for n in range(COUNT)}
    assert by_number(studio_csv(export, field, question, answered)) == expected


def test_a_csv_file_that_does_not_show_which_column_is_the_answer_is_refused(export):
    source = studio_csv(export, "label", "state", COUNT)
    assert "--columns label=state" in refusal(source)
    entries = list_images(source, hints=Hints.parse(columns="label=state")).entries
    assert {entry.path: entry.label for entry in entries}["data/0.jpg"] == "cat"


def test_roboflows_marks_may_be_exponents_and_no_other_form_loses_a_class(export):
    def table(no, yes):
        return export(
            "data/_classes.csv",
            "filename,a,b,c\n"
            + "".join(
                f"{n}.jpg,{+(own == 'a')},{+(own == 'b')},{yes if own == 'c' else no}\n"
                for n, own in cycle(*"abc").items()
            ),
        )

    assert by_number(table("0.00E+00", "1.00E+00")) == cycle(*"abc")
    assert "the class c is marked with 'no'" in refusal(table("no", "yes"))


def test_a_webdataset_key_ends_at_its_first_dot(export):
    for n, label in cycle("cat", "dog").items():
        source = export(f"data/{n}.output.cls", label, "data/{n}.input.jpg")
    assert by_number(source) == cycle("cat", "dog")


def test_another_field_with_an_answers_values_labels_nothing(export):
    tasks = [{"data": {"image": f"data/{n}.jpg", "flash": "yes"}, "annotations": []} for n in range(COUNT)]
    for n, answer in enumerate(["yes", "no"] * 3):
        tasks[n]["annotations"].append({"result": [{"from_name": "defect", "value": {"choices": [answer]}}]})
    assert by_number(export("project.json", tasks)) == dict(enumerate(["yes", "no"] * 3))


def test_label_studios_renamed_uploads_find_their_originals(export):
    rows = [f"{n},{label},/data/upload/1/{n:08x}-Joes_leaf_{n}.jpg" for n, label in cycle("cat", "dog").items()]
    source = export("project.csv", "\n".join(["annotation_id,choice,image", *rows]), "data/Joe's leaf ({n}).jpg")
    assert by_number(source) == cycle("cat", "dog")


def fiftyone(tags, field):
    labels = cycle("cat", "dog").items()
    return {"samples": [{"filepath": f"data/{n}.jpg", "tags": tags(n), "ground_truth": field(c)} for n, c in labels]}


def test_fiftyones_split_stands_among_other_tags(export):
    splits = cycle("train", "validation", "test")
    samples = fiftyone(lambda n: ["blurry"] * (n % 5 == 0) + [splits[n]], lambda label: {"label": label})
    assert by_number(export("samples.json", samples), "role") == cycle("t", "v", "x")


def test_fiftyones_classifications_are_one_label_or_are_refused(export):
    one = fiftyone(lambda _: [], lambda label: {"classifications": [{"label": label}]})
    assert by_number(export("samples.json", one)) == cycle("cat", "dog")
    two = fiftyone(lambda _: [], lambda label: {"classifications": [{"label": label}, {"label": "pet"}]})
    assert "['cat', 'pet']" in refusal(export("samples.json", two))


def test_cvats_only_tag_may_hold_the_class_as_an_attribute(export):
    tag = '<image name="{}.jpg"><tag label="surface"><attribute name="state">{}</attribute></tag></image>'
    images = "".join(tag.format(*pair) for pair in cycle("dry", "wet").items())
    assert by_number(export("annotations.xml", f"<annotations>{images}</annotations>")) == cycle("dry", "wet")


def test_cvats_tasks_without_a_subset_train(tmp_path):
    subsets, labels = cycle("default", "Validation", "Test"), cycle("cat", "dog")
    source = touch(tmp_path / "own", [f"images/{subsets[n]}/{n}.jpg" for n in range(COUNT)])
    images = [f'<image name="{n}.jpg" subset="{subsets[n]}"><tag label="{labels[n]}"/></image>' for n in range(COUNT)]
    (source / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")
    assert reading(source) == ("own", "cat dog", [4, 4, 4])


@pytest.mark.parametrize(
    ("pattern", "domains"),
    [("{n}", "own"), ("shard_{n}", "shard"), ("train-{n}", "own"), ("strain{n}", "strain0 strain1")],
)
def test_webdatasets_shards_may_have_one_digit(tmp_path, pattern, domains):
    (source := tmp_path / "own").mkdir()
    for shard in range(2):
        with tarfile.open(source / f"{pattern.format(n=shard)}.tar", "w") as archive:
            for n, label in cycle("3", "7").items():
                for name, content in ((f"{n}.jpg", f"{shard}{n}"), (f"{n}.cls", label)):
                    (member := tarfile.TarInfo(name)).size = len(content)
                    archive.addfile(member, io.BytesIO(content.encode()))
    assert reading(source)[:2] == (domains, "3 7")


def labelled(export, *labels):
    return export("table.csv", "\n".join(["path,label", *(f'data/{n}.jpg,"{c}"' for n, c in cycle(*labels).items())]))


@pytest.mark.parametrize("sign", [" ", ",", ", ", ";", "|", "+", " & ", "/"])
def test_several_labels_in_a_cell_are_refused_by_name(export, sign):
    labels = ("scab", "rust", "rot", f"scab{sign}rust")
    source = labelled(export, *labels)
    assert "several labels, such as" in refusal(source)
    assert f"'scab{sign}rust'" in refusal(source)
    joined = [label.replace(sign, "_") for label in labels]
    assert by_number(labelled(export, *joined)) == cycle(*joined)


@pytest.mark.parametrize("labels", [("mirror", "car mirror", "black/white"), ("dog", "hot dog", "tench, Tinca tinca")])
def test_a_name_of_several_words_is_one_label(export, labels):
    assert by_number(labelled(export, *labels)) == cycle(*labels)
