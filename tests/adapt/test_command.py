import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import load_file

from fdgcli.adapt import ask
from fdgcli.adapt import site as site_module
from fdgcli.adapt.api import adapt_model
from fdgcli.cli import main
from fdgcli.errors import FdgError
from fdgcli.train.features import Features

from ..support import CLASSES, ROOT, make_dataset, same_weights

EVEN = ("--mix", "even")
PROBE = ("--backbone", "digits", "--recipe", "probe", "--method", "erm", "--set", "head_penalty=1", "--device", "cpu")
PLUGIN = """
from fdgcli import View
class Inverted(View):
    name, runs_on_stored_features = "inverted", True
    def compute(self, images, _): return 255 - images
"""


@pytest.fixture(scope="module")
def template(tmp_path_factory, shapes_template):
    root = tmp_path_factory.mktemp("adapt")
    for arguments in (
        ("augment", shapes_template, "--size", 32, "--levels", 0, "--decoder", "cpu", "--backend", "cpu"),
        ("train", *PROBE, "--target", "sand"),
    ):
        assert CliRunner().invoke(main, [*map(str, arguments), "--workspace", str(root / "workspace")]).exit_code == 0
    shutil.move(make_dataset(root / "more", count=16, seed=1) / "sand", root / "site")
    shutil.rmtree(root / "more")
    return root


