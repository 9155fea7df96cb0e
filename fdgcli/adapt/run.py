"""A run for one site, from its parent to its folder."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
import xxhash

from fdg_kernels.definitions import Ints

from ..data.copies import CopyFinder
from ..data.shards import Shards
from ..data.splits import relabel
from ..data.subjects import groups_of, numbered_apart
from ..errors import FdgError, counted
from ..evaluate.abstention import statistics_of
from ..evaluate.novelty import LEAST_IMAGES_OF_SITE
from ..evaluate.seen_images import source_rows
from ..evaluate.trained import DataMissing, Trained
from ..files import atomic, exclusive, seal_of, write_bytes, write_json
from ..methods.registry import Registry
from ..models.checkpoints import write_state
from ..models.embed import precision_on
from ..runtime.hardware import Hardware
from ..runtime.progress import ProgressBar
from ..spec.runs import RUN_FORMAT, RunFolder
from ..spec.workspace import Workspace
from ..train.head import LinearHead, classifiers, head_inputs
from ..train.lineage import Seen, labelled_at_site, labelled_subjects
from ..train.run_index import RunIndex
from . import estimate
from .kept_labels import KeptLabels
from .labels import Label, by_image
from .mix import Shares, parse_mix
from .self_training import self_train, whitened_inputs
from .site import Site, decoded_chunks, name_unreadable, sample_of

log = logging.getLogger(__name__)

REVISION = 4  # Raise it when the same run, images, labels and mix start to give other weights.


@dataclass(frozen=True)
class Adapted:
    head: LinearHead | None  # None if the run's is left as it is
    estimate: estimate.Estimate | None
    account: str  # what was done and why, in whole sentences


def adapt_run(
    folder: RunFolder,
    files: Sequence[Path],
    labels: Sequence[Label],
    mix: str | Mapping[str, float] | None,
    workspace: Workspace,
    hardware: Hardware,
    precision: str,
    registry: Registry,
    progress: ProgressBar,
) -> RunFolder:
    """Makes the adapted run, or finds it finished."""
    started = time.monotonic()
    parent = Trained.load(_unadapted(folder, workspace).path, hardware.device, registry)
    if any(layer.bias is None for layer in classifiers(parent.network)):
        raise FdgError(f"adapt changes the last layer's bias, and {parent.spec.settings.backbone} has none.")
    stated = None if mix is None else _stated_mix(mix, parent, workspace)
    site = Site.read(sample_of(files, {label.file for label in labels}), parent, workspace, precision, progress)
    kept = KeptLabels.of(folder).with_new(site, by_image(labels, site.row_of, site.unreadable))
    if site.unreadable:
        log.warning("Passed over files that cannot be read: %s.", name_unreadable(site.unreadable))

    parent_weights = parent.folder.weights_checksum()
    nothing_to_learn = stated is None and not np.isin(kept.checksums, site.checksums).any()
    if nothing_to_learn and folder.spec().adaptation and folder.weights_checksum() != parent_weights:
        raise FdgError(
            f"{folder.path.name} is adapted to a site already, and without --mix or --labels there is nothing to "
            f"learn. If these images are of that site, use it as it is. If not, use {parent.name}."
        )
    if stated is not None and not len(kept.outputs) and len(site) < LEAST_IMAGES_OF_SITE:
        raise FdgError(f"A mix says too little of {counted(len(site), 'image')}. Give {LEAST_IMAGES_OF_SITE} or more.")

    adaptation = {
        "revision": REVISION,
        "parent": parent.spec.identity,
        "parent_weights": parent_weights,
        "parent_calibration": parent.calibration and seal_of(parent.calibration.model_dump(mode="json"))[:16],
        "precision": precision_on(hardware.device, precision),
        "images": len(site),
        "images_digest": xxhash.xxh3_128_hexdigest(site.checksums.tobytes()),
        "mix": None if stated is None else dict(zip(parent.result.classes, stated.tolist(), strict=True)),
        "labels": len(kept.outputs),
        "labels_digest": xxhash.xxh3_64_hexdigest(kept.outputs.tobytes()),
        "labelled_checksums": np.union1d(kept.checksums, labelled_at_site(parent.folder)).tolist(),
        "labelled_subjects": sorted({*kept.subjects.tolist(), *labelled_subjects(parent.folder)} - {0}),
    }
    spec = parent.spec.model_copy(update={"format": RUN_FORMAT, "adaptation": adaptation})
    run, adapted = RunIndex(workspace).folder_of(spec), _adapt(parent, site, kept, stated, workspace)
    with exclusive(run.path):
        kept.write(run)  # These are written again for a finished run, which mends any that are damaged.
        if adapted.estimate:
            statistics = statistics_of(parent, workspace)
            calibration, table = adapted.estimate
            calibration.write(
                run, statistics.at_site(site.features) if statistics and adapted.head else statistics, table
            )
        if run.finished:
            run.check()
            log.info("Already adapted: %s", run.path)
            return run
        write_json(run.settings_file, spec.model_dump(mode="json"))
        _write(run, parent, adapted.head, site, workspace)
        _finish(run, parent, adapted, site, len(kept.outputs), hardware, time.monotonic() - started)
    return run


def _adapt(run: Trained, site: Site, kept: KeptLabels, stated: Shares | None, workspace: Workspace) -> Adapted:
    """Labelled images of an earlier call that are not among today's teach too, but cannot measure this site."""
    is_here, classes = np.isin(kept.checksums, site.checksums), run.result.classes
    if not is_here.all():
        log.warning(
            "%s are of images that were not given this time, so they say nothing of these. Give their folder too.",
            f"{(~is_here).sum():,} of the earlier labels",
        )
    if stated is None and not is_here.any():
        account = (
            "Nothing was changed: unlabelled images cannot tell a shift from an uneven mix of classes, and a wrong "
            f"guess would ruin the model. {estimate.what_more_would_add(run)}"
        )
        return Adapted(None, (run.calibration, run.out_of_fold) if run.calibration else None, account)

    head = LinearHead.of(run.network)
    head = LinearHead(head.weight.cpu(), head.bias.cpu())
    features = torch.cat([site.features, torch.from_numpy(kept.features[~is_here])])
    logits, inputs = head(head_inputs(run.network, features)), whitened_inputs(run, features)
    rows = np.where(is_here, np.searchsorted(site.checksums, kept.checksums), len(site) + (~is_here).cumsum() - 1)
    mix = parse_mix("even", classes) if stated is None else stated
    new_head = self_train(logits, inputs, mix, rows, kept.outputs).merged_with(head, run.statistics)
    used = [*["the stated mix of classes"] * (stated is not None), *[counted(len(rows), "label")] * bool(len(rows))]
    account = f"Adapted to {counted(len(site), 'image')}, with {' and '.join(used)}."

    is_new = is_here & ~np.isin(kept.checksums, labelled_at_site(run.folder))
    is_new &= ~np.isin(kept.subjects, np.array(labelled_subjects(run.folder), np.uint64))
    is_new &= ~np.isin(rows, _repeats_of_sources(run, site, rows[is_here], kept.outputs[is_here], workspace))
    if learnt := (is_here & ~is_new).sum():
        account += (
            f" The run had learnt from {learnt:,} of the labelled images or their subjects, so those are not scored."
        )
    if not is_new.any():
        return Adapted(
            new_head, estimate.UNTESTED if stated is None else estimate.from_sources(run, stated, len(site)), account
        )
    groups = groups_of(kept.subjects)
    if (subjects := len(np.unique(groups[is_new]))) < is_new.sum():
        account += f" The labels show {counted(subjects, 'subject')}, so one image of each is scored."
    found = estimate.cross_validate(logits, inputs, mix, rows, kept.outputs, groups, np.flatnonzero(is_new))
    return Adapted(
        new_head, estimate.from_labels(found, classes, [str(site.files[row]) for row in found.rows]), account
    )


