"""A run says what it really trained with, and is still found by what was asked for."""

from pathlib import Path

from fdgcli.spec.runs import RunFolder

QUICK = ("--backbone", "digits", "--recipe", "quick", "--method", "erm", "--set", "least_steps=2")
QUICK += ("--target", "neon,sand")  # One source has too few images to show that a distortion is safe.


def used(run):
    settings = RunFolder(Path(run["run"])).spec().used_settings
    return settings.flip, settings.jitter, settings.greyscale


def test_distortions_that_were_dropped_are_reported_as_off(fdg, prepared):
    (run,) = fdg("train", *QUICK)["runs"]
    assert used(run) == (False, 0, 0)
    assert fdg("train", *QUICK)["runs"] == [run]


def test_the_advised_flag_keeps_a_distortion(fdg, prepared):
    (note,) = [note for note in fdg("train", *QUICK)["runs"][0]["notes"] if note.startswith("Trained without")]
    (run,) = fdg("train", *QUICK, *note.rpartition(" add ")[2].removesuffix(".").split())["runs"]
    assert used(run) == (True, 0.4, 0.1)
