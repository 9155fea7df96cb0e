"""Finds the run that a user names."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import FdgError
from ..files import write_bytes
from .runs import RunFolder
from .workspace import Workspace

log = logging.getLogger(__name__)

LAST = "last"

_MOST_LISTED = 10


def find_run(workspace: Workspace, text: str | os.PathLike[str]) -> Path:
    """The folder of the run that `text` names.

    Args:
        workspace: Whose runs are searched.
        text: A path, `last` for the run that the last command gave, or a part of a run's name that no other run has.

    Returns:
        The run's folder. The path of a file, such as one of weights, is returned as it is.

    Example:
        find_run(Workspace.locate(), "highpass-sketch-s0")
    """
    name = os.fspath(text)
    if not name:
        raise FdgError(f"The run's name is empty. Give its path, a part of its name, or '{LAST}'.")
    path = Path(name).expanduser()
    if path.is_file() or is_run(path):
        return path
    if path.name != name:
        if path.exists():
            return path  # Opening it says what it lacks.
        raise FdgError(f"The run {name} does not exist. fdg runs lists the runs.")
    if name == LAST:
        return _last(workspace)
    if is_run(workspace.runs / name):
        return workspace.runs / name
    matches = [folder for folder in run_folders(workspace) if name.casefold() in folder.name.casefold()]
    if len(matches) > 1:
        listed = [f"  {folder.name}" for folder in matches[:_MOST_LISTED]]
        listed += [f"  and {len(matches) - len(listed):,} more"] * (len(matches) > len(listed))
        raise FdgError("\n".join([f"'{name}' is in the names of {len(matches):,} runs. Give more of one:", *listed]))
    if not matches and not path.exists():
        raise FdgError(
            f"The path {name} does not exist, and no run in {workspace.runs} has it in its name. fdg runs lists them."
        )
    return matches[0] if matches else path


def run_folders(workspace: Workspace) -> list[Path]:
    """Every run's folder, finished or not, by name."""
    if not workspace.runs.is_dir():
        return []
    with os.scandir(workspace.runs) as entries:
        names = sorted(entry.name for entry in entries if entry.is_dir() and not entry.name.startswith("."))
    return [workspace.runs / name for name in names]


def is_run(path: Path) -> bool:
    return RunFolder(path).settings_file.exists() or RunFolder(path).finished


def note_last(workspace: Workspace, run: RunFolder) -> None:
    """Makes it the run that `last` names. A command calls this for the run that it gives, new or found finished."""
    try:
        write_bytes(workspace.last_run_file, os.fsencode(run.path.name))
    except OSError as error:  # The run itself is safe, so a read-only workspace must not fail the command.
        log.warning("'%s' may still name an earlier run (%s). Give this one by its name.", LAST, error.strerror)


def finished_last(runs: Iterable[RunFolder]) -> RunFolder | None:
    finished = (run for run in runs if run.finished)
    return max(finished, key=lambda run: run.result_file.stat().st_mtime_ns, default=None)


def _last(workspace: Workspace) -> Path:
    if workspace.last_run_file.exists():
        path = workspace.runs / os.fsdecode(workspace.last_run_file.read_bytes())
        if not is_run(path):
            raise FdgError(f"The {LAST} run, {path.name}, has been removed. Name another: fdg runs lists them.")
        return path
    # No command has given a run here yet: these were copied in, or an earlier release stored them.
    if not (run := finished_last(map(RunFolder, run_folders(workspace)))):
        raise FdgError(f"No run has finished in {workspace.runs}, so none is the {LAST}.")
    return run.path
