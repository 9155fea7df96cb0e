import shutil
from pathlib import Path

import pytest

from ..support import make_dataset

ONE_STEP = ("--set", "steps=1", "--method", "erm")


@pytest.mark.parametrize("size", [32, 40])
def test_a_domain_that_an_ancestor_saw_is_known_under_another_name(fdg, prepared, shapes, workspace, size):
    grandparent = fdg.train(*ONE_STEP)["run"]
    shutil.rmtree(prepared)
    other = make_dataset(Path("other"), domains=("east", "north", "sand"), seed=1)
    shutil.copytree(shapes / "ink", other / "west")
    fdg("augment", other, "--size", size, "--levels", 0)
    parent = fdg.train(*ONE_STEP, "--weights", grandparent, "--target", "west")
    assert parent["seen_targets"] == ["west"] and "trained on west" in fdg.stderr
    assert fdg.train(*ONE_STEP, "--weights", "last", "--target", "west")["seen_targets"] == ["west"]
    assert fdg.train(*ONE_STEP, "--weights", grandparent)["seen_targets"] == []


def test_a_head_that_reads_a_map_of_another_size_starts_anew(fdg, prepared):
    earlier = fdg.train("--set", "steps=1")
    later = fdg.train("--set", "steps=1", "--set", "image_size=16", "--weights", earlier["run"])
    assert "These parts of the earlier run do not fit this network, and are left out: head." in later["notes"]
