"""Split lists in their usual folders and forms."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fdgcli import FdgError

from .listed import list_and_split, paths_of, reading, touch, zipped

NUMBERS = {"train": "01", "val": "2", "test": "3"}
LISTED = ("lab ward", "cat dog", [8, 4, 4])


def write_lists(root, name, line="{d}/{c}/{n}.jpg {label}", numbers=NUMBERS):
    for role, own in numbers.items():
        for domain in ("lab", "ward"):
            file = touch(root, [name.format(d=domain, r=role)]) / name.format(d=domain, r=role)
            lines = [
                line.format(d=domain, c=c, n=n, label=label) for label, c in enumerate(("cat", "dog")) for n in own
            ]
            file.write_text(file.read_text() + "\n".join(lines) + "\n")
    return root


@pytest.fixture
def source(tmp_path):
    return touch(tmp_path / "own", paths_of("{d}/{c}/{n}.jpg", count=4))


@pytest.mark.parametrize(
    "name",
    [
        *("image_list/{d}_{r}.txt", "../image_list/{d}_{r}.txt", "my lists/{d}-{r}.lst", "{r}_{d}.txt"),
        *("{d}/{r}.txt", "splits/{d}/{r}_list.txt", "{r}.txt", "meta/{r}_images.txt"),
    ],
)
def test_the_usual_places_and_names(source, name):
    assert reading(write_lists(source, name)) == LISTED


@pytest.mark.parametrize(
    "line", ["{c}/{n}.jpg", "{d}/{c}/{n}", "{d}/{c}/{n}.jpg {c}", "/far/{d}/{c}/{n}.jpg\t{label}.0"]
)
def test_the_usual_lines(source, line):
    assert reading(write_lists(source, "{d}_{r}.txt", line)) == LISTED


@pytest.mark.parametrize("name", ["{d}_{r}.txt", "splits/{d}_{r}.txt"])
@pytest.mark.parametrize("several", [True, False])
def test_lists_beside_archives(tmp_path, name, several):
    root = write_lists(tmp_path / "own", name)
    for domains in [["lab"], ["ward"]] if several else [["lab", "ward"]]:
        (root / f"{domains[0]}.zip").write_bytes(zipped(paths_of("{d}/{c}/{n}.jpg", domains, count=4)))
    assert reading(root if several else root / "lab.zip") == LISTED


@pytest.mark.parametrize(("test", "counts"), [("0123", [8, 4, 4]), ("012", [8, 4, 0]), ("2", [8, 4, 0])])
def test_a_test_list_that_repeats_the_others_yields_to_them(source, test, counts):
    assert reading(write_lists(source, "{d}_{r}.txt", numbers=NUMBERS | {"test": test}))[2] == counts


def test_a_test_list_that_holds_the_training_images_never_validates(source):
    with pytest.raises(FdgError, match="in two of the split lists"):
        list_and_split(write_lists(source, "{d}_{r}.txt", numbers={"train": "01", "test": "0123"}))


@pytest.mark.parametrize("pattern", ["{d}/{c}{n}.jpg", "{d}/images/{c}{n}.jpg"])
@pytest.mark.parametrize("name", ["{d}_{r}.txt", "{r}.txt"])
def test_lists_give_the_labels_where_no_folders_do(tmp_path, pattern, name):
    source = write_lists(touch(tmp_path / "own", paths_of(pattern, count=4)), name, pattern + " {label}")
    assert reading(source) == ("lab ward", "0 1", [8, 4, 4])


def test_a_missing_image_never_passes_for_its_namesake_in_another_domain(source, caplog):
    (write_lists(source, "{r}.txt") / "lab/cat/2.jpg").unlink()
    assert reading(source)[2] == [8, 3, 4] and "not in this copy, and are left out: lab/cat/2.jpg" in caplog.text


def test_other_lists_are_named_and_not_used(source, caplog):
    write_lists(source, "{r}.txt", "songs/{c}{n}.mp3 {label}")
    assert "random" in list_and_split(source).split and "Passed over what may be split lists" in caplog.text
    for role in NUMBERS:
        (source / f"{role}.txt").unlink()
    write_lists(write_lists(source, "fold1/{d}_{r}.txt"), "fold2/{d}_{r}.txt", numbers={"train": "0", "val": "123"})
    with pytest.raises(FdgError, match="fold2 hold different split lists"):
        list_and_split(source)
    assert reading(source, None, source / "fold2")[2] == [4, 12, 0]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    names=st.lists(st.text("a1 é,_", min_size=1, max_size=5), min_size=2, max_size=5, unique=True),
    prefix=st.sampled_from(["", "./", "/mnt/my data/", "D:\\data\\"]),
    label=st.sampled_from(["", " 0", "\t7", ",1", "; 12"]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
)
def test_any_list_gives_each_image_its_role(tmp_path, names, prefix, label, newline):
    shutil.rmtree(tmp_path / "own", ignore_errors=True)
    roles = {f"lab/cat/{name}.jpg": "tv"[n % 2] for n, name in enumerate(names)}
    source = touch(tmp_path / "own", roles)
    for role in ("train", "val"):
        lines = [prefix + path.replace("é", "e\u0301") + label for path in roles if roles[path] == role[0]]
        (source / f"lab_{role}.txt").write_bytes(newline.join(lines).encode())
    assert {entry.path: entry.role for entry in list_and_split(source).entries} == roles
