import os
from pathlib import Path

import pytest

from fdgcli import FdgError
from fdgcli.spec.run_names import find_run
from fdgcli.spec.workspace import Workspace


@pytest.fixture
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace = Workspace(tmp_path / "workspace")
    for name, finished_at in {"pacs-erm-s1": 300, "pacs-erm-s10": 100, "pacs-tail-s1": None}.items():
        (folder := workspace.runs / name).mkdir(parents=True)
        (folder / "settings.json").write_text("{}")
        if finished_at:
            (folder / "result.json").write_text("{}")
            os.utime(folder / "result.json", (finished_at, finished_at))
    return workspace


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("last", "pacs-erm-s1"),
        ("pacs-erm-s1", "pacs-erm-s1"),
        ("S10", "pacs-erm-s10"),
        ("tail", "pacs-tail-s1"),
        ("workspace/runs/pacs-erm-s10/", "pacs-erm-s10"),
    ],
)
def test_a_run_is_named_by_its_path_by_a_part_of_its_name_or_as_the_last(place, text, name):
    assert find_run(place, text).resolve() == place.runs / name


def test_a_file_is_taken_as_it_is_and_a_folder_of_images_hides_no_run(place, tmp_path):
    (tmp_path / "erm").touch()
    (tmp_path / "tail").mkdir()
    assert find_run(place, "erm").resolve() == tmp_path / "erm"
    assert find_run(place, "tail") == place.runs / "pacs-tail-s1"


@pytest.mark.parametrize(
    ("text", "message"),
    [("erm", "2 runs.*\n  pacs-erm-s1\n  pacs-erm-s10$"), ("vlcs", "no run"), ("a/b", "not exist"), ("", "empty")],
)
def test_a_name_of_several_runs_or_of_none_is_refused(place, text, message):
    with pytest.raises(FdgError, match=message):
        find_run(place, text)


def last(workspace):
    return str(find_run(Workspace(workspace), "last"))


def test_last_is_the_run_that_the_last_command_gave_even_if_it_found_it_finished(fdg, prepared, shapes, workspace):
    Path("table.toml").write_text('title = ""\nseeds = 1\nrows = [{ label = "a", set = { method = "gaussian" } }]')
    Path("candidates.toml").write_text('candidates = [{ backbone = "digits" }]')
    probe = ("--recipe", "probe", "--backbone", "digits", "--target", "sand")
    parent = fdg("train", *probe, "--method", "erm")["runs"][0]["run"]
    commands = {
        "erm-sand": ("train", *probe, "--method", "erm"),
        "adapted": ("adapt", parent, shapes / "sand"),
        "none": ("fit", "shapes", "--candidates", "candidates.toml"),
        "gaussian": ("ablate", "shapes", "--table", "table.toml", *probe, "--jobs", 1),
    }
    first_time = {}
    for word, command in commands.items():
        fdg(*command)
        assert word in first_time.setdefault(word, last(workspace))
    for word, command in commands.items():
        fdg(*command)
        assert last(workspace) == first_time[word]


def test_last_never_moves_on_to_a_run_that_no_command_gave(fdg, prepared, workspace):
    other, mine = (fdg.train("--set", "steps=1", "--seed", seed)["run"] for seed in (0, 1))
    Path(other, "result.json").touch()  # as when a sweep finishes a run in the background
    assert last(workspace) == mine
    fdg("clean", mine)
    assert f"{Path(mine).name}, has been removed" in fdg.fails("eval", "last")
