"""`fdg eval` as a function. It lives here, and not in evaluate/, because it also draws the figures and the page."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from ..data.sources.hints import Columns
from ..errors import FdgError, unknown
from ..evaluate import ANALYSES, subjects
from ..evaluate.abstention import decision_rule
from ..evaluate.compare import Comparison, RunEvaluation
from ..evaluate.seeds import OverSeeds
from ..evaluate.trained import Trained
from ..files import write_json
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..models.embed import precision_on
from ..runtime.hardware import Hardware
from ..spec.run_names import find_run
from ..spec.workspace import Workspace

log = logging.getLogger(__name__)


class Evaluation(TypedDict):
    runs: list[RunEvaluation]
    data: str | None
    same_images: bool  # Every run was scored on the same images, so the scores compare.
    over_seeds: list[OverSeeds]  # each setting's means, if some runs differ in their seed alone


def evaluate_runs(
    runs: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    data: str | os.PathLike[str] | None = None,
    layout: str | None = None,
    columns: Columns | None = None,
    positive: str | None = None,
    sensitivity: float | None = None,
    analysis: str | Iterable[str] = (),
    samples: int = 512,
    figures: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    plugins: Iterable[PluginSource] = (),
    device: str = "auto",
    precision: str = "auto",
    workspace: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores trained runs side by side, and explains them, as `fdg eval` does.

    Args:
        runs: One run or several, each by its folder, a part of its name, or "last".
        data: Labelled images to score on, in place of each run's own. Copies of what a run learnt from are left out.
        layout: What each level of the folders in `data` names, such as "domain/class".
        columns: The columns of a table in `data`, such as {"label": "dx"}.
        positive: A class to flag. Each run then gets an `operating_point`, with what it finds and its false alarms.
        sensitivity: The percentage of that class to find. The default is 95.
        analysis: "all", "none", or some of "frequency", "gap", "gradcam", "spectrum" and "cost".
            The default is all with `figures` or `report`, and else none.
        samples: How many images the analyses `frequency` and `spectrum` take.
        figures: A folder for the figures and their data.
        report: A file for one self-contained HTML page.
        plugins: Your own methods, as files or classes.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto" is the fastest that is safe here, and "float32" is exact. The analyses use float32.
        workspace: The folder that holds shards and runs.

    Returns:
        What `fdg eval --json` prints. Its `runs` are in the order given, and scores are in percent.

    Example:
        (scores,) = evaluate_runs("last", data="new_site/")["runs"]
        print(scores["accuracy"], scores["auc"], scores["class_metrics"])
    """
    groups = [analysis] if isinstance(analysis, str) else analysis
    wanted = {name.strip() for group in groups for name in group.split(",")} or {"all" if report or figures else "none"}
    for name in sorted(wanted.difference(ANALYSES, ("all", "none"))):
        raise unknown("analysis", name, ("all", "none", *ANALYSES))
    if (layout or columns) and not data:
        raise FdgError("--layout and --columns say how --data is to be read, so they need --data.")
    if samples < 1:
        raise FdgError(f"samples must be 1 or more, not {samples}.")
    place, registry, hardware = Workspace.locate(workspace), Registry(plugins), Hardware.choose(device)
    folders = [find_run(place, run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not folders:
        raise FdgError("Name one run or more to score.")
    hardware.tune()
    log.info("Device: %s, %s.", hardware.describe(), precision_on(hardware.device, precision))
    loaded = [Trained.load(folder, hardware.device, registry) for folder in folders]
    points = [decision_rule(run, place, positive=positive, sensitivity=sensitivity).operating_point for run in loaded]
    if data:
        examined = [subjects.on_files(run, place, Path(data), layout, columns) for run in loaded]
    else:
        examined = [subjects.on_own_data(run, place) for run in loaded]
    comparison = Comparison(examined, points, precision)
    for name in (name for name in ANALYSES if wanted & {name, "all"}):
        comparison.analyse(name, samples)
    evaluation = Evaluation(
        runs=[comparison.evaluation(label) for label in comparison.subjects],
        data=os.fspath(data) if data else None,
        same_images=comparison.same_images,
        over_seeds=comparison.over_seeds,
    )
    if figures or report:
        # Matplotlib takes a second to import.
        from .charts import draw_charts
        from .figures import save
        from .page import write_report

        drawn = draw_charts(comparison)
        if figures:
            for name, figure in drawn.items():
                save(figure, Path(figures, f"{name}.png"))
            write_json(Path(figures, "eval.json"), evaluation)
        if report:
            write_report(comparison, drawn, Path(report))
    return evaluation
