"""`fdg demo` as a function: augment, train and eval on drawn digits."""

import logging

from .augment.api import augment_dataset
from .data import demo_set
from .data.shards import Shards
from .evaluate.compare import RunEvaluation
from .report.evaluation import evaluate_runs
from .runtime.hardware import Hardware
from .runtime.progress import ProgressBar
from .spec.run_names import note_last
from .spec.runs import RunSpec
from .spec.workspace import UserConfig, Workspace
from .train.resolve import resolve
from .train.run import Trainer

log = logging.getLogger(__name__)


def run_demo(workspace: Workspace, device: str, progress: ProgressBar) -> list[RunEvaluation]:
    """The user's `fdg.toml` is not read, so that the demo is the same everywhere."""
    hardware, source = Hardware.choose(device), workspace.root / "sources" / "demo"
    log.info("1. augment: a demo set of written and printed digits, plain and on photos.")
    demo_set.write_demo_set(source)
    stored = augment_dataset(
        source, size=demo_set.SIZE, levels=0, device="cpu", workspace=workspace.root, progress=progress
    )

    log.info("2. train: the digits network on three domains, on %s in %s.", hardware.describe(), hardware.precision)
    trainer, runs = Trainer(workspace, Shards(workspace.shards / "demo"), hardware), []
    for method in ("erm", "highpass+tail"):
        choices = {"backbone": "digits", "recipe": "demo", "method": method, "target": demo_set.TARGET}
        recipe, settings = resolve("demo", choices, UserConfig())
        spec = RunSpec(dataset="demo", recipe=recipe, fingerprint=stored["fingerprint"], settings=settings)
        runs.append(trainer.train(spec, progress))
        note_last(workspace, runs[-1])

    log.info("3. eval: reload each run, and score it on the unseen domain.")
    return evaluate_runs([run.path for run in runs], device=device, workspace=workspace.root)["runs"]
