"""A run for one site, from its parent to its folder."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import xxhash

from fdg_kernels.definitions import Ints

from ..data.subjects import groups_of
from ..errors import FdgError, counted
from ..evaluate.calibration import Calibration
from ..evaluate.image_files import ImageFiles
from ..evaluate.novelty import LEAST_IMAGES_OF_SITE
from ..evaluate.out_of_fold import OutOfFold
from ..evaluate.seen_images import copies_in_files
from ..evaluate.source_sample import statistics_of
from ..evaluate.trained import Trained
from ..files import atomic, exclusive, seal_of, write_bytes, write_json
from ..models.checkpoints import write_state
from ..models.embed import precision_on
from ..spec.runs import RUN_FORMAT, RunFolder
from ..spec.workspace import Workspace
from ..train.head import LinearHead
from ..train.lineage import Seen, labelled_at_site, labelled_subjects
from ..train.run_index import RunIndex
from .estimate import cross_validate, from_labels, from_sources, why_nothing_changed
from .mix import Shares, parse_mix
from .self_training import SelfTraining
from .site import Site

log = logging.getLogger(__name__)

REVISION = 5  # Raise it when the same run, images, labels and mix start to give other weights or thresholds.


@dataclass(frozen=True)
class Adapted:
    head: LinearHead | None  # None if the run's is left as it is
    account: str  # what was done and why, in whole sentences
    calibration: Calibration | None
    table: OutOfFold | None


def unadapted(folder: RunFolder, workspace: Workspace) -> RunFolder:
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


def adapt(run: Trained, site: Site, stated: Shares | None, workspace: Workspace) -> Adapted:
    """Labelled images of an earlier call that are not among today's teach too, but cannot measure this site."""
    images, labels, here = len(site.given), len(site.labelled), site.labelled_and_given
    if labels > len(here):
        log.warning(
            "%s of the earlier labels are of images that were not given this time, so they say nothing of these. "
            "Give their folder too.",
            f"{labels - len(here):,}",
        )
    if stated is None and not len(here):
        return Adapted(None, why_nothing_changed(run.out_of_fold), run.calibration, run.out_of_fold)
    if not labels and images < LEAST_IMAGES_OF_SITE:
        raise FdgError(f"A mix says too little of {counted(images, 'image')}. Give {LEAST_IMAGES_OF_SITE} or more.")

    mix = parse_mix("even", run.result.classes) if stated is None else stated
    training = SelfTraining.of(run, torch.from_numpy(site.features))
    head = training.fit(mix, site.outputs)
    used = ["the stated mix of classes"] * (stated is not None) + [counted(labels, "label")] * bool(labels)
    account = f"Adapted to {counted(images, 'image')}, with {' and '.join(used)}."
    scored = _new_to(run, site, here, workspace) if len(here) else here
    if learnt := len(here) - len(scored):
        account += f" The run had seen {learnt:,} of the labelled images or their subjects, so those are not scored."
    if not len(scored):
        return Adapted(head, account, *from_sources(run, stated, images))
    found = cross_validate(training, mix, site.outputs, groups_of(site.subjects), scored)
    if len(found.rows) < len(scored):
        account += f" The labels show {counted(len(found.rows), 'subject')}, so one image of each is scored."
    return Adapted(head, account, *from_labels(found, run.result.classes, [site.given[row].path for row in found.rows]))


def _new_to(run: Trained, site: Site, rows: Ints, workspace: Workspace) -> Ints:
    """Those of the labelled `rows` whose picture and subject the run has not seen. Only they are a test."""
    result = run.result
    entries = [site.given[row]._replace(label=result.classes[site.outputs[row]]) for row in rows]
    files = ImageFiles(Path(), entries, result.stored_size, result.bits, result.padded)
    copies, unchecked = copies_in_files(run, workspace, files)
    for note in unchecked:
        log.warning("%s", note)
    return np.delete(rows, np.r_[copies.trained.rows, copies.validated.rows])


def store(
    parent: Trained,
    site: Site,
    stated: Shares | None,
    adapted: Adapted,
    workspace: Workspace,
    precision: str,
    facts: dict[str, object],
) -> RunFolder:
    """Writes all that `predict`, `eval` and `export` read, so that the run outlives its parent."""
    given, labelled = [*site.given], site.labelled
    adaptation = {
        "revision": REVISION,
        "parent": parent.spec.identity,
        "parent_weights": parent.folder.weights_checksum(),
        "parent_calibration": parent.calibration and seal_of(parent.calibration.model_dump(mode="json"))[:16],
        "precision": precision_on(parent.device, precision),
        "images": len(given),
        "images_digest": xxhash.xxh3_128_hexdigest(site.checksums[given].tobytes()),
        "mix": None if stated is None else dict(zip(parent.result.classes, stated.tolist(), strict=True)),
        "labels": len(labelled),
        "labels_digest": xxhash.xxh3_64_hexdigest(site.outputs[labelled].tobytes()),
        "labelled_checksums": np.union1d(site.checksums[labelled], labelled_at_site(parent.folder)).tolist(),
        "labelled_subjects": sorted({*site.subjects[labelled].tolist(), *labelled_subjects(parent.folder)} - {0}),
    }
    spec = parent.spec.model_copy(update={"format": RUN_FORMAT, "adaptation": adaptation})
    with exclusive((run := RunIndex(workspace).folder_of(spec)).path):
        site.keep_labels(run)  # These are written again for a finished run, which mends any that are damaged.
        if adapted.calibration:
            if (statistics := statistics_of(parent, workspace)) and adapted.head:
                statistics = statistics.at_site(torch.from_numpy(site.features[given]))
            adapted.calibration.write(run, statistics, adapted.table)
        if run.finished:
            run.check()
            log.info("Already adapted: %s", run.path)
            return run
        write_json(run.settings_file, spec.model_dump(mode="json"))
        parent.folder.check(parent.folder.metrics_file)
        write_bytes(run.metrics_file, parent.folder.metrics_file.read_bytes())
        Seen.by(parent.folder, workspace).plus(site.signatures).write(run)
        if adapted.head:
            adapted.head.store_in(parent.network)
            write_state(run.weights_file, parent.network.state_dict())
        else:
            with atomic(run.weights_file) as copy:
                shutil.copyfile(parent.folder.weights_file, copy)
        run.finish(parent.result.model_copy(update=_changes_to_result(parent, site, adapted.account) | facts))
    return run


def _changes_to_result(parent: Trained, site: Site, account: str) -> dict[str, object]:
    """The site may be one of the held-out domains, so none of them keeps a score."""
    seen = (
        f"This run has seen {counted(len(site.given), 'image')} of a site, {len(site.labelled):,} with labels, so no "
        f"score there is a clean test. Its validation score and its metrics are those of {parent.name}."
    )
    unreadable = [f"{counted(site.unreadable, 'file')} of the site could not be read."] * bool(site.unreadable)
    return {
        "format": RUN_FORMAT,
        "target_accuracy": None,
        "target_balanced_accuracy": None,
        "target_accuracies": {},
        "seen_targets": parent.spec.settings.target,
        "weights": f"the run {parent.name}",
        "notes": (*parent.result.notes, seen, *unreadable, account),
    }