@pytest.fixture
def parent(template, tmp_path):
    """A probe that has not seen sand, with other images of sand in site/."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    (run,) = (tmp_path / "workspace" / "runs").iterdir()
    return run


@pytest.fixture(params=['recipe = "ridge"', 'recipe = "quick", steps = 20, batch_size = 8'])
def fitted(fdg, parent, request):
    """The same from fit, as a probe and fine-tuned."""
    Path("mine.toml").write_text(f'candidates = [{{ backbone = "digits", {request.param} }}]')
    return fdg("fit", "shapes", "--target", "sand", "--candidates", "mine.toml", "--device", "cpu")


def rows_of(table="ask.csv"):
    with open(table, newline="") as file:  # noqa: PTH123
        return [(row["path"], row["label"]) for row in csv.DictReader(file)]


def fill(table="ask.csv", count=None):
    rows = [f"{path},{Path(path).parent.name}" for path, _ in rows_of(table)[:count]]
    rows += [f"{path}," for path, _ in rows_of(table)[len(rows) :]]
    Path(table).write_text("\n".join(["path,label", *rows]))


def accuracy(fdg, run):
    answers = fdg("predict", run, "site", "--device", "cpu")["predictions"]
    return 100 * np.mean([answer["classes"][0] == Path(answer["path"]).parent.name for answer in answers])


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def test_the_run_is_an_ordinary_one_that_says_what_it_has_seen(fdg, parent):
    before = contents(parent)
    outcome = fdg("adapt", parent, "site", *EVEN)
    assert (outcome["changed"], outcome["images"], outcome["interval"]) == (True, 48, None)
    assert contents(parent) == before
    assert "fdg adapt --ask" in fdg.fails("predict", "last", "site", "--abstain")
    old, new = (load_file(Path(run, "model.safetensors")) for run in (parent, outcome["run"]))
    assert [len(new[key]) for key in old if not torch.equal(old[key], new[key])] == [3, 3]
    result = json.loads(Path(outcome["run"], "result.json").read_text())
    assert result["target_accuracy"] is None and result["seen_targets"] == ["sand"]
    assert fdg("train", *PROBE, "--target", "sand")["runs"][0]["run"] == str(parent)

    unadapted = accuracy(fdg, parent)
    shutil.rmtree(parent)
    (scored,) = fdg("eval", outcome["run"], "--data", "site", "--device", "cpu")["runs"]
    assert scored["adapted"] and accuracy(fdg, outcome["run"]) > unadapted
    fdg("export", outcome["run"], "--output", "model.onnx")
    assert fdg("adapt", outcome["run"], "site", *EVEN)["run"] != outcome["run"] and "came from is gone" in fdg.stderr


def test_only_the_pixels_decide(fdg, parent):
    first = fdg("adapt", parent, "site", *EVEN)
    Path("flat").mkdir()
    for number, file in enumerate(sorted(Path("site").rglob("*.png"), reverse=True)):
        shutil.copy(file, f"flat/{number}.png")
    shutil.copy("flat/0.png", "flat/again.png")
    Path("flat/broken.png").write_bytes(b"no image")
    assert fdg("adapt", "last", "flat", *EVEN) == first
    assert "Already adapted" in fdg.stderr and "broken.png" in fdg.stderr
    Image.open("flat/1.png").rotate(90).save("flat/1.png")
    assert fdg("adapt", parent, "flat", *EVEN)["run"] != first["run"]


def test_the_targets_labels_and_pixels_are_never_read_from_the_shards(parent, monkeypatch):
    asked, of = [], Features.of

    def spy(store, images, rows):
        if hasattr(images, "domains"):
            asked.extend(images.domain_names[domain] for domain in images.domains[rows])
        return of(store, images, rows)

    monkeypatch.setattr(Features, "of", spy)
    adapt_model(parent, "site", mix="sources")
    assert set(asked) == {"ink", "neon"}


def test_without_a_mix_or_labels_it_changes_nothing_and_says_what_they_would_add(fdg, fitted):
    outcome = fdg("adapt", fitted["run"], "site")
    assert not outcome["changed"]
    assert "knowing the mix changed the accuracy by" in outcome["account"]
    assert outcome["interval"] == fitted["interval"]
    assert same_weights(outcome, fitted)


def test_with_a_mix_the_thresholds_belong_to_the_new_head_and_need_no_shards(fdg, fitted):
    shutil.rmtree("workspace/shards")
    outcome = fdg("adapt", fitted["run"], "site", *EVEN)
    old, new = (json.loads(Path(run["run"], "calibration.json").read_text()) for run in (fitted, outcome))
    assert new["cuts"][0] != old["cuts"][0]
    assert "given this mix, and adapted to" in outcome["basis"]
    assert accuracy(fdg, outcome["run"]) > 50
    assert "State the shares" in fdg.fails("adapt", fitted["run"], "site", "--mix", "sources")


def test_a_class_that_the_mix_leaves_out_is_never_predicted(fdg, parent):
    fdg("adapt", parent, "site/bar", "site/ring", "--mix", "bar=1,ring=1")
    assert {answer["classes"][0] for answer in fdg("predict", "last", "site")["predictions"]} == {"bar", "ring"}


@pytest.mark.parametrize("name", ["calibration.json", "class_statistics.safetensors"])
def test_repeating_it_mends_a_damaged_run(fdg, parent, name):
    run = fdg("adapt", parent, "site", *EVEN)["run"]
    before = contents(run)
    Path(run, name).write_text("{}")
    fdg("adapt", parent, "site", *EVEN)
    assert contents(run) == before


def label(*files, table="labels.csv"):
    Path(table).write_text("path,label\n" + "".join(f"{file},{Path(file).parent.name}\n" for file in files))
    return "--labels", table


def test_a_patient_counts_once_and_is_no_test_afterwards(fdg, parent):
    for file in sorted(Path("site").glob("*/*.png")):
        file.rename(file.with_name(f"patient{CLASSES.index(file.parent.name)}{int(file.stem) // 4}_{file.name}"))
    asked = fdg("adapt", parent, "site", "--ask", 12)["asked"]
    assert len({Path(file).name.partition("_")[0] for file in asked}) == 12
    outcome = fdg("adapt", parent, "site", *label(*Path("site").glob("*/patient?[01]_00[0-24-6].png")))
    assert outcome["labels"] == 18
    assert "from 6 labelled images" in outcome["basis"]
    assert fdg("eval", "last", "--data", "site")["runs"][0]["by_domain"]["site"]["images"] == 24


def test_the_thresholds_are_those_of_the_stated_mix(fdg, fitted):
    rare, common = (
        fdg("adapt", fitted["run"], "site", "--mix", mix)["run"] for mix in ("bar=95,ring=5", "bar=5,ring=95")
    )
    flag = ("site", "--positive", "ring", "--sensitivity", 80)
    low, high = (fdg("predict", run, *flag)["operating_point"]["threshold"] for run in (rare, common))
    assert low != high
    assert "never predicts disc" in fdg.fails("predict", rare, "site", "--positive", "disc")


def test_an_adapted_run_is_not_undone_by_a_bare_call_or_asked_the_same_again(fdg, parent, shapes):
    first = fdg("adapt", parent, "site", "--ask", 10)["asked"]
    fdg("adapt", parent, "site", *label(*first))
    assert f"If not, use {parent.name}" in fdg.fails("adapt", "last", shapes / "neon")
    assert set(first).isdisjoint(fdg("adapt", "last", "site", "--ask", 38, "--output", "more.csv")["asked"])


def test_a_newer_label_replaces_a_kept_one(fdg, parent):
    Path("wrong.csv").write_text("path,label\nsite/bar/000.png,ring\nsite/disc/000.png,disc\n")
    fdg("adapt", parent, "site", "--labels", "wrong.csv")
    mended = fdg("adapt", "last", "site", *label("site/bar/000.png"))
    assert mended == fdg("adapt", parent, "site", *label("site/bar/000.png", "site/disc/000.png"))


def test_labels_of_another_folder_are_kept_and_do_not_measure_this_one(fdg, parent, shapes):
    fdg("adapt", parent, "site", *label(*Path("site").glob("*/00[0-3].png")))
    later = fdg("adapt", "last", shapes / "sand", *label(*shapes.glob("sand/*/000.png")))
    assert "12 of the earlier labels" in fdg.stderr
    assert later["labels"] == 15
    assert "from 3 labelled images" in later["basis"]


def test_a_sites_labels_give_a_bound_only_where_there_are_enough(fdg, parent):
    fdg("adapt", parent, "site", *label(*Path("site").glob("*/*.png")))
    assert "takes 59 confident answers" in fdg.fails("predict", "last", "site", "--abstain")
    refusal = fdg.fails("predict", "last", "site", "--positive", "ring", "--sensitivity", 95)
    assert "takes 59 images of ring" in refusal
    assert "lower --sensitivity to 82" in refusal
    answers = fdg("predict", "last", "site", "--positive", "ring", "--sensitivity", 82, "--accuracy", 60)["predictions"]
    assert fdg.stderr.count("nine times in ten") == 2
    assert all(answer["flagged"] for answer in answers if "ring" in answer["path"])


def test_a_tuned_run_with_a_tail_from_the_first_release(fdg, parent):
    shutil.copytree(ROOT / "tests" / "stored" / "format-1", "old")
    (result,) = Path("old").glob("runs/*/result.json")
    outcome = fdg("adapt", result.parent, "site", *EVEN, "--workspace", "old")
    answers = fdg("predict", outcome["run"], "site")["predictions"]
    assert outcome["changed"] and len({answer["classes"][0] for answer in answers}) > 1


def test_a_stopped_job_goes_on_from_its_stored_features_and_holds_few_images(parent, monkeypatch):
    monkeypatch.setattr(site_module, "_BYTES_IN_CHUNK", 16 * 32 * 32 * 3)
    computed, compute = [], Features._compute

    def stop_at_the_third(store, images, rows, *more):
        computed.append(len(rows))
        if len(computed) == 3:
            raise KeyboardInterrupt
        return compute(store, images, rows, *more)

    shutil.copytree("workspace", "unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(Features, "_compute", stop_at_the_third)
        with pytest.raises(KeyboardInterrupt):
            adapt_model(parent, "site")
        resumed = adapt_model(parent, "site", mix="even")
    assert computed == [16] * 4
    assert same_weights(resumed, adapt_model(parent, "site", mix="even", workspace="unbroken"))


def test_labels_teach_and_give_an_interval(fdg, parent):
    asked = fdg("adapt", parent, "site", "--ask", 30, "--output", "ask.csv")
    assert rows_of() == [(path, "") for path in asked["asked"]] and len(set(asked["asked"])) == 30
    assert Path(asked["sheet"]).read_text().count("data:image/jpeg") == 30
    assert "No label is filled in" in fdg.fails("adapt", parent, "site", "--labels", "ask.csv")
    fill(count=20)
    outcome = fdg("adapt", parent, "site", "--labels", "ask.csv")
    low, high = outcome["interval"]
    assert outcome["labels"] == 20 and low < outcome["expected_accuracy"] <= high
    assert accuracy(fdg, outcome["run"]) > accuracy(fdg, parent) + 20

    filled = Path("ask.csv").read_bytes()
    assert "may hold labels" in fdg.fails("adapt", parent, "site", "--ask", 5, "--output", "ask.csv")
    more = fdg("adapt", "last", "site", "--ask", 99, "--labels", "ask.csv", "--output", "more.csv")["asked"]
    assert Path("ask.csv").read_bytes() == filled and len(more) == 28 and set(more).isdisjoint(asked["asked"][:20])
    fill("more.csv")
    # It starts from the parent again, with the labels that the last run kept.
    both = fdg("adapt", "last", "site", "--labels", "more.csv")
    assert "48 labelled images" in both["basis"] and "starts again" in fdg.stderr


@pytest.mark.parametrize("has_shards", [True, False])
def test_labelled_images_that_the_run_trained_on_are_not_scored(fdg, parent, shapes_template, has_shards):
    if not has_shards:
        shutil.rmtree("workspace/shards")
    shutil.copy(shapes_template / "ink" / "bar" / "000.png", "site/bar/old.png")
    Path("labels.csv").write_text("path,label\nsite/bar/old.png,bar\nsite/disc/000.png,disc\nsite/ring/000.png,ring")
    outcome = fdg("adapt", parent, "site", "--labels", "labels.csv")
    assert outcome["labels"] == 3 and "from 2 labelled images" in outcome["basis"]


def test_one_image_cannot_have_two_labels(fdg, parent):
    shutil.copy("site/bar/000.png", "site/copy.png")
    Path("labels.csv").write_text("path,label\nsite/bar/000.png,bar\nsite/copy.png,ring\n")
    message = fdg.fails("adapt", parent, "site", "--labels", "labels.csv")
    assert "line 2" in message and "line 3" in message and len(list(parent.parent.iterdir())) == 1


def test_odd_names_stay_text_and_come_back(fdg, parent, monkeypatch):
    names = ["=1+1.png", "-2.png", "<b>&.png", 'a,"b".png', "e\u0301.png", " x\r.png"]
    Path("odd").mkdir()
    for number, name in enumerate(names):
        shutil.copy(f"site/bar/00{number}.png", Path("odd", name))
    monkeypatch.chdir("odd")
    sheet = Path(fdg("adapt", parent, ".", "--ask", 6)["sheet"]).read_text()
    assert "&lt;b&gt;&amp;.png" in sheet and not any(path[0] in "=- " for path, _ in rows_of())
    with open("back.csv", "w", newline="") as file:  # noqa: PTH123
        csv.writer(file).writerows([("path", "label"), *((path, CLASSES[0]) for path, _ in rows_of())])
    monkeypatch.chdir("..")
    assert fdg("adapt", parent, "odd", "--labels", "odd/back.csv")["labels"] == 6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output": "ask.csv"}, "Add --ask"),
        ({"ask": 10**9}, "from 1 to"),
        ({"ask": 5, "output": "site/bar/000.png"}, "ends in .csv"),
        ({"images": "nowhere"}, "does not exist"),
        ({"images": "workspace/empty"}, "No images found"),
        ({"images": "workspace/broken.png"}, "No image can be read"),
        ({"images": "site/bar/000.png", "mix": "even"}, "Give 10 or more"),
        ({"run": "site"}, "is not a run"),
    ],
)
def test_bad_arguments_name_their_cause(parent, options, cause):
    Path("workspace/empty").mkdir()
    Path("workspace/broken.png").write_bytes(b"no image")
    with pytest.raises(FdgError, match=cause):
        adapt_model(**{"run": parent, "images": "site"} | options)


def test_a_probe_with_a_view_from_a_plugin_adapts_without_it(fdg, parent):
    Path("mine.py").write_text(PLUGIN)
    (run,) = fdg("train", *PROBE, "--method", "inverted", "--plugin", "mine.py", "--target", "sand")["runs"]
    assert fdg("adapt", run["run"], "site", *EVEN)["changed"]


def test_of_two_calls_that_ask_at_once_only_one_writes(fdg, parent, shapes, monkeypatch):
    def let_a_rival_finish(*given):
        monkeypatch.setattr(ask, "_draw", draw)
        adapt_model(parent, shapes / "neon", ask=3)
        return draw(*given)

    draw = ask._draw
    monkeypatch.setattr(ask, "_draw", let_a_rival_finish)
    assert "ask.csv exists" in fdg.fails("adapt", parent, "site", "--ask", 3)
    assert [Path(file).read_text().count("neon/") for file in ("ask.csv", "ask-sheet.html")] == [3, 3]


def test_a_sheet_that_cannot_be_written_leaves_no_table_in_the_way(fdg, parent):
    Path("ask-sheet.html").mkdir()
    assert "ask-sheet.html" in fdg.fails("adapt", parent, "site", "--ask", 3)
    assert not Path("ask.csv").exists()