def _stated_mix(mix: str | Mapping[str, float], run: Trained, workspace: Workspace) -> Shares:
    if mix != "sources":
        return parse_mix(mix, run.result.classes)
    try:
        shards = Shards(run.data_folder(workspace))
    except DataMissing:
        raise FdgError(f"--mix sources needs the run's data ({run.spec.dataset}). State the shares instead.") from None
    outputs = relabel(shards.class_names, run.result.classes)[
        shards.labels[np.concatenate(source_rows(run.folder, shards))]
    ]
    counts = np.bincount(outputs[outputs >= 0], minlength=len(run.result.classes))
    return np.asarray(counts / counts.sum())


def _unadapted(folder: RunFolder, workspace: Workspace) -> RunFolder:
    """An adapted run stands for the one that it came from, so that no shift is removed twice."""
    spec = folder.spec()
    if not spec.adaptation:
        return folder
    for place in (Workspace(folder.path.resolve().parent.parent), workspace):
        parent = RunIndex(place).folder_of(spec.model_copy(update={"adaptation": None}))
        if parent.finished and parent.weights_checksum() == spec.adaptation["parent_weights"]:
            log.info("%s is adapted already, so this starts again from %s.", folder.path.name, parent.path.name)
            return parent
    log.warning("%s is adapted already, and the run that it came from is gone, so this goes on.", folder.path.name)
    return folder


