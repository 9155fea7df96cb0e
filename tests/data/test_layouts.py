"""Every layout of the six benchmarks, and users' own folders, CSV files and split lists."""

import io
import json
import shutil
import tarfile
import zipfile
from collections import Counter

import pytest

from fdgcli import FdgError
from fdgcli.data.splits import domainbed_held_out

from ..benchmark_files import PACS_CLASSES, PACS_DOMAINS, pacs_lists, parquet_of
from ..support import SHARED, make_dataset, needs_shared
from .listed import list_and_split

VLCS_CLASSES = ("bird", "car", "chair", "dog", "person")


def roles(listing):
    return Counter(entry.role for entry in listing.entries)


def pacs(root):
    return make_dataset(root, PACS_DOMAINS, PACS_CLASSES, count=3, pattern="{domain}/{label}/pic_{n}.jpg")


def write_lists(folder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in pacs_lists(**options).items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize(
    ("images", "lists"), [("PACS", "PACS"), ("kfold", "pacs_label"), ("pacs/images", "pacs/splits")]
)
@pytest.mark.parametrize("given", ["folder", "parent", "zip", "gztar"])
def test_pacs(tmp_path, images, lists, given):
    source = pacs(tmp_path / "copy" / images)
    write_lists(tmp_path / "copy" / lists)
    if given != "folder":
        source = tmp_path / ("copy" if given == "parent" else shutil.make_archive("packed", given, "copy"))
    listing = list_and_split(source, "pacs")
    assert (listing.domains, listing.classes, listing.split) == (PACS_DOMAINS, PACS_CLASSES, "the official lists")
    assert {entry.path[-9:] for entry in listing.entries if entry.role == "v"} == {"pic_2.jpg"}
    assert roles(listing) == {"t": 56, "v": 28}


def test_pacs_without_lists_says_so(tmp_path, caplog):
    assert "random 67/33" in list_and_split(pacs(tmp_path / "PACS"), "pacs").split
    assert "lacks the official split lists" in caplog.text and "art_painting has 21 images, not 2,048" in caplog.text


@needs_shared("pacs-splits")
def test_the_official_lists_give_the_published_counts(tmp_path):
    for file in (SHARED / "pacs-splits").iterdir():
        for line in file.read_text().splitlines():
            path = tmp_path / "PACS" / line.rpartition(" ")[0]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
    counts = Counter((e.domain, e.role) for e in list_and_split(tmp_path, "pacs", SHARED / "pacs-splits").entries)
    assert [counts[domain, role] for domain in PACS_DOMAINS for role in "tv"] == [
        1840,
        208,
        2107,
        237,
        1499,
        171,
        3531,
        398,
    ]


def test_classic_vlcs_counts_no_image_twice(tmp_path):
    for part, count in (("full", 3), ("train", 2), ("crossval", 1), ("test", 2)):
        pattern = f"{{domain}}/{part}/{{label}}/{part}_{{n}}.jpg"
        make_dataset(tmp_path / "VLCS", ("CALTECH", "LABELME", "PASCAL", "SUN"), "01234", count, pattern=pattern)
    listing = list_and_split(tmp_path, "vlcs")
    assert listing.classes == VLCS_CLASSES and roles(listing) == {"t": 60, "v": 40}
    assert {entry.path.split("/")[1] for entry in listing.entries if entry.role == "t"} == {"full"}


def test_domainbeds_vlcs_keeps_its_order(tmp_path):
    make_dataset(tmp_path / "VLCS", ("Caltech101", "LabelMe", "SUN09", "VOC2007"), VLCS_CLASSES, 2)
    listing = list_and_split(tmp_path / "VLCS", "vlcs")
    assert listing.domains == ("caltech", "labelme", "sun", "pascal")
    assert [entry.path for entry in listing.entries] == sorted(entry.path for entry in listing.entries)


@pytest.mark.parametrize(
    ("folder", "real"),
    [("OfficeHomeDataset_10072016", "Real World"), ("office_home", "RealWorld"), ("OfficeHome", "Real_World")],
)
def test_office_home(tmp_path, folder, real):
    make_dataset(tmp_path / folder, ("Art", "Clipart", "Product", real), ("Table", "TV"), 10)
    listing = list_and_split(tmp_path, "office-home")
    assert (listing.domains[-1], listing.classes, roles(listing)) == ("real_world", ("TV", "Table"), {"t": 72, "v": 8})


@pytest.mark.parametrize(
    ("name", "folder", "domains"),
    [
        ("office-home", "office_home_dg", ("art", "clipart", "product", "real_world")),
        ("digits-dg", "digits_dg", ("mnist", "mnist_m", "svhn", "syn")),
        (None, "", ("lab", "ward")),
    ],
)
def test_train_and_val_levels(tmp_path, name, folder, domains):
    for part, count in (("train", 4), ("val", 1)):
        make_dataset(tmp_path / "data" / folder, domains, "01", count, pattern=f"{{domain}}/{part}/{{label}}/{{n}}.png")
    listing = list_and_split(tmp_path / "data", name)
    assert (listing.domains, listing.classes) == (domains, ("0", "1"))
    assert all(entry.role == entry.path.split("/")[1][0] for entry in listing.entries)


def test_a_split_level_above_the_domains_and_a_class_called_train(tmp_path):
    for part in ("Train", "Val"):
        make_dataset(tmp_path / "above" / part, ("lab", "ward"), ("bus", "train"), 2)
    listing = list_and_split(tmp_path / "above")
    assert (listing.domains, listing.classes, roles(listing)) == (("lab", "ward"), ("bus", "train"), {"t": 8, "v": 8})
    assert list_and_split(make_dataset(tmp_path / "flat", classes=("bus", "train"), count=2)).classes == (
        "bus",
        "train",
    )


def test_terra_incognita_as_folders_and_as_published(tmp_path):
    locations = ("location_100", "location_38", "location_43", "location_46")
    make_dataset(tmp_path / "sorted" / "terra_incognita", locations, ("bird", "cat"), 2)
    assert list_and_split(tmp_path / "sorted", "terra-incognita").domains == locations

    make_dataset(tmp_path / "photos", "a", "b", 4, pattern="eccv_18_all_images_sm/{n}.jpg")
    (tmp_path / "notes" / "eccv_18_annotation_files").mkdir(parents=True)
    for name, seen in (("train", [(0, 38, 1), (0, 38, 2), (1, 38, 3)]), ("cis_test", [(2, 46, 1), (3, 7, 1)])):
        content = {
            "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "car"}],
            "images": [{"id": f"i{n}", "file_name": f"{n}.jpg", "location": place} for n, place, _ in seen],
            "annotations": [{"image_id": f"i{n}", "category_id": species} for n, _, species in seen],
        }
        (tmp_path / "notes" / "eccv_18_annotation_files" / f"{name}_annotations.json").write_text(json.dumps(content))
    for name in ("photos", "notes"):
        shutil.make_archive(f"raw/{name}", "gztar", name)
    found = [entry[:3] for entry in list_and_split(tmp_path / "raw", "terra-incognita").entries]
    assert found == [("location_38", "cat", "0.jpg"), ("location_38", "dog", "0.jpg"), ("location_46", "cat", "2.jpg")]


@pytest.mark.parametrize("place", ["", "splits", "parquet"])
def test_domainnet(tmp_path, place):
    domains = ("clipart", "infograph", "painting", "quickdraw", "real", "sketch")
    root = make_dataset(tmp_path / "domainnet", domains, ("zebra", "The Eiffel Tower"), 3)
    (root / place).mkdir(exist_ok=True)
    for n, part in enumerate(("train", "test")):  # Each third image is a duplicate that no list names.
        paths = {d: [f"{d}/{label}/{n:03}.png" for label in ("zebra", "The Eiffel Tower")] for d in domains}
        if place == "parquet":
            rows = [
                {
                    "image": {"bytes": (root / path).read_bytes(), "path": None},
                    "label": label,
                    "domain": number,
                    "image_path": path,
                }
                for number, own in enumerate(paths.values())
                for label, path in enumerate(own)
            ]
            (root / place / f"{part}-00000-of-00001.parquet").write_bytes(parquet_of(rows))
        for domain, own in () if place == "parquet" else paths.items():
            (root / place / f"{domain}_{part}.txt").write_text(
                "".join(f"{path} {label}\n" for label, path in enumerate(own))
            )
    listing = list_and_split(root / place if place == "parquet" else root, "domainnet")
    assert (listing.domains, listing.classes) == (domains, ("The Eiffel Tower", "zebra"))
    assert Counter((entry.path[-7:], entry.role) for entry in listing.entries) == {
        ("000.png", "t"): 12,
        ("001.png", "v"): 12,
    }


def test_parquet_keeps_the_bytes_and_names_the_classes(tmp_path):
    rows = [
        {"image": {"bytes": bytes([n, label]), "path": "same.jpg"}, "domain": domain, "label": label}
        for domain in ("Art", "Real World")
        for label in (0, 1)
        for n in range(2)
    ]
    (tmp_path / "home.parquet").write_bytes(parquet_of(rows, classes=["TV", "Table"]))
    listing = list_and_split(tmp_path / "home.parquet", "office-home")
    found = Counter((entry.label, (listing.root / entry.path).read_bytes()) for entry in listing.entries)
    assert found == {(name, bytes([n, label])): 2 for label, name in enumerate(["TV", "Table"]) for n in range(2)}


def tar_of(*members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = (tarfile.SYMTYPE, link) if link else (tarfile.REGTYPE, "")
            archive.addfile(member)
    return out.getvalue()


def zip_of(*names):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name in names:
            archive.writestr(name, b"x")
    return out.getvalue()


ROW = {"image": {"bytes": b"x", "path": "a.png"}, "domain": "a", "label": 0}
BAD_ARCHIVES = {
    "up.zip": (zip_of("a/b/c.png", "../escaped.png"), "outside its folder"),
    "up.tar": (tar_of(("a/b/c.png", None), ("../escaped.png", None)), "outside its folder"),
    "link.tar": (tar_of(("a/b", "../../..")), "outside its folder"),
    "up.parquet": (parquet_of([ROW | {"domain": ".."}]), "outside its folder"),
    "cut.zip": (zip_of("a/b/c.png")[:-30], "not a whole"),
    "cut.tar": (tar_of(("a/b/c.png", None), ("a/b/d.png", None))[:512], "cut short"),
    "cut.parquet": (parquet_of([ROW])[:-9], "cut short"),
    "page.zip": (b"<html>Quota exceeded</html>", "not a whole"),
}


@pytest.mark.parametrize("name", BAD_ARCHIVES)
def test_a_bad_archive_leaves_nothing_half_built(tmp_path, name):
    content, message = BAD_ARCHIVES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FdgError, match=message):
        list_and_split(tmp_path / name)
    assert not list(tmp_path.rglob("*.png"))


def test_a_zip_of_ones_own_folder(shapes, tmp_path):
    archive = tmp_path / shutil.make_archive("own", "zip", tmp_path, "shapes")
    assert list_and_split(archive).entries == list_and_split(shapes).entries


def test_classes_that_do_not_match_are_reported(shapes, caplog):
    shutil.rmtree(shapes / "ink" / "ring")
    list_and_split(shapes)
    assert "ink has no images of ring" in caplog.text
    (shapes / "ink" / "bar").rename(shapes / "ink" / "Bar")
    with pytest.raises(FdgError, match="'Bar' and 'bar' differ only in spelling"):
        list_and_split(shapes)
    for number, folder in enumerate(sorted((shapes / "ink").iterdir())):
        folder.rename(folder.with_name(str(number)))
    with pytest.raises(FdgError, match="ink has no class in common"):
        list_and_split(shapes)


CSV = "path,label,domain,split\nink/bar/000.png,bär,ink,train\nink/bar/001.png,bär,ink,val\n"
CSV_FORMS = {
    "clean": CSV,
    "semicolons": CSV.replace(",", ";"),
    "tabs": CSV.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old Mac": CSV.replace("\n", "\r"),
    "empty rows": "\n" + CSV.replace("\n", "\n,,,\n\n"),
    "header case": CSV.replace("path,label,domain,split", "Path, LABEL ,Domain,Split"),
    "title and hint": "sep=;\nMy images;;;\n" + CSV.replace(",", ";"),
    "Windows paths": CSV.replace("ink/bar/", ".\\ink\\bar\\"),
    "quotes and more columns": CSV.replace("bär", '"bär"').replace("\n", ',"a, b",\n'),
    "split names": CSV.replace("train", "Train").replace("val", "Validation"),
}


@pytest.mark.parametrize("form", CSV_FORMS)
def test_a_csv_reads_the_same_however_it_is_saved(shapes, form):
    (shapes / "index.csv").write_bytes(CSV_FORMS[form].encode())
    expected = [("ink", "bär", "ink/bar/000.png", "t"), ("ink", "bär", "ink/bar/001.png", "v")]
    assert [entry[:4] for entry in list_and_split(shapes / "index.csv").entries] == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.encode("cp1252"), "not UTF-8"),
        (CSV.replace("label", "kind").encode(), "path, kind, domain, split. Say which holds the labels"),
        (CSV.replace(",val", ",vall").encode(), "line 3: Unknown split 'vall'"),
        (CSV.replace("bär,ink,val", "n/a,ink,val").encode(), "line 3: the label n/a stands for none"),
        (CSV.replace("001", "000").encode(), "line 3: .* listed twice"),
        (CSV.replace("bär", "a,b").encode(), "line 2: more cells"),
    ],
)
def test_a_wrong_csv_names_the_cause(shapes, content, message):
    (shapes / "index.csv").write_bytes(content)
    with pytest.raises(FdgError, match=message):
        list_and_split(shapes / "index.csv")


