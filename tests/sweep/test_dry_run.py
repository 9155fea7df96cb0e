"""`ablate --dry-run` says how long the runs will take."""

from pathlib import Path

import pytest

from fdgcli.train import forecast

from .test_sweep import TABLE

DRY_RUN = ("ablate", "--table", "mine.toml", "--device", "cpu", "--dry-run")
# For a run of `TABLE` without a view: 12 steps, and 2 validations of 6 images and the target's 30, timed on 54.
SECONDS = 12 + (2 * 6 + 30) / 54


@pytest.fixture
def timings(prepared, monkeypatch):
    """Every step, and every scoring of the timed images, takes a second."""
    Path("mine.toml").write_text(TABLE % '{ label = "long", set = { method = "erm", epochs = 20_000, lr = 0.1 } }')
    calls = []
    monkeypatch.setattr(forecast, "_seconds_of", lambda work: calls.append(work()) or 1.0)
    return calls


def test_the_time_is_that_of_the_missing_runs(fdg, timings, workspace):
    short = (*DRY_RUN, "--rows", "erm,gaussian", "--seeds", 3)
    assert fdg(*short)["expected_seconds"] == pytest.approx(6 * SECONDS)
    assert not any(workspace.glob("runs/*"))
    fdg(*DRY_RUN[:-1], "--rows", "erm", "--jobs", 1)
    assert fdg(*short)["expected_seconds"] == pytest.approx(5 * SECONDS)
    assert "Expected time: about 64 seconds for 5 runs." in fdg.invoke(*short).stdout
    assert fdg(*DRY_RUN, "--rows", "erm")["expected_seconds"] == 0


def test_rows_of_one_speed_share_a_timing_but_not_their_length(fdg, timings):
    printed = fdg.invoke(*DRY_RUN, "--rows", "erm,long", "--seeds", 2).stdout
    assert len(timings) == 2  # the scoring and the step
    assert "about 3 days for 4 runs. For a quick version, add: --recipe quick --seeds 1" in printed


@pytest.mark.parametrize(("slots", "rounds"), [(["cpu"] * 4, 4), (["cuda:0", "cuda:1"] * 2, 2), (range(8), 1)])
def test_only_further_gpus_shorten_it(fdg, timings, monkeypatch, slots, rounds):
    monkeypatch.setattr("fdgcli.sweep.dry_run.device_slots", lambda *_: slots)
    assert fdg(*DRY_RUN, "--rows", "erm", "--seeds", 4)["expected_seconds"] == pytest.approx(rounds * SECONDS)


def test_what_cannot_be_timed_is_counted_and_explained(fdg, timings):
    Path("mine.toml").write_text(TABLE % '{ label = "odd", set = { method = "coral", batch_size = 2 } }')
    outcome = fdg(*DRY_RUN, "--rows", "erm,odd")
    assert (outcome["expected_seconds"], outcome["untimed"]) == (pytest.approx(SECONDS), 1)
    assert "1 run of coral could not be timed. 'coral' needs 2 images" in fdg.stderr
    assert fdg(*DRY_RUN, "--launcher", "slurm")["expected_seconds"] is None
    assert "compute node" in fdg.stderr
    assert fdg("ablate", "--table", "tail", "--dry-run")["untimed"] == 120
    assert "first run: fdg augment pacs" in fdg.stderr
