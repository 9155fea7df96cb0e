"""`run_table`, and what a table must say about its numbers."""

import csv
import json
import logging
import shutil
import warnings
from pathlib import Path

import pytest

from fdgcli import FdgError
from fdgcli.spec.migrations import migrate_result
from fdgcli.spec.runs import RunFolder
from fdgcli.sweep.run_table import run_table
from fdgcli.sweep.task import Task

from ..support import DOMAINS, make_dataset

TABLE = """
title = "Mine"
seeds = 1
set = { backbone = "digits", recipe = "demo", image_size = 16, batch_size = 8, steps = 2 }
columns = [{ label = "Sand", target = "sand" }, { label = "Ink", target = "ink" }]
rows = [{ label = "Plain", set.method = "erm" }, { label = "Ours", set.method = "%s" }]
"""
PLUGIN = """
from fdgcli import Method

class Mine(Method):
    '''A penalty.'''

    name = "mine"

    def penalty(self, *_):
        return %s
"""


@pytest.fixture
def table(prepared):
    Path("mine.toml").write_text(TABLE % "tail")
    return Path("mine.toml")


def test_it_returns_what_the_command_prints(fdg, table):
    assert (run_table(table, dry_run=True).runs, list(Path().glob("workspace/tables"))) == (4, [])
    result = run_table(table, target="sand", device="cpu", lr=1e-3)
    printed = fdg("ablate", "--table", table, "--target", "sand", "--lr", 1e-3)
    assert (result.done, result.files) == (2, printed["files"])
    assert [row.cells[0].mean for row in result.rows] == [row["cells"][0]["mean"] for row in printed["rows"]]
    for wrong, message in ({"seeds": 0}, "seeds"), ({"slurm": {"minute": 1}}, "'minutes'"), ({"lrr": 1}, "'lr'"):
        with pytest.raises(FdgError, match=message):
            run_table(table, **wrong)


def test_an_edited_plugin_is_named_and_the_finished_table_stays(table, caplog):
    table.write_text(TABLE % "mine")
    Path("before.py").write_text(PLUGIN % "0.0")
    Path("after.py").write_text(PLUGIN % "1.0")
    finished = run_table(table, target="sand", plugins=["before.py"], device="cpu")
    texts = [Path(file).read_text() for file in finished.files]
    edited = run_table(table, target="sand", plugins=["after.py"], report_only=True)
    assert (finished.done, edited.done) == (2, 1) and "plug-in 'mine' has changed" in edited.caption[-1]
    assert "plug-in 'mine' has changed" in caplog.text and Path(edited.files[0]).name == "mine-incomplete.md"
    assert [Path(file).read_text() for file in finished.files] == texts


def test_a_target_that_the_weights_have_seen_is_marked_in_every_format(fdg, table):
    earlier = fdg.train("--method", "erm", "--set", "steps=1", "--set", "image_size=16")  # It holds sand out.
    result = run_table(table, weights="last", device="cpu")
    assert [[cell.seen_target for cell in row.cells] for row in result.rows] == [[False, True, True]] * 2
    markdown, table_csv, tex, table_json = (Path(file).read_text() for file in result.files)
    assert markdown.count("‡") == tex.count(r"\ddag") == 4 + 1 + 1 and "earlier run that trained on ink" in markdown
    assert [line["seen_target"] for line in csv.DictReader(table_csv.splitlines())] == ["False", "True", "True"] * 2
    assert json.loads(table_json)["rows"][1]["difference"]["seen_target"]
    assert not [cell for cell in tex.split("&") if r"\textbf" in cell and r"\ddag" in cell]

    of_format_1 = earlier | {"format": 1, "earlier_sources": ["ink", "sand"]}
    assert migrate_result(of_format_1)["seen_targets"] == ["sand"]


def test_the_caption_counts_copies_and_names_a_method_that_only_the_recipe_gives(fdg, table, shapes, workspace):
    shutil.copy(shapes / "ink/bar/000.png", shapes / "sand/bar/copy.png")
    fdg("augment", shapes, "--decoder", "cpu", "--backend", "cpu")
    (workspace / "fdg.toml").write_text('[recipes.mine]\nextends = "demo"\nmethod = "tail"')
    table.write_text((TABLE % "").replace(', set.method = ""', ""))
    caption = " ".join(run_table(table, target="sand", recipe="mine", device="cpu").caption)
    assert "With sand held out, 1 of the 31 target images are copies" in caption
    assert "name no method, so they have the default, tail: Ours." in caption and "method=tail" in caption


def test_leaving_a_source_out_scores_no_class_that_it_alone_has(fdg, table, tmp_path):
    source = tmp_path / "uneven"
    for seed, domain in enumerate(DOMAINS):
        make_dataset(source, [domain], ["bar", "disc", "ring"][: 3 if domain == "ink" else 2], seed=seed)
    fdg("augment", source, "--size", 16, "--levels", 0, "--decoder", "cpu", "--backend", "cpu")
    options = {"target": "sand", "rows": "Plain", "trials": 2, "selection": "leave-one-out", "head_fit": 54}
    (chosen,) = run_table(table, device="cpu", **options).selections
    runs = [RunFolder(path) for path in Path("workspace/runs").iterdir()]
    lr = RunFolder(Path(chosen.run)).spec().settings.lr
    left_out = {run.result().target: run.result().target_accuracies for run in runs if run.spec().settings.lr == lr}
    on_ink, on_neon = left_out["ink,sand"]["ink"], left_out["neon,sand"]["neon"]
    assert on_ink > 0 and chosen.score == pytest.approx((on_ink * 30 / 20 + on_neon) / 2)


def test_a_workers_warnings_reach_the_user(table, monkeypatch, caplog):
    def in_a_worker(launcher):
        """The task is called as a process of its own calls it, and nothing that it logs gets out."""
        task, logger = launcher._waiting.popleft(), logging.getLogger("fdgcli")
        with monkeypatch.context() as patch, warnings.catch_warnings():
            patch.setattr(logger, "propagate", False)
            patch.setattr(logger, "handlers", [])
            Task.__call__(task)
        return [(task, "")]

    monkeypatch.setattr("fdgcli.sweep.local.InProcessLauncher.poll", in_a_worker)
    warn = logging.getLogger("fdgcli.runtime").warning
    monkeypatch.setattr("fdgcli.runtime.hardware.Hardware.tune", lambda _: warn("The kernels were rejected."))
    assert run_table(table, target="sand", rows="Plain", device="cpu").done == 1
    assert "The kernels were rejected." in caplog.text and not list(Path().glob("workspace/runs/*/warnings.json"))


def test_a_sweep_follows_the_folder_that_the_trainer_uses(table, monkeypatch, caplog):
    """The weights behind a name change between the plan and the run."""
    digest = ["first"]
    for module in ("models.backbones", "train.run"):
        monkeypatch.setattr(f"fdgcli.{module}.weights_digest", lambda *_: digest[0])
    options = {"target": "sand", "rows": "Plain", "device": "cpu"}
    run_table(table, **options)
    (unfinished,) = Path("workspace/runs").iterdir()
    (unfinished / "result.json").unlink()
    monkeypatch.setattr("fdgcli.runtime.hardware.Hardware.tune", lambda _: digest.insert(0, "second"))
    result = run_table(table, **options)
    assert (result.done, result.failed) == (1, {}) and "Failed" not in caplog.text
    assert len(list(unfinished.parent.iterdir())) == 2 and not (unfinished / "failure.txt").exists()
