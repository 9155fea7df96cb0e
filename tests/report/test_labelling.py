"""The labelling page, in a real browser."""

import base64
import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from fdgcli.data.shards import Shards
from fdgcli.report.labelling import Row, write_labelling
from fdgcli.report.markup import as_jpeg

from ..support import CLASSES, make_dataset

pytestmark = pytest.mark.slow

TABLE, PAGE = Path("ask.csv"), Path("ask-sheet.html")
PICTURE = as_jpeg(Image.new("RGB", (60, 40), "teal"), 100)
SIXTY = [*(f"kind_{letter}{n}" for letter in "abc" for n in range(19)), "open", "pencil", "pen"]
PROBE = ("--recipe", "probe", "--method", "erm")


@pytest.fixture
def visit(visit):
    def until_it_is_ready(*arguments, **options):
        page = visit(*arguments, **options)
        expect(page.locator("#count")).to_contain_text("done")
        return page

    return until_it_is_ready


def write(classes=CLASSES, paths=("a.png", "b.png", "c.png", "d.png")):
    return write_labelling(TABLE, classes, [Row(path) for path in paths], [PICTURE] * len(paths))


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def saved(page, file="saved.csv"):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save").click()
    download.value.save_as(file)
    return list(csv.reader(io.StringIO(Path(file).read_bytes().decode(), newline="")))


def labels(page):
    return [row[1] for row in saved(page)[1:]]


def test_keys_and_clicks_label_and_cannot_tell_leaves_the_label_empty(visit):
    page = visit(write())
    press(page, "2", "?")
    page.get_by_role("button", name="3 ring").click()
    assert saved(page) == [["path", "label"], ["a.png", "disc"], ["b.png", ""], ["c.png", "ring"], ["d.png", ""]]
    expect(page.get_by_text("3 of 4 done")).to_be_visible()


def test_undo_brings_back_the_answer_before_a_change(visit):
    page = visit(write())
    press(page, "1", "2", "ArrowLeft", "ArrowLeft", "3")
    assert labels(page) == ["ring", "disc", "", ""]
    press(page, "Backspace")
    assert labels(page) == ["bar", "disc", "", ""]
    press(page, "Control+z", "3")
    assert labels(page) == ["bar", "ring", "", ""]


@pytest.mark.parametrize("script", ["", "localStorage.clear()"])
def test_progress_and_undo_survive_a_reload(visit, script):
    page = visit(write())
    press(page, "3", "1")
    page.evaluate(script)
    page.reload()
    expect(page.get_by_text("2 of 4 done")).to_be_visible()
    press(page, "2")
    assert labels(page) == ["ring", "bar", "disc", ""]
    press(page, "Backspace", "Backspace")
    assert labels(page) == ["ring", "", "", ""]


def test_a_page_that_is_opened_again_goes_on(visit):
    press(visit(write()), "3", "1", "Backspace")
    again = visit(PAGE)
    expect(again.get_by_text("1 of 4 done")).to_be_visible()
    assert labels(again) == ["ring", "", "", ""]


def test_storage_is_left_alone_until_the_browser_has_answered(visit):
    """Before that, Chromium gives one load in thirty a storage that keeps nothing."""
    script = """
        const storage = Object.getOwnPropertyDescriptor(window, "localStorage").get.bind(window);
        Object.assign(window, { answered: false, reads: [] });
        navigator.locks.query().then(() => (answered = true));
        Object.defineProperty(window, "localStorage", { get: () => (reads.push(answered), storage()) });
    """
    assert visit(write(), script=script).evaluate("reads") == [True]


def test_a_new_page_at_the_same_address_inherits_no_answers(visit):
    press(visit(write()), "1", "1")
    assert labels(visit(write(paths=["w.png", "x.png"]))) == ["", ""]


def test_two_tabs_lose_no_answer(visit):
    first, second = visit(write()), visit(PAGE)
    press(first, "1")
    expect(second.get_by_text("1 of 4 done")).to_be_visible()
    press(second, "2")
    assert labels(second) == ["bar", "disc", "", ""]


def test_without_storage_it_says_so_and_still_saves(visit):
    page = visit(write(), script="Object.defineProperty(window, 'localStorage', {get() { throw new Error() }})")
    press(page, "2")
    expect(page.get_by_text("keeps no progress")).to_be_visible()
    assert labels(page) == ["disc", "", "", ""]


def test_a_held_key_or_a_double_click_answers_for_one_image(visit):
    page = visit(write())
    for _ in range(3):
        page.keyboard.down("1")
    page.keyboard.up("1")
    page.get_by_role("button", name="2 disc").dblclick()
    press(page, "Enter", "Space")
    assert labels(page) == ["bar", "disc", "", ""]


