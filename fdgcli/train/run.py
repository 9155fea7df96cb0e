"""One run from its settings to its result: build, train, select, and only then score the target."""

import logging
import platform
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ..data.shards import Shards
from ..data.splits import Split, split_for
from ..errors import FdgError
from ..files import exclusive, write_json
from ..methods.registry import Registry
from ..models.backbones import initial_backbone, weights_digest
from ..models.checkpoints import write_state
from ..models.network import Network
from ..runtime.hardware import Hardware
from ..runtime.progress import ProgressBar, no_progress
from ..spec.runs import Result, RunFolder, RunSpec
from ..spec.settings import Settings
from ..spec.weights_source import run_of
from ..spec.workspace import Workspace
from ..version import __version__
from . import notes
from .balance import sampled
from .lineage import Seen, trained_on
from .record import Recorder
from .run_index import RunIndex
from .stages import Work, run_stages
from .take_over import take_over

log = logging.getLogger(__name__)

_LIBRARIES = ("torch", "torchvision", "timm", "numpy", "numba", "h5py", "pillow")


@dataclass(frozen=True)
class Trainer:
    """What runs on one dataset share, and that is no part of their identity."""

    workspace: Workspace
    shards: Shards
    hardware: Hardware
    registry: Registry = field(default_factory=Registry)
    weights_file: Path | None = None
    tensorboard: bool = False
    precision: str | None = None  # of a probe's features

    def train(self, spec: RunSpec, progress: ProgressBar = no_progress) -> RunFolder:
        """Starts the run, resumes it, or finds it finished."""
        if spec.fingerprint != self.shards.manifest.fingerprint:
            raise FdgError(f"The shards of {spec.dataset} changed after this run was planned. Repeat the command.")
        self.hardware.tune()
        settings, folder = spec.settings, self._folder_of(spec)
        if self.hardware.gather(folder.finished)[0]:
            folder.check()
            log.info("Already trained: %s", folder.path)
            return folder
        split = sampled(self.shards, split_for(self.shards, settings), settings.most_images)
        if settings.train_on_validation:
            split = replace(split, train=split.source_rows)
        torch.manual_seed(settings.seed)
        backbone, weights = initial_backbone(settings, len(split.classes), self.weights_file, self.workspace)
        spec = spec.model_copy(update={"weights_digest": weights_digest(settings, self.workspace)})
        folder = self._folder_of(spec)  # Loading the weights may have fetched other ones.
        work = self.start(settings, split, backbone, Recorder(folder, self.hardware.leads, self.tensorboard), progress)
        work.label = f"{settings.method}, target {spec.target_name}"
        with ExitStack() as stack:
            if self.hardware.leads:
                stack.enter_context(exclusive(folder.path))
            if not self.hardware.gather(folder.finished)[0]:  # Another process may have held the lock.
                self._train(spec, folder, work, split, weights)
            self.hardware.gather(None)
        return folder

    def start(
        self, settings: Settings, split: Split, backbone: nn.Module, recorder: Recorder, progress: ProgressBar
    ) -> Work:
        """The work on `backbone` itself, ready for `run_stages`. It makes no run, so it serves for a trial too."""
        methods = self.registry.for_training(settings)
        network = Network(backbone, settings, split.classes, methods)
        work = Work(self.workspace, self.shards, self.hardware, settings, split, network, methods, recorder, progress)
        work.precision = None if settings.tune else self.precision
        return work

    def _folder_of(self, spec: RunSpec) -> RunFolder:
        return self.hardware.gather(RunIndex(self.workspace).folder_of(spec))[0]

    def _train(self, spec: RunSpec, folder: RunFolder, work: Work, split: Split, weights: str) -> None:
        settings, hardware, shards = spec.settings, self.hardware, self.shards
        noted = _warned([*split.notes, *notes.before_training(shards, split, settings, work.methods)])
        seen, seen_targets, knew_validation = Seen(), list[str](), False
        if earlier := run_of(self.weights_file):
            seen = Seen.by(earlier, self.workspace)
            known = {*earlier.result().seen_domains, *seen.domains_among(shards, split.target)}
            seen_targets = [domain for domain in settings.target if domain in known]
            knew_validation = trained_on(earlier, shards, split.validation)
            noted += _warned(take_over(work.network, earlier, seen_targets, knew_validation))
        if hardware.leads:
            write_json(folder.settings_file, spec.model_dump(mode="json"))
        run_stages(work)
        history, selected = work.history, work.selected
        on_validation = work.last_validation or work.predict(split.validation)
        noted += filter(None, [*work.notes, history.precision_note])
        noted += [
            "The recorded validation accuracy is on images that the run trained on."
        ] * settings.train_on_validation
        noted += _warned(notes.after_training(on_validation, split.classes, settings))
        on_target = work.predict(split.target) if len(split.target) else None
        if not hardware.leads:
            return

        trained_with = {name: value for name, value in work.settings if value != getattr(settings, name)}
        write_json(folder.settings_file, spec.model_copy(update={"trained_with": trained_with}).model_dump(mode="json"))
        by_domain = on_target.by_domain() if on_target else {}
        result = Result(
            target=spec.target_name,
            seed=settings.seed,
            val_accuracy=on_validation.accuracy(domains_weigh_equally=settings.split == "domainbed"),
            val_balanced_accuracy=on_validation.balanced_accuracy(),
            target_accuracy=on_target.accuracy(domains_weigh_equally=True) if on_target else None,
            target_balanced_accuracy=on_target.balanced_accuracy() if on_target else None,
            target_accuracies={shards.domain_names[domain]: score for domain, score in by_domain.items()},
            classes=split.classes,
            sources=split.sources,
            earlier_sources=earlier.result().seen_domains if earlier else (),
            seen_targets=tuple(seen_targets),
            earlier_trained_on_validation=knew_validation,
            fingerprint=spec.fingerprint,
            stored_size=shards.manifest.size,
            padded=shards.manifest.padded,
            bits=shards.manifest.known_bits,
            counts=self._counts(split),
            split=split.description,
            weights=f"the run {earlier.path.resolve().name}" if earlier else weights,
            pretrained=settings.pretrained,
            selection=selected.rule,
            selected_step=selected.step,
            selected_epoch=selected.epoch,
            device=hardware.describe(),
            precision=", then ".join(history.precisions),
            threads=torch.get_num_threads(),
            seconds=history.seconds,
            versions={"python": platform.python_version(), "fdg": __version__}
            | {name: version(name) for name in _LIBRARIES},
            notes=tuple(noted),
        )
        write_state(folder.weights_file, work.network.state_dict())
        seen.plus_rows(shards, split.source_rows, split.train).write(folder)
        folder.finish(result)

    def _counts(self, split: Split) -> dict[str, dict[str, int]]:
        parts = {"train": split.train, "validation": split.validation, "target": split.target}
        return {
            part: {
                self.shards.domain_names[domain]: int(count)
                for domain, count in zip(*np.unique(self.shards.domains[rows], return_counts=True), strict=True)
            }
            for part, rows in parts.items()
        }


def _warned(found: Iterable[str]) -> list[str]:
    listed = list(found)
    for note in listed:
        log.warning("%s", note)
    return listed
