"""What `eval` tells someone who screens for one class, checked against the probabilities of `predict`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import auc, average_precision_score, roc_auc_score

EXACT = ("--precision", "float32")


def draw(folder, count, seed):
    """The ill are redder on average, and the two classes overlap."""
    rng = np.random.default_rng(seed)
    for label, red in (("healthy", -12), ("ill", 12)):
        Path(folder, label).mkdir(parents=True)
        for n in range(count):
            blocks = rng.normal(120, 25, (8, 8, 3)) + np.array([red + 15 * rng.normal(), 0, 0])
            picture = Image.fromarray(blocks.clip(0, 255).astype(np.uint8)).resize((32, 32))
            picture.save(Path(folder, label, f"{n}.png"))


@pytest.fixture
def run(fdg):
    for seed, site in enumerate(("sites/a", "sites/b", "new")):
        draw(site, 40, seed)
    Path("one.toml").write_text('candidates = [{ backbone = "digits", recipe = "probe", method = "erm" }]')
    fdg("augment", "sites", "--size", 32, "--levels", 0)
    return fdg("fit", "sites", "--candidates", "one.toml")["run"]


def test_the_areas_and_the_operating_point_agree_with_predict(fdg, run):
    answers = fdg("predict", run, "new", "--top", 2, *EXACT)["predictions"]
    is_ill = np.array([Path(answer["path"]).parent.name == "ill" for answer in answers])
    risks = np.array([answer["probabilities"][answer["classes"].index("ill")] for answer in answers])
    flags = ("--data", "new", "--positive", "ILL", "--sensitivity", 90, *EXACT)
    (scores,) = fdg("eval", run, *flags, "--report", "page.html", "--analysis", "none")["runs"]
    assert scores["auc"] == pytest.approx(100 * roc_auc_score(is_ill, risks))
    assert scores["auc"] == pytest.approx(auc(*np.transpose(scores["roc"]["ill"])) / 100)
    assert scores["average_precision"] == pytest.approx(100 * average_precision_score(is_ill, risks))

    point = scores["operating_point"]
    found, alarms = (int((risks[side] >= point["threshold"]).sum()) for side in (is_ill, ~is_ill))
    assert 0 < alarms < found
    assert (point["found"], point["missed"], point["false_alarms"]) == (found, 40 - found, alarms)
    assert (point["sensitivity"], point["specificity"]) == pytest.approx((2.5 * found, 100 - 2.5 * alarms))
    assert not point["set_on_these"]
    for text in (fdg.stderr, Path("page.html").read_text()):
        assert f"finds {found} of 40" in text
        assert f"{alarms} false alarm" in text
        assert f"{scores['auc']:.1f} ({scores['auc_interval'][0]:.0f}–" in text


def test_the_images_that_set_a_threshold_are_called_no_test_of_it(fdg, run):
    (scores,) = fdg("eval", run, "--positive", "ill")["runs"]
    assert scores["operating_point"]["sensitivity"] >= 95
    assert "so they do not test it" in fdg.stderr


def test_a_patient_column_widens_the_intervals(fdg, run):
    files = sorted(Path("new").glob("*/*"))
    risks = {answer["path"]: answer["probabilities"][0] for answer in fdg("predict", run, "new")["predictions"]}
    files.sort(key=lambda file: (file.parent.name, risks[str(file)]))  # A patient's images are alike.
    rows = [f"{file},{file.parent.name},p{n // 10}" for n, file in enumerate(files)]
    Path("patients.csv").write_text("\n".join(["path,label,patient_id", *rows]))
    alone, grouped = (fdg("eval", run, "--data", data)["runs"][0] for data in ("new", "patients.csv"))
    assert (alone["groups"], grouped["groups"]) == (80, 8)
    assert grouped["auc"] == pytest.approx(alone["auc"])
    assert np.ptp(grouped["auc_interval"]) > 1.3 * np.ptp(alone["auc_interval"])


def test_images_of_one_class_have_no_auc_and_still_count_false_alarms(fdg, run):
    Path("only").mkdir()
    Path("new/healthy").rename("only/healthy")
    flags = ("--data", "only", "--layout", "class", "--positive", "ill", "--report", "page.html", "--analysis", "none")
    (scores,) = fdg("eval", run, *flags)["runs"]
    assert (scores["auc"], scores["roc"], scores["operating_point"]["sensitivity"]) == (None, {}, None)
    assert scores["operating_point"]["negatives"] == 40
