"""`fdg train` as a function."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..data.manifest import Manifest, shard_folder
from ..data.readers import Hold
from ..errors import FdgError
from ..methods.plugins import PluginSource
from ..methods.registry import Registry
from ..runtime.progress import ProgressBar, no_progress
from ..spec.base import flatten
from ..spec.names import match_domains
from ..spec.runs import NO_TARGET, RunFolder, RunSpec
from ..spec.settings import describe
from ..spec.weights_source import find_weights, run_of, weights_choice
from ..spec.workspace import Workspace
from .resolve import resolve

log = logging.getLogger(__name__)

_ABOUT_THE_PAPERS_RUN = (
    "This is the paper's recipe as fdg reads it, which stays below the published scores on PACS. "
    "There, --recipe strong scores higher at a tenth of the cost. See docs/results.md."
)


def train_runs(
    dataset: str | os.PathLike[str] | None = None,
    *,
    target: str | Iterable[str] = (),
    train_on: str | Iterable[str] = (),
    settings: Mapping[str, Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
    pretrained: bool = True,
    plugins: Iterable[PluginSource] = (),
    device: str = "auto",
    precision: str = "auto",
    compile: bool = False,
    cuda_graph: bool | None = None,
    stream: bool = False,
    tensorboard: bool = False,
    dry_run: bool = False,
    workspace: str | os.PathLike[str] | None = None,
    progress: ProgressBar = no_progress,
    **more_settings: Any,
) -> list[RunFolder]:
    """Does what `fdg train` does. It resumes unfinished runs, and finds finished ones.

    Args:
        dataset: A prepared dataset's name, or its source's path. By default, the one prepared last.
        target: The domains to hold out together, or "none". By default, each is held out in turn.
        train_on: The source domains, in place of `target`. All the others are held out.
        settings: Any settings, by the keys that `fdg settings` lists. Those without a dot can be keywords too.
        weights: A file of weights, or a run to go on from.
        pretrained: False starts from random weights.
        plugins: Files that define methods, or subclasses of `Method`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        precision: "auto", "float32", "bfloat16" or "float16".
        compile: Whether to train with `torch.compile`.
        cuda_graph: Whether to replay each step as a CUDA graph. By default, where that is known to be safe.
        stream: Whether to keep the stored images off the GPU.
        tensorboard: Whether to log to TensorBoard too.
        dry_run: Train nothing. Each run then has `expected_seconds`, which is 0 if it has finished.
        workspace: The workspace's folder.
        progress: Makes the progress bars.
        **more_settings: Such as `method`, `recipe` or `epochs`.

    Returns:
        The runs, each with `path`, `result()` and `summary()`.

    Example:
        (run,) = train_runs("my_photos", target="night", recipe="quick", settings={"tail.size": 32})
        print(run.result().target_accuracy)
    """
    place, registry = Workspace.locate(workspace), Registry(plugins)
    file = find_weights(place, weights)
    _hold = (earlier := run_of(file)) and Hold(earlier.path)  # `clean` must leave it until this run has started.
    folder = shard_folder(place, os.fspath(dataset) if dataset else None)
    manifest = Manifest.read(folder)
    choices = weights_choice(file, pretrained) | flatten({**(settings or {}), **more_settings})
    recipe, resolved = resolve(manifest.kind, choices, place.config, registry)
    if listed(train_on) and listed(target):
        raise FdgError("--train-on holds out every other domain, so it takes no --target. Choose one.")
    targets = _targets(manifest, listed(target) or resolved.target, listed(train_on))
    log.info("Dataset: %s%s, %d pixels.", folder.name, "" if dataset else " (the one prepared last)", manifest.size)
    log.info("Recipe %s: %s", recipe, describe({k: v for k, v in resolved.in_effect().items() if k != "target"}))
    if recipe == "cnn" and resolved.pretrained and resolved.view_count:
        log.info("%s", _ABOUT_THE_PAPERS_RUN)

    # Importing torch takes seconds, so it comes after all that a typing error could stop.
    from ..data.shards import Shards
    from ..runtime.hardware import Hardware
    from .run import Trainer
    from .series import plan_runs, train_series

    hardware = Hardware.choose(device, precision, compile, stream, cuda_graph).joined()
    log.info("Device: %s, %s, %d rank(s).", hardware.describe(), hardware.precision, hardware.ranks)
    trainer = Trainer(place, Shards(folder, manifest.fingerprint), hardware, registry, file, tensorboard)
    specs = [
        RunSpec(
            dataset=folder.name,
            recipe=recipe,
            fingerprint=manifest.fingerprint,
            ranks=hardware.ranks,
            settings=resolved.model_copy(update={"target": domains}),
        )
        for domains in targets
    ]
    return [*plan_runs(trainer, specs, always_times=True)] if dry_run else train_series(trainer, specs, progress)


def held_out(manifest: Manifest, wanted: Sequence[str]) -> tuple[str, ...]:
    """The domains that `--target` names."""
    if [name.lower() for name in wanted] == [NO_TARGET]:
        if NO_TARGET not in map(str.lower, manifest.domains):
            return ()
        log.warning(
            "A domain is called '%s', so it is held out. To train on all, list them with --train-on.", wanted[0]
        )
    return match_domains(manifest.kind, wanted, manifest.domains)


def _targets(manifest: Manifest, wanted: Sequence[str], train_on: Sequence[str]) -> list[tuple[str, ...]]:
    """What each run holds out."""
    if train_on:
        sources = match_domains(manifest.kind, train_on, manifest.domains)
        return [tuple(domain for domain in manifest.domains if domain not in sources)]
    if wanted:
        return [held_out(manifest, wanted)]
    if len(manifest.domains) == 1:
        raise FdgError(f"{manifest.name} has one domain, so none can be held out. To train on it, add --target none.")
    return [(domain,) for domain in manifest.domains]


def listed(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
