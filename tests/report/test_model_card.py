"""The pages on a run of `fit`, in a real browser."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

from fdgcli.data.shards import Shards
from fdgcli.evaluate.trained import Trained
from fdgcli.report.model_card import write_model_card

from ..support import make_dataset

pytestmark = pytest.mark.slow

CARD = Path("card.html")
ODD = ("<img src=x onerror=f()>", "$a_{&amp;", "a" * 70)
QUESTIONS = [
    "What it does", "What it learnt from", "What to expect at a new site", "Which classes are weak",
    "What was not tested",
]  # fmt: skip


@pytest.fixture
def fit(fdg, workspace):
    def fit_and_write(folder, *flags):
        Path("one.toml").write_text('candidates = [{ backbone = "digits", recipe = "probe", method = "erm" }]')
        dataset = fdg("augment", folder, "--size", 32, "--levels", 0)["dataset"]
        outcome = fdg("fit", dataset, "--candidates", "one.toml", *flags)
        run = Trained.load(Path(outcome["run"]), torch.device("cpu"))
        write_model_card(CARD, run, Shards(workspace / "shards" / outcome["dataset"]), outcome)
        return outcome, run

    return fit_and_write


def answers(page):
    return dict(zip(*(page.locator(f".summary {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))


def test_it_opens_with_plain_sentences_that_the_out_of_fold_table_bears_out(fit, visit, shapes):
    for file in sorted(shapes.glob("ink/ring/*"))[:4]:
        file.rename(shapes / "ink/bar" / f"wrong{file.name}")
    outcome, run = fit(shapes)
    page, found = visit(CARD), run.out_of_fold.predictions
    said = answers(page)
    assert list(said) == QUESTIONS
    assert "3 classes: bar, disc, ring" in said["What it does"]
    assert "90 labelled images of 3 sites" in said["What it learnt from"]
    assert f"about {outcome['expected_accuracy']:.0f}%" in said["What to expect at a new site"]
    hits, counts = np.bincount(found.truths, found.correct).astype(int), np.bincount(found.truths)
    weakest = np.argmin(hits / counts)
    assert f"{run.result.classes[weakest]}: it found {hits[weakest]} of {counts[weakest]}" in said[QUESTIONS[3]]
    assert "The final model itself" in said["What was not tested"]
    assert page.locator(".sites section", has_text="ink").locator("figcaption").all_inner_texts() == [
        "bar 14", "disc 10", "ring 6",
    ]  # fmt: skip
    for picture in ("ROC curve", "Confusion matrix"):
        assert page.get_by_alt_text(picture).evaluate("image => image.naturalWidth") > 0
    expect(page.locator(".mistakes figure")).to_have_count(min(12, int((~found.correct).sum())))
    expect(page.get_by_text("No pretrained weights were used")).to_be_visible()
    assert not re.search(r"\berm\b", page.inner_text("body"))


def test_a_hidden_target_is_scored_and_not_counted_as_learnt_from(fit, visit, shapes):
    outcome, _ = fit(shapes, "--target", "sand")
    said = answers(visit(CARD))
    assert "60 labelled images of 2 sites" in said["What it learnt from"]
    assert f"sand, which was hidden until the end, it got {outcome['target_accuracy']:.0f}%" in said[QUESTIONS[2]]


def test_with_one_site_it_says_that_no_other_was_tested(fit, visit, tmp_path):
    fit(make_dataset(tmp_path / "alone", domains=["ink"], count=30))
    assert "Any other site" in answers(visit(CARD))["What was not tested"]


def test_odd_names_stay_text_and_fit_a_phone_and_paper(fdg, fit, visit, tmp_path):
    outcome, _ = fit(make_dataset(tmp_path / "odd", domains=("<i>", "b" * 70), classes=ODD))
    fdg("eval", outcome["run"], "--report", "eval.html", "--analysis", "none")
    for file in (Path("eval.html"), CARD):
        page = visit(file, width=360, height=640)
        assert all(name in page.inner_text("body") for name in (*ODD, "<i>"))
        assert page.evaluate("document.documentElement.scrollWidth") == 360
    if shutil.which("pdftotext"):
        page.pdf(path="card.pdf", format="A4")
        sheets = subprocess.run(["pdftotext", "card.pdf", "-"], capture_output=True, text=True).stdout.split("\f")
        assert "What was not" in sheets[0]
        assert "Signature" in sheets[-2]


def test_eval_scores_a_run_of_fit_out_of_fold_and_draws_no_learning_curve(fdg, fit, visit, shapes):
    outcome, _ = fit(shapes)
    (scores,) = fdg("eval", outcome["run"], "--report", "eval.html", "--analysis", "none")["runs"]
    assert {name: part["accuracy"] for name, part in scores["by_domain"].items()} == pytest.approx(outcome["by_domain"])
    assert scores["caveat"] == "cross-validated on its sources"
    page = visit(Path("eval.html"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("digits probe")
    expect(page.get_by_alt_text("Training loss")).to_have_count(0)
    expect(page.get_by_alt_text("ROC curve")).to_be_visible()
