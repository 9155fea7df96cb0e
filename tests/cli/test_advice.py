"""A command's message that names a remedy is followed, and the command then works.

The remedies for sources are in data/test_advice.py, and those for subjects in data/test_subjects.py.
"""

import re
import shutil
from pathlib import Path

import pytest

from fdgcli.models import embed

from ..support import TINY, make_dataset

TRAIN = ("train", *TINY, "--set", "steps=2", "--method", "erm")
PROBE = ("train", "--backbone", "digits", "--recipe", "probe", "--method", "erm", "--target", "sand")
SMALL_VIT = ("--backbone", "test_vit", "--no-pretrained", "--set", "image_size=32")
TABLE = """title = "Mine"
set = {{ backbone = "digits", recipe = "probe", method = "erm", {set} }}
columns = [{{ label = "b", dataset = "shapes", target = {targets} }}]
rows = [{{ label = "a" }}]
"""

# The advice: the command that gets it, and what following it adds. A later flag wins over an earlier one.
ADDED = {
    "Try 5.": ((*TRAIN, "--method", "gaussian", "--set", "gaussian.size=4"), ("--set", "gaussian.size=5")),
    "Add --set start_size=0": ((*TRAIN, *SMALL_VIT, "--set", "start_size=16"), ("--set", "start_size=0")),
    "Choose another size with --set image_size=N": (
        (*TRAIN, "--backbone", "alexnet", "--no-pretrained", "--set", "image_size=16"),
        ("--set", "image_size=64"),
    ),
    "Use auto, cpu, cuda or cuda:N": ((*TRAIN, "--device", "gpu"), ("--device", "auto")),
    "Use --batch-size 4": ((*TRAIN, "--method", "coral", "--batch-size", 2), ("--batch-size", 4)),
    "Try a lower --lr": ((*TRAIN, "--set", "steps=20", "--lr", 1e30), ("--lr", 1e-3)),
    "Raise --batch-size": (
        (*TRAIN, "--backbone", "resnet18", "--no-pretrained", "--set", "batch_norm=mixed", "--batch-size", 1),
        ("--batch-size", 2),
    ),
    "Use --recipe probe-then-tune or quick": ((*PROBE, "--method", "mixup"), ("--recipe", "quick", "--set", "steps=2")),
    "Use --recipe quick --set head_fit=0": (
        (*PROBE, "--backbone", "repvit_m0_9", "--no-pretrained", "--set", "steps=1"),
        ("--recipe", "quick", "--set", "head_fit=0", "--batch-size", 2),
    ),
    "--no-pretrained": ((*PROBE, "--backbone", "test_vit"), ("--no-pretrained",)),
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def run(fdg, prepared):
    return Path(fdg(*PROBE)["runs"][0]["run"])


@pytest.fixture
def site(tmp_path):
    return shutil.move(make_dataset(tmp_path / "more", domains=["sand"], count=12, seed=1) / "sand", "site")


@pytest.fixture
def fit(fdg, prepared):
    Path("mine.toml").write_text('candidates = [{ backbone = "digits", recipe = "ridge" }]')
    return lambda *flags: fdg("fit", "shapes", "--candidates", "mine.toml", *flags)


def labels(files, table="labels.csv"):
    Path(table).write_text("path,label\n" + "".join(f"{file},{Path(file).parent.name}\n" for file in files))
    return "--labels", table


@pytest.mark.parametrize("advice", ADDED)
def test_advice_on_a_runs_settings(fdg, prepared, advice):
    command, added = ADDED[advice]
    assert advice in fdg.fails(*command)
    assert fdg(*command, *added)["runs"]


def test_train_on_works_without_a_target(fdg, prepared):
    assert "Choose one" in fdg.fails(*PROBE, "--train-on", "ink")
    assert fdg(*PROBE[:-2], "--train-on", "ink")["runs"][0]["sources"] == ["ink"]


def test_one_domain_is_trained_on_with_no_target(fdg, shapes):
    fdg("augment", shapes / "ink", "--size", 32, "--levels", 0)
    assert "add --target none" in fdg.fails(*PROBE[:-2])
    assert fdg(*PROBE[:-1], "none")["runs"][0]["sources"] == ["ink"]


def test_a_domain_called_none_is_trained_on_when_all_are_listed(fdg, tmp_path):
    fdg("augment", make_dataset(tmp_path / "odd", domains=("ink", "none")), "--size", 32, "--levels", 0)
    fdg(*PROBE[:-1], "none")
    assert "list them with --train-on" in fdg.stderr
    assert fdg(*PROBE[:-2], "--train-on", "ink,none")["runs"][0]["sources"] == ["ink", "none"]


def test_unrounded_radii_end_the_note_on_equal_levels(fdg, prepared):
    fdg(*TRAIN, "--method", "highpass")
    assert "add --set highpass.round_radius=false" in fdg.stderr
    fdg(*TRAIN, "--method", "highpass", "--set", "highpass.round_radius=false")
    assert "round_radius=false." not in fdg.stderr


def test_a_search_that_cannot_be_judged_takes_the_other_selection(fdg, prepared):
    Path("all.toml").write_text(TABLE.format(set="train_on_validation = true", targets='"sand"'))
    assert "Add --selection leave-one-out" in fdg.fails("ablate", "--table", "all.toml", "--trials", 2)
    assert fdg("ablate", "--table", "all.toml", "--trials", 2, "--selection", "leave-one-out")["files"]
    Path("few.toml").write_text(TABLE.format(set="seed = 0", targets='"sand,neon"'))
    command = ("ablate", "--table", "few.toml", "--trials", 2, "--selection")
    assert "Use --selection validation" in fdg.fails(*command, "leave-one-out")
    assert fdg(*command, "validation")["files"]


def test_sites_of_the_same_patients_are_fitted_as_one_source(fdg, fit, shapes):
    rows = [
        f"{file},{file.parent.name},{file.parts[-3]},{file.parent.name}{file.stem}" for file in shapes.glob("*/*/*")
    ]
    Path("visits.csv").write_text("\n".join(["path,label,domain,patient", *rows]))
    command = ("fit", "visits.csv", "--candidates", "mine.toml")
    assert "Give the images as one source" in fdg.fails(*command)
    assert fdg(*command, "--columns", "domain=", "--name", "as-one")["one_domain"]


def test_a_candidates_target_goes_on_the_command_line(fdg, fit):
    Path("other.toml").write_text('candidates = [{ backbone = "digits", target = "sand" }]')
    assert "use --target" in fdg.fails("fit", "shapes", "--candidates", "other.toml")
    assert fit("--target", "sand")["target"] == "sand"


def test_a_table_that_is_taken_gets_another_name(fdg, fit):
    Path("review.csv").write_text("mine")
    assert "Give --review another name" in fdg.fails("fit", "shapes", "--review", "review.csv")
    assert fit("--review", "again.csv")["review_sheet"] == "again-sheet.html"


@pytest.mark.parametrize("name", ["calibration.json", "class_statistics.safetensors", "out_of_fold.npz"])
def test_repeating_fit_mends_its_calibration(fdg, fit, site, name):
    command = ("predict", fit()["run"], site, "--accuracy", 30, "--positive", "ring", "--sensitivity", 50)
    before = fdg(*command)
    Path(before["run"], name).write_text("{}")
    assert "Repeat the fdg fit" in fdg.fails(*command)
    fit()
    assert fdg(*command) == before


def test_repeating_fit_brings_back_a_lost_calibration(fdg, fit, site):
    Path(run := fit()["run"], "calibration.json").unlink()
    assert "Repeat its fdg fit" in fdg.fails("predict", run, site, "--accuracy", 30)
    fit()
    assert fdg("predict", run, site, "--accuracy", 30)["threshold"]


def test_a_run_whose_data_is_gone_scores_other_data_or_gets_it_back(fdg, run, prepared, shapes, site):
    shutil.rmtree(prepared)
    assert "Prepare it again, or score on --data" in fdg.fails("eval", run)
    assert "Prepare it again with fdg augment, or set them on labels" in fdg.fails("predict", run, site, "--abstain")
    assert fdg("eval", run, "--data", site)["runs"]
    fdg("adapt", run, site, *labels(Path(site).glob("*/*")))
    assert fdg("predict", "last", site, "--accuracy", 30)["threshold"]
    fdg("augment", shapes, "--size", 32, "--decoder", "cpu", "--backend", "cpu")
    assert fdg("eval", run)["runs"]
    assert fdg("predict", run, site, "--accuracy", 30)["threshold"]


def test_the_accuracy_and_the_sensitivity_that_are_named_can_be_had(fdg, run, site):
    fdg("adapt", run, site, *labels(Path(site).glob("*/*")))
    for flags in (("--accuracy",), ("--positive", "ring", "--sensitivity")):
        lower = re.search(rf"[Ll]ower {flags[-1]} to (\d+)", fdg.fails("predict", "last", site, *flags, 99))[1]
        assert fdg("predict", "last", site, *flags, lower)["predictions"]


def test_an_untested_head_gets_a_threshold_from_labels(fdg, run, site):
    fdg("adapt", run, site, "--mix", "even")
    assert "give them to fdg adapt --labels" in fdg.fails("predict", "last", site, "--accuracy", 30)
    fdg("adapt", "last", site, *labels(fdg("adapt", "last", site, "--ask", 30)["asked"]))
    assert fdg("predict", "last", site, "--accuracy", 30)["threshold"]


def test_a_class_that_the_mix_left_out_is_flagged_once_it_has_a_share(fdg, fit, site):
    fdg("adapt", run := fit()["run"], site, "--mix", "bar=1,ring=1")
    command = ("predict", "last", site, "--positive", "disc", "--sensitivity", 50)
    assert "Adapt again with its share" in fdg.fails(*command)
    fdg("adapt", run, site, "--mix", "bar=1,ring=1,disc=1")
    assert fdg(*command)["operating_point"]


def test_a_mix_takes_ten_images(fdg, run, site):
    files = sorted(Path(site).glob("*/*"))[::3]
    assert "Give 10 or more" in fdg.fails("adapt", run, *files[:9], "--mix", "even")
    assert fdg("adapt", run, *files[:10], "--mix", "even")["changed"]


def test_earlier_labels_count_again_with_their_file_and_their_folder(fdg, run, site):
    given = labels(Path(site, "bar").glob("*"))
    Path(fdg("adapt", run, site, *given)["run"], "site_labels.npz").unlink()
    lost = fdg("adapt", "last", site, "--mix", "even")
    assert "Give their file to --labels too" in fdg.stderr
    assert fdg("adapt", lost["run"], site, *given)["labels"] == 12
    assert fdg("adapt", "last", Path(site, "ring"), "--mix", "even")["interval"] is None
    assert "Give their folder too" in fdg.stderr
    assert fdg("adapt", "last", Path(site, "ring"), Path(site, "bar"), "--mix", "even")["interval"]


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ("site/bar/000.png,ring", "Mend or empty one"),
        ("site/bad.png,bar", "Empty its label"),
        ("site/x.png,bar", "empty"),
    ],
)
def test_a_faulty_label_is_emptied(fdg, run, site, row, advice):
    Path(site, "bad.png").write_text("no image")
    Path("labels.csv").write_text(f"path,label\nsite/bar/000.png,bar\n{row}\n")
    assert advice in fdg.fails("adapt", run, site, "--labels", "labels.csv")
    Path("labels.csv").write_text(f"path,label\nsite/bar/000.png,bar\n{row.partition(',')[0]},\n")
    assert fdg("adapt", run, site, "--labels", "labels.csv")["labels"] == 1


