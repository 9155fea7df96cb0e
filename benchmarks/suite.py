"""The suite of sites: data sets with a real change of site, of which each site is hidden in turn."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean

import click
import numpy as np
import torch
from rich.console import Console
from rich.table import Table

from fdg_kernels.definitions import Floats, Ints
from fdgcli import augment_dataset, fit_model
from fdgcli.adapt.self_training import UNLABELLED, SelfTraining
from fdgcli.data.shards import Shards
from fdgcli.data.splits import relabel
from fdgcli.evaluate.trained import Trained
from fdgcli.models.backbones import initial_backbone
from fdgcli.models.network import Network
from fdgcli.runtime.hardware import Hardware
from fdgcli.spec.settings import Settings
from fdgcli.spec.workspace import UserConfig, Workspace
from fdgcli.train.features import Features
from fdgcli.train.resolve import resolve

Figures = Iterator[tuple[str, float]]  # A name may come many times, and its mean is shown.


@dataclass
class DataSet:
    source: Path

    @cached_property
    def shards(self) -> Shards:
        return Shards(Workspace.locate().shards / augment_dataset(self.source, levels=0)["dataset"])

    @cached_property
    def siglip(self) -> Floats:
        """What the script reads."""
        return self.frozen("vit_base_patch16_siglip_224")

    def frozen(self, backbone: str) -> Floats:
        """Every image's features at unit length. They are computed once, for fdg too."""
        choices = {"backbone": backbone, "recipe": "probe", "method": "erm"}
        settings = resolve("", choices, UserConfig())[1]
        network = Network(initial_backbone(settings, 1, None, Workspace.locate())[0], settings, ("any",), ())
        features = self.features(network.to_device(Hardware.choose().device), settings, np.arange(len(self.shards)))
        return torch.nn.functional.normalize(features).numpy()

    def features(self, network: Network, settings: Settings, rows: Ints) -> torch.Tensor:
        return Features(Workspace.locate(), network, settings, "auto").pooled_of(self.shards, rows).cpu()


class HiddenSite:
    """What `fit` made without the site, and what its head reads and answers there."""

    def __init__(self, data: DataSet, name: str, **options: object) -> None:
        self.data, shards = data, data.shards
        self.outcome = fit_model(shards.folder.name, target=[name], **options)
        self.run = Trained.load(Path(self.outcome["run"]), Hardware.choose().device)
        labels = relabel(shards.class_names, self.run.result.classes)[shards.labels]
        is_here = shards.domains == shards.domain_names.index(name)
        self.rows, self.source_rows = np.flatnonzero(is_here & (labels >= 0)), np.flatnonzero(~is_here)
        self.truths, self.source_truths = labels[self.rows], labels[self.source_rows]
        self.features = data.features(self.run.network, self.run.spec.settings, self.rows)
        self.training = SelfTraining.of(self.run, self.features)
        self.logits = self.training.head(self.training.inputs)
        self.class_count = self.logits.shape[1]

    def labels_of(self, asked: Ints) -> Ints:
        """As `adapt` holds them, when only these images have one."""
        return np.where(np.isin(np.arange(len(self.truths)), asked), self.truths, UNLABELLED)


def balanced(truths: Ints, guesses: Ints) -> float:
    return 100 * fmean(np.mean(guesses[truths == label] == label) for label in np.unique(truths))


def report(sources: Sequence[Path], measure: Callable[[DataSet], Figures], output: Path | None) -> None:
    """Prints each figure's mean for each set, and over the sets."""
    means: dict[str, dict[str, float]] = defaultdict(dict)
    for source in sources:
        figures = defaultdict(list)
        for name, value in measure(DataSet(source)):
            figures[name].append(value)
        for name, values in figures.items():
            means[name][source.stem] = round(fmean(values), 2)
        if output:
            output.write_text(json.dumps(means, indent=1) + "\n")
    table = Table("", *(source.stem for source in sources), "Mean")
    for name, by_set in means.items():
        cells = (f"{by_set[source.stem]:.1f}" if source.stem in by_set else "" for source in sources)
        table.add_row(name, *cells, f"{fmean(by_set.values()):.1f}")
    Console(width=None if Console().is_terminal else 200, markup=False).print(table)


def suite_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.argument("sources", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path)),
        click.option("--budget", default="10m", show_default=True, help="Of each fit."),
        click.option("--candidates", type=click.Path(exists=True, dir_okay=False), help="For each fit."),
        click.option("--draws", type=click.IntRange(1), default=20, show_default=True, help="At each site."),
        click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Write the figures as JSON."),
    ):
        command = option(command)
    return command
