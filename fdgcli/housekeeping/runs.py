"""`fdg runs` as a function."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import FdgError, unknown
from ..files import read_versioned
from ..spec.base import flatten
from ..spec.migrations import migrate_run_spec
from ..spec.run_names import run_folders
from ..spec.runs import NO_TARGET, RUN_FORMAT, RunFolder
from ..spec.settings import Recipe, as_text
from ..spec.workspace import Workspace
from .folders import has_hash, is_locked, sizes_in

STATES = ("finished", "running", "stopped", "failed", "damaged")
IN_THE_NAME = ("dataset", "backbone", "method", "target", "seed")

# Runs that differ in one of these differ in many settings, which then go without saying.
_GROUPS = ("dataset", "backbone", "recipe")
_SORTS = {"name": "run", "time": "time", "size": "bytes", "state": "state"}
_SORTS |= {score: score for score in ("val_accuracy", "target_accuracy")}


@dataclass
class ListedRun:
    run: str  # its folder
    state: str
    bytes: int
    time: float  # when it finished or, if it has not, when it last changed; in seconds since 1970
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key, with its dataset and its recipe
    differences: dict[str, Any] = field(default_factory=dict)  # the settings that tell it from the others listed
    val_accuracy: float | None = None
    trained_on_validation: bool = False  # It or an earlier run did, so `val_accuracy` says nothing of new images.
    target_accuracy: float | None = None
    seen_targets: list[str] = field(default_factory=list)  # held out, but seen by the run that it started from
    problem: str = ""  # why it failed, or what is damaged


def list_runs(
    parts: Iterable[str] = (),
    *,
    where: Mapping[str, Any] | None = None,
    states: Collection[str] = (),
    sort: str = "time",
    reverse: bool = False,
    workspace: str | os.PathLike[str] | None = None,
) -> list[ListedRun]:
    """The workspace's runs, finished or not. It reads no weights, so it does not notice damage inside them.

    Args:
        parts: Only the runs with all of these in their names.
        where: Only the runs with these values, by the dotted key of a setting, `dataset` or `recipe`.
        states: Only the runs in one of these `STATES`.
        sort: `time`, `name`, `size`, `state`, `val_accuracy`, `target_accuracy`, or a setting.
        reverse: Puts the largest first. Runs without the value come last either way, after any validation scores of
            images that were trained on.
        workspace: The default is $FDG_WORKSPACE, or ./fdg-workspace.

    Returns:
        One `ListedRun` for each.

    Example:
        best = list_runs(where={"dataset": "pacs"}, sort="val_accuracy", reverse=True)[0].run
    """
    wanted, where = [part.casefold() for part in parts], where or {}
    folders = run_folders(Workspace.locate(workspace))
    runs = [run for path in folders if all(part in path.name.casefold() for part in wanted) and (run := _read(path))]
    known = {"dataset", "recipe", *Recipe.model_fields}.union(*(run.settings for run in runs))
    for key in (*where, *([] if sort in _SORTS else [sort])):
        if runs and key not in known:
            raise unknown("setting", key, known.union(_SORTS) if key == sort else known)
    runs = [
        run
        for run in runs
        if (not states or run.state in states) and all(_is(run.settings.get(key), where[key]) for key in where)
    ]
    _mark_differences(runs)

    def value(run: ListedRun) -> Any:
        return getattr(run, _SORTS[sort]) if sort in _SORTS else run.settings.get(sort)

    in_order = sorted((run for run in runs if value(run) is not None), key=value, reverse=reverse)
    if sort == "val_accuracy":
        in_order.sort(key=lambda run: run.trained_on_validation)
    return in_order + [run for run in runs if value(run) is None]


def _read(path: Path) -> ListedRun | None:
    """None for a folder that is no run. `RunFolder.spec` would take many times as long as reading the plain JSON."""
    folder = RunFolder(path)
    sizes = sizes_in(path)
    names, finished = sizes.keys(), "result.json" in sizes
    try:
        changed = (folder.result_file if finished else path).stat().st_mtime
    except OSError:  # It has just been removed.
        return None
    run = ListedRun(str(path), "stopped", sum(sizes.values()), changed)
    if not (finished or "settings.json" in names or has_hash(path)):
        return None
    try:
        if finished or "settings.json" in names:
            run.settings = _settings_of(folder)
        if finished:
            result = folder.result()
            run.state, run.seen_targets = "finished", list(result.seen_targets)
            run.val_accuracy, run.target_accuracy = result.val_accuracy, result.target_accuracy
            run.trained_on_validation = run.settings["train_on_validation"] or result.earlier_trained_on_validation
            if lost := sorted({"model.safetensors", *result.checksums} - names):
                raise FdgError(f"{path / lost[0]} is missing.")
        elif is_locked(path):
            run.state = "running"
        elif "failure.txt" in names:
            run.state, run.problem = "failed", folder.failure_file.read_text(errors="replace").strip()
    except (FdgError, OSError) as error:
        run.state, run.problem = "damaged", str(error)
    return run


def _settings_of(folder: RunFolder) -> dict[str, Any]:
    try:
        content = migrate_run_spec(read_versioned(folder.settings_file, RUN_FORMAT))
        settings = {key: value for key, value in flatten(content["settings"]).items() if "text_hash" not in key}
        settings["target"] = ",".join(settings["target"]) or NO_TARGET
    except (LookupError, TypeError, AttributeError):
        raise FdgError(f"{folder.settings_file} is damaged: it does not hold a run's settings.") from None
    beside = ("dataset", "recipe", "fingerprint", "ranks", "weights_digest", "adaptation")
    facts = flatten({key: content[key] for key in beside if content.get(key) is not None})
    facts.pop("adaptation.labelled_checksums", None)  # One for each image, and no use to a reader.
    return facts | settings


def _is(value: Any, wanted: Any) -> bool:
    with suppress(TypeError, ValueError):
        if not isinstance(value, str):
            return float(value) == float(wanted)
    return value is not None and as_text(value).casefold() == as_text(wanted).casefold()


def _mark_differences(runs: Sequence[ListedRun]) -> None:
    groups = defaultdict(list)
    for run in runs:
        groups[repr([run.settings.get(key) for key in _GROUPS])].append(run)
    overall = [key for key in _varying(runs) if key in (*IN_THE_NAME, *_GROUPS)]
    for group in groups.values():
        keys = overall + _varying(group)
        for run in group:
            run.differences = {key: run.settings[key] for key in keys if key in run.settings}


def _varying(runs: Sequence[ListedRun]) -> list[str]:
    """The settings with several values. A method's options count only among the runs that have the method."""
    first: dict[str, Any] = {}
    return list(
        {key: 0 for run in runs for key, value in run.settings.items() if first.setdefault(key, value) != value}
    )