def _repeats_of_sources(run: Trained, site: Site, rows: Ints, outputs: Ints, workspace: Workspace) -> list[int]:
    """Those of the site's labelled `rows` whose picture or subject the run has learnt from, and so are no test."""
    if not len(rows):
        return []
    try:
        shards = Shards(run.data_folder(workspace))
    except DataMissing:
        return []
    seen = np.concatenate(source_rows(run.folder, shards))
    here = zip(site.subjects[rows].tolist(), repeat("site"), np.array(run.result.classes)[outputs])
    there = zip(shards.subjects[seen].tolist(), repeat("sources"), np.array(shards.class_names)[shards.labels[seen]])
    is_known = np.isin(site.subjects[rows], shards.subjects[seen]) & (site.subjects[rows] != 0)
    same_subject = [] if numbered_apart(row for row in (*here, *there) if row[0]) else rows[is_known].tolist()
    finder = CopyFinder(shards, seen)
    as_in_shards = run.result.model_copy(update={"stored_size": shards.manifest.size, "padded": shards.manifest.padded})
    return same_subject + [
        site.row_of[file]
        for chunk in decoded_chunks([site.files[row] for row in rows], as_in_shards)
        for file, original in zip(chunk.files, finder.find(chunk.images), strict=True)
        if original >= 0
    ]


def _write(run: RunFolder, parent: Trained, head: LinearHead | None, site: Site, workspace: Workspace) -> None:
    """All that `predict`, `eval` and `export` read, so that the run outlives its parent."""
    parent.folder.check(parent.folder.metrics_file)
    write_bytes(run.metrics_file, parent.folder.metrics_file.read_bytes())
    Seen.by(parent.folder, workspace).plus(site.signatures).write(run)
    if head is None:
        with atomic(run.weights_file) as copy:
            shutil.copyfile(parent.folder.weights_file, copy)
    else:
        head.store_in(parent.network)
        write_state(run.weights_file, parent.network.state_dict())


def _finish(
    run: RunFolder, parent: Trained, adapted: Adapted, site: Site, label_count: int, hardware: Hardware, seconds: float
) -> None:
    """The site may be one of the held-out domains, so none of them keeps a score."""
    before = parent.result
    notes = [
        *before.notes,
        f"This run has seen {counted(len(site), 'image')} of a site, {label_count:,} with labels, so no score there "
        f"is a clean test. Its validation score and its metrics are those of {parent.name}.",
    ]
    if site.unreadable:
        notes.append(f"{counted(len(site.unreadable), 'file')} of the site could not be read.")
    changes: dict[str, object] = {
        "format": RUN_FORMAT,
        "target_accuracy": None,
        "target_balanced_accuracy": None,
        "target_accuracies": {},
        "seen_targets": parent.spec.settings.target,
        "weights": f"the run {parent.name}",
        "device": hardware.describe(),
        "seconds": seconds,
        "notes": (*notes, adapted.account),
    }
    run.finish(before.model_copy(update=changes))
