"""`fdg adapt` as a function."""

import os
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import FdgError
from ..evaluate.trained import Trained
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..runtime.hardware import Hardware
from ..runtime.progress import ProgressBar, no_progress
from ..spec.run_names import find_run, note_last
from ..spec.runs import RunFolder
from ..spec.workspace import Workspace
from ..train.features import Features
from ..train.head import classifiers
from .ask import write_questions
from .labels import read_labels
from .mix import stated_mix
from .run import adapt, store, unadapted
from .site import Site, site_files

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
    started, place, places = time.monotonic(), Workspace.locate(workspace), _paths(images)
    named = RunFolder(find_run(place, run).absolute())
    spec, files = named.spec(), site_files(places)
    given = read_labels(_paths(labels or ()), files, places, named.result().classes)
    if ask is not None:
        return write_questions(files, {label.file for label in given}, ask, named, Path(output or "ask.csv"))

    hardware = Hardware.choose(device, "float32")
    hardware.tune()
    parent = Trained.load(unadapted(named, place).path, hardware.device, Registry(plugins))
    if any(layer.bias is None for layer in classifiers(parent.network)):
        raise FdgError(f"adapt changes the last layer's bias, and {spec.settings.backbone} has none.")
    stated = None if mix is None else stated_mix(mix, parent, place)
    site = Site.read(files, given, named, Features(place, parent.network, spec.settings, precision), progress)
    adapted = adapt(parent, site, stated, place)
    if not adapted.head and named.weights_checksum() != parent.folder.weights_checksum():
        raise FdgError(
            f"{named.path.name} is adapted to a site already, and without --mix or --labels there is nothing to "
            f"learn. If these images are of that site, use it as it is. If not, use {parent.name}."
        )
    facts = {"device": hardware.describe(), "seconds": time.monotonic() - started}
    note_last(place, folder := store(parent, site, stated, adapted, place, precision, facts))
    expected = adapted.calibration and adapted.calibration.expectation
    return {
        "run": str(folder.path),
        "changed": bool(adapted.head),
        "account": adapted.account,
        "images": len(site.given),
        "labels": len(site.labelled),
        "expected_accuracy": expected and expected.accuracy,
        "interval": expected and [expected.low, expected.high],
        "basis": expected and expected.basis,
    }


def _paths(given: PathLike | Iterable[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [*map(Path, given)]