def test_one_of_sixty_classes_is_chosen_by_number_by_name_or_by_click(visit):
    page = visit(write(SIXTY))
    press(page, "9", "9", "0", "7", *"pen", "Enter", *"kind b1", "1", "Enter")
    page.get_by_role("button", name="59 pencil").click()
    assert labels(page) == [SIXTY[6], "pen", "kind_b11", "pencil"]


def test_a_class_that_is_a_number_is_its_own_key(visit):
    page = visit(write(list("0123456789")))
    press(page, "0", "1", "9", "7")
    assert labels(page) == ["0", "1", "9", "7"]


@pytest.mark.parametrize(("width", "height"), [(1280, 720), (360, 640)])
@pytest.mark.parametrize("classes", [CLASSES, SIXTY])
def test_the_picture_is_large_and_the_controls_are_in_view(visit, classes, width, height):
    page = visit(write(classes), width, height)
    assert page.get_by_alt_text("The image to label").bounding_box()["height"] > 0.35 * height
    assert page.evaluate("document.documentElement.scrollWidth") == width
    for name in ("Save", "Undo", "Cannot tell"):
        expect(page.get_by_role("button", name=name)).to_be_in_viewport(ratio=0.99)


def test_names_stay_text_on_the_page_and_in_the_table(visit):
    classes = ["</script><img src=x onerror=f()>", '=SUM(1,"2")', "-1"]
    paths = ['"><b>a, "b".png', "=1+1.png", " two\nlines\r.png", "two\rlines.png", "é 漢.png"]
    page = visit(write(classes, paths))
    expect(page.get_by_role("button", name=classes[0])).to_be_visible()
    press(page, *"12311")
    _, *rows = saved(page)
    assert [path for path, _ in rows] == [paths[0], "./=1+1.png", f"./{paths[2]}", *paths[3:]]
    assert [label for _, label in rows[:3]] == [classes[0], f"'{classes[1]}", "-1"]


def test_ask_shows_the_true_proportions_and_labels_reads_what_the_page_saves(fdg, visit, tmp_path):
    classes = ("+ve", "-ve", "a, b")
    fdg("augment", make_dataset(tmp_path / "odd", classes=classes), "--size", 32)
    run = fdg.train(*PROBE)["run"]
    Path("site").mkdir()
    rng, names = (
        np.random.default_rng(0),
        ["=1.png", "two\nlines.png", '"a", b.png', "caf\udce9.png", " é.png", "z.png"],
    )
    for name in names:
        Image.fromarray(rng.integers(0, 256, (100, 300, 3), np.uint8)).save(Path("site", name), "PNG")
    page = visit(Path(fdg("adapt", run, "site", "--ask", 6)["sheet"]))
    source = page.get_by_alt_text("The image to label").get_attribute("src")
    assert Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))).size == (300, 100)
    press(page, *"123123")
    expect(page.get_by_text("Every image has an answer")).to_be_visible()
    saved(page, "Downloads/ask.csv")
    assert fdg("adapt", run, "site", "--labels", "Downloads/ask.csv")["labels"] == 6


def test_the_reviewed_table_is_a_whole_source_with_the_corrections(fdg, visit, shapes, workspace):
    shutil.move(shapes / "ink/ring/000.png", shapes / "ink/bar/wrong.png")
    rows = {
        str(file.relative_to(shapes)): Row(
            str(file), file.parent.name, {"suggested": "", "reason": "", "domain": file.parent.parent.name}
        )
        for file in sorted(shapes.glob("*/*/*"))
    }
    expected = {name: row.label for name, row in rows.items()} | {"ink/bar/wrong.png": "ring"}
    doubted = [rows.pop(name) for name in ("ink/bar/wrong.png", *(f"neon/disc/00{n}.png" for n in range(3)))]
    for row in doubted:
        row.more.update(suggested="ring", reason="probably mislabelled")
    page = visit(write_labelling(Path("corrected.csv"), CLASSES, [*doubted, *rows.values()], [PICTURE] * 4))
    expect(page.get_by_text("Probably mislabelled. Suggested: ring.")).to_be_visible()
    press(page, "3", "Enter", "?")  # The last is not reached.
    del expected["neon/disc/001.png"]
    saved(page, "Downloads/corrected.csv")
    shards = Shards(workspace / "shards" / fdg("augment", "Downloads/corrected.csv", "--size", 32)["dataset"])
    names = ["/".join(Path(path).parts[-3:]) for path in shards.paths]
    assert dict(zip(names, (shards.class_names[label] for label in shards.labels), strict=True)) == expected


def test_an_empty_review_still_saves_the_table(visit):
    page = visit(write_labelling(TABLE, CLASSES, [Row("a.png", "bar")], []))
    expect(page.get_by_text("No image needs a second look")).to_be_visible()
    assert labels(page) == ["bar"]
