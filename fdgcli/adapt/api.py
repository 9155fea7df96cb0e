"""`fdg adapt` as a function."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import FdgError
from ..evaluate.calibration import Calibration
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..runtime.hardware import Hardware
from ..runtime.progress import ProgressBar, no_progress
from ..spec.run_names import find_run, note_last
from ..spec.runs import RunFolder
from ..spec.workspace import Workspace
from ..train.lineage import labelled_at_site
from .ask import MOST_ASKED, require_new, write_questions
from .labels import read_labels
from .run import adapt_run
from .site import site_files

PathLike = str | os.PathLike[str]


def adapt_model(
    run: PathLike,
    images: PathLike | Iterable[PathLike],
    *,
    mix: str | Mapping[str, float] | None = None,
    labels: PathLike | Iterable[PathLike] | None = None,
    ask: int | None = None,
    output: PathLike | None = None,
    plugins: Iterable[PluginSource] = (),
    device: str = "auto",
    precision: str = "auto",
    workspace: PathLike | None = None,
    progress: ProgressBar = no_progress,
) -> dict[str, Any]:
    """Makes a new run for one site from its images, or picks some of them to label, as `fdg adapt` does.

    Args:
        run: The folder of a finished run, a part of its name, or "last". It is left as it is.
        images: The site's files, and folders that are searched at any depth. No name is read as a label.
        mix: The rough share of each class at the site: "even", "sources", "good=95,worn=5", or such a dict.
            A class that is left out is absent there. With neither this nor labels, the model stays as it is.
        labels: CSV files with the columns `path` and `label`, as `ask` writes them. Empty labels are passed over.
        ask: Write so many images to label into `output`, and make no run. Those in `labels` are not asked again.
        output: The CSV file for `ask`, which must not exist. By default it is ask.csv.
        plugins: Your own methods, as files or classes.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: Of the features. "auto" is the fastest that is safe here.
        workspace: The folder that holds shards and runs.
        progress: Shows the progress.

    Returns:
        What `fdg adapt --json` prints: `run`, `changed`, `account`, `images`, `labels`, `expected_accuracy`,
        `interval` and `basis`. The last three are None where nothing is known. With `ask`, it is `output`, `sheet`
        and `asked`.

    Example:
        adapt_model("last", "new_site/", mix={"good": 95, "worn": 5})
        adapt_model("last", "new_site/", ask=40, output="ask.csv")
        ...  # Fill in the labels.
        print(adapt_model("last", "new_site/", labels="ask.csv")["interval"])
    """
    if ask is None and output is not None:
        raise FdgError("--output names the table that --ask writes. Add --ask 40, or leave it out to make a run.")
    table = Path(output or "ask.csv")
    if ask is not None:
        if not 1 <= ask <= MOST_ASKED:
            raise FdgError(f"--ask takes a number from 1 to {MOST_ASKED:,}, not {ask}.")
        require_new(table)
    place, places = Workspace.locate(workspace), _paths(images)
    parent = RunFolder(find_run(place, run).absolute())
    parent.spec()  # It says best what is wrong with a folder that is no run.
    result, files = parent.result(), site_files(places)
    given = read_labels(_paths(labels or ()), files, places, result.classes)
    if ask is not None:
        kept = labelled_at_site(parent).tolist()
        asked, sheet = write_questions(files, {label.file for label in given}, ask, result, table, kept)
        return {"output": str(table), "sheet": str(sheet), "asked": [*map(str, asked)]}

    hardware = Hardware.choose(device, "float32")
    hardware.tune()
    adapted = adapt_run(parent, files, given, mix, place, hardware, precision, Registry(plugins), progress)
    note_last(place, adapted)
    return _describe(adapted)


def _paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [*map(Path, given)]


def _describe(run: RunFolder) -> dict[str, Any]:
    result, adaptation, calibration = run.result(), run.spec().adaptation, Calibration.read(run)
    assert adaptation
    expected = calibration and calibration.expectation
    return {
        "run": str(run.path),
        "changed": result.checksums[run.weights_file.name] != adaptation["parent_weights"],
        "account": result.notes[-1],
        "images": adaptation["images"],
        "labels": adaptation["labels"],
        "expected_accuracy": expected and expected.accuracy,
        "interval": expected and [expected.low, expected.high],
        "basis": expected and expected.basis,
    }
