"""A run and the images to examine it on: which rows count, and which of them are no clean test."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fdg_kernels.definitions import Ints

from ..data.copies import originals_among
from ..data.shards import Shards
from ..data.sources.hints import Columns
from ..data.splits import split_for
from ..errors import first_few
from ..models.scoring import LabelledImages
from ..spec.workspace import Workspace
from .image_files import ImageFiles
from .seen_images import Copies, copies_in_files, labelled_at_site, source_rows
from .trained import Trained


@dataclass(frozen=True)
class Subject:
    run: Trained
    images: LabelledImages
    target: Ints
    validation: Ints  # of the sources; empty for other data than the run's own
    notes: tuple[str, ...] = ()
    caveat: str | None = None  # why the images as a whole are no clean test
    is_as_recorded: bool = False  # It is the data and the split that the run's result describes.

    @property
    def examined(self) -> Ints:
        """The target's rows, or the validation rows of a run on every domain."""
        return self.target if len(self.target) else self.validation

    def sample(self, rows: Ints, most: int) -> Ints:
        """Evenly spaced rows. They are in order of domain and class, so this is a stratified sample."""
        return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(np.int64)]


def on_own_data(run: Trained, workspace: Workspace) -> Subject:
    shards = Shards(run.data_folder(workspace))
    is_same = shards.manifest.fingerprint == run.spec.fingerprint
    return on_shards(run, shards) if is_same else _on_changed_data(run, shards)


def on_shards(run: Trained, shards: Shards) -> Subject:
    split = split_for(shards, run.spec.settings)
    target, notes = _without_labelled(run, shards, split.target)
    caveat = "on images that it trained on" if run.trained_on_validation and not len(target) else None
    return Subject(run, shards, target, split.validation, split.notes + notes, caveat, is_as_recorded=True)


def on_files(run: Trained, workspace: Workspace, source: Path, layout: str | None, columns: Columns | None) -> Subject:
    result = run.result
    files = ImageFiles(source, result.stored_size, result.classes, result.bits, layout=layout, columns=columns)
    copies, notes = copies_in_files(run, workspace, files)
    rows = copies.trained.without(np.arange(len(files.paths)), "images that the run learnt from", notes)
    if np.isin(rows, copies.validated.rows).all():  # Someone who gives just the validation folder wants its score.
        return Subject(run, files, rows, np.arange(0), tuple(notes), "on its own validation images")
    rows = copies.validated.without(rows, "the run's validation images", notes)
    return Subject(run, files, rows, np.arange(0), tuple(notes))


def _on_changed_data(run: Trained, shards: Shards) -> Subject:
    """The sources are scored again only as a last resort: today's validation images may have been trained on."""
    target = run.spec.settings.target or [name for name in shards.domain_names if name not in run.result.sources]
    knew = ", ".join(f"{sum(by_domain.values()):,} {part}" for part, by_domain in run.result.counts.items())
    note = (
        f"{run.spec.dataset} has changed since {run.name} was trained. That run knew {knew} images "
        f"(fingerprint {run.spec.fingerprint}). "
    )
    if not target:
        note += "It has no target, so it is scored on today's validation images."
        validation = split_for(shards, run.spec.settings).validation
        return Subject(run, shards, np.arange(0), validation, (note,), "on images that it may have trained on")
    rows = np.flatnonzero(np.isin(shards.domains, [shards.domain_names.index(name) for name in target]))
    notes = [note + f"It is now scored on the images that {first_few(target)} has today."]
    if not shards.manifest.known:  # A published benchmark keeps its protocol.
        originals = originals_among(shards, rows, np.concatenate(source_rows(run.folder, shards)))
        pairs = zip(rows.tolist(), originals.tolist(), strict=True)
        copies = Copies(shards, {row: shards.paths[original] for row, original in pairs if original >= 0})
        rows = copies.without(rows, "source images", notes)
    rows, labelled_notes = _without_labelled(run, shards, rows)
    return Subject(run, shards, rows, np.arange(0), (*notes, *labelled_notes))


def _without_labelled(run: Trained, shards: Shards, rows: Ints) -> tuple[Ints, tuple[str, ...]]:
    labelled = np.flatnonzero(np.isin(shards.checksums, labelled_at_site(run.folder)))
    if not len(labelled):
        return rows, ()
    notes: list[str] = []
    found = rows[originals_among(shards, rows, labelled) >= 0]
    kept = Copies(shards, dict.fromkeys(found.tolist(), "")).without(rows, "images that were labelled for adapt", notes)
    return kept, tuple(notes)
