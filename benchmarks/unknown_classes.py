"""Measures how well `predict --abstain` rejects a class that was never trained on, at a site that was hidden.

python -m benchmarks.unknown_classes ~/PACS --candidates one_probe.toml   # <domain>/<class>/<image>
"""

import shutil
import tempfile
from pathlib import Path

import click
import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from fdgcli import augment_dataset, fit_model
from fdgcli.adapt.head import Head
from fdgcli.adapt.site import pooled_features
from fdgcli.data.shards import Shards
from fdgcli.evaluate.calibration import DEFAULT_ACCURACY
from fdgcli.evaluate.trained import Trained
from fdgcli.runtime.progress import no_progress
from fdgcli.spec.workspace import Workspace
from fdgcli.train.features import Features

COLUMNS = ("Rejected", "By the probability alone", "Others kept")


def store_without(folder: Path, unknown: str, workspace: Workspace) -> str:
    """The name of a dataset of all the other classes."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(folder, Path(scratch, f"without-{unknown}"), ignore=lambda *_: [unknown])
        return str(augment_dataset(copy, levels=0, workspace=workspace.root)["dataset"])


def measure(run: Trained, everything: Shards, site: str, unknown: str, workspace: Workspace) -> list[float]:
    """The percentages of `COLUMNS`, from the site's stored features and the run's two thresholds."""
    assert run.calibration and run.statistics
    rows = np.flatnonzero(everything.domains == everything.domain_names.index(site))
    features = pooled_features(Features(workspace, everything, run.network, run.spec.settings, no_progress), rows)
    probabilities = torch.tensor(Head.of(run.network).logits(features) / run.temperature).softmax(dim=1)
    is_unsure = (probabilities.amax(dim=1) < run.calibration.require_cut(DEFAULT_ACCURACY).threshold).numpy()
    abstains = is_unsure | (run.statistics.novelty(torch.tensor(features)) > run.statistics.threshold).numpy()
    is_unknown = everything.labels[rows] == everything.class_names.index(unknown)
    return [100 * part.mean() for part in (abstains[is_unknown], is_unsure[is_unknown], ~abstains[~is_unknown])]


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--candidates", type=click.Path(exists=True, dir_okay=False), help="For each fit.")
def main(folder: Path, candidates: str | None) -> None:
    """Leaves out each class in turn, and prints its means over the hidden sites, in percent."""
    workspace = Workspace.locate()
    stored = augment_dataset(folder, levels=0, name="all-classes")
    everything = Shards(workspace.shards / stored["dataset"])
    by_class = {}
    for unknown in everything.class_names:
        dataset, by_site = store_without(folder, unknown, workspace), []
        for site in everything.domain_names:
            run = Path(fit_model(dataset, target=[site], candidates=candidates)["run"])
            by_site.append(measure(Trained.load(run, torch.device("cpu")), everything, site, unknown, workspace))
        by_class[unknown] = np.mean(by_site, axis=0)
    table = Table("Left out", *COLUMNS)
    for name, figures in (*by_class.items(), ("Mean", np.mean(list(by_class.values()), axis=0))):
        table.add_row(name, *(f"{figure:.1f}" for figure in figures))
    Console(markup=False).print(table)


if __name__ == "__main__":
    main()