def test_training_from_a_csv_with_absolute_paths(fdg, shapes, tmp_path):
    lines = [f"{path},{path.parent.name},{path.parent.parent.name}" for path in shapes.rglob("*.png")]
    (tmp_path / "mine.csv").write_text("\n".join(["path,label,domain", *lines]))
    assert fdg("augment", "mine.csv", "--size", 32)["images"] == 90
    assert fdg.train("mine", "--epochs", 1)["counts"]["target"] == {"sand": 30}


LIST_FORMS = {
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "empty rows": lambda text: "\n" + text.replace("\n", " \n\n;\n"),
    "semicolons": lambda text: text.replace(" ", ";"),
    "tabs under a header": lambda text: "Path\tLabel\n" + text.replace(" ", "\t"),
    "another machine's paths": lambda text: "".join(
        "C:\\my data\\" + line.replace("/", "\\") for line in text.splitlines(True)
    ),
}


@pytest.mark.parametrize("form", LIST_FORMS)
def test_split_lists_read_the_same_however_they_are_saved(tmp_path, form):
    source, odd = pacs(tmp_path / "PACS"), write_lists(tmp_path / "odd", first_label=0)
    for file in odd.iterdir():
        file.write_bytes(LIST_FORMS[form](file.read_text()).encode())
    assert list_and_split(source, "pacs", odd) == list_and_split(source, "pacs", write_lists(tmp_path / "clean"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("photo/dog/pic_0.jpg 1", "in two of the split lists"),
        ("photo/dog/pic_9.jpg 2", "does not agree"),
        ("photo/dog/pic_9.jpg", "line 8: expected"),
    ],
)
def test_wrong_split_lists_name_the_cause(tmp_path, line, message):
    file = write_lists(tmp_path / "lists") / "photo_crossval_kfold.txt"
    file.write_text(file.read_text() + line)
    with pytest.raises(FdgError, match=message):
        list_and_split(pacs(tmp_path / "PACS"), "pacs", file.parent)