def test_an_output_needs_ask(fdg, run, site):
    assert "Add --ask 40" in fdg.fails("adapt", run, site, "--output", "mine.csv")
    assert fdg("adapt", run, site, "--output", "mine.csv", "--ask", 40)["output"] == "mine.csv"


def test_an_export_gets_its_threshold_from_an_accuracy(fdg, run):
    assert fdg("export", run)["threshold"] is None
    assert "Add --accuracy 95" in fdg.stderr
    assert fdg("export", run, "--accuracy", 95)["threshold"]


def test_int8_gives_way_to_auto_on_another_processor(fdg, run, site, monkeypatch):
    monkeypatch.setattr(embed, "has_int8_kernel", lambda _: False)
    assert "use --precision auto" in fdg.fails("predict", run, site, "--precision", "int8")
    assert fdg("predict", run, site, "--precision", "auto")["predictions"]


def test_runs_of_other_targets_compare_on_given_data(fdg, run, site):
    other = fdg(*PROBE[:-1], "neon")["runs"][0]["run"]
    assert "To compare, give --data" in fdg.invoke("eval", run, other).output
    assert "To compare" not in fdg.invoke("eval", run, other, "--data", site).output


def test_an_unfinished_run_is_finished_by_its_command(fdg, run):
    (run / "result.json").unlink()
    assert "Repeat its command" in fdg.fails("eval", run)
    fdg(*PROBE)
    assert fdg("eval", run)["runs"]