def test_incomplete_lists_never_fall_back_to_a_random_split(tmp_path):
    source, lists = pacs(tmp_path / "PACS"), write_lists(tmp_path / "lists")
    (lists / "sketch_crossval_kfold.txt").write_text("")
    with pytest.raises(FdgError, match="lists no images"):
        list_and_split(source, "pacs", lists)
    for file in lists.glob("sketch_*"):
        file.unlink()
    with pytest.raises(FdgError, match="none for sketch"):
        list_and_split(source, "pacs", lists)
    with pytest.raises(FdgError, match="holds no split lists"):
        list_and_split(source, "pacs", source)


@pytest.mark.parametrize("parts", [("train", "extra"), ("full", "val")])
@pytest.mark.parametrize("pattern", ["{domain}/%s/{label}/{n}.png", "%s/{domain}/{label}/{n}.png"])
def test_an_unknown_split_folder_never_becomes_a_class(tmp_path, parts, pattern):
    for part in parts:
        make_dataset(tmp_path / "own", count=1, pattern=pattern % part)
    with pytest.raises(FdgError, match="Say which is meant"):
        list_and_split(tmp_path / "own")


def test_a_third_list_holds_test_images(tmp_path):
    source = make_dataset(tmp_path / "own", ["lab"], ["bar"], count=3)
    for n, part in enumerate(("train", "val", "test")):
        (source / f"lab_{part}.txt").write_text(f"lab/bar/{n:03}.png 0")
    assert [entry.role for entry in list_and_split(source).entries] == ["t", "v", "x"]


def test_domainbeds_split():
    held_out = domainbed_held_out(2048, trial=0, domain=0)
    assert len(held_out) == 409 and held_out[:5].tolist() == [548, 677, 1997, 977, 1553]
