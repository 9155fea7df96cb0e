"""A run and the images to examine it on: which rows count, and which of them are no clean test."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fdg_kernels.definitions import Ints

from ..data.copies import leaks_among
from ..data.shards import Shards
from ..data.sources.hints import Columns
from ..data.sources.vocabulary import is_container, role_of
from ..data.splits import split_for
from ..errors import FdgError, first_few
from ..models.scoring import Predictions
from ..spec.catalog import comparable_name, known_dataset
from ..spec.names import domain_spellings
from ..spec.workspace import Workspace
from .image_files import ImageFiles
from .seen_images import Copies, copies_in_files, labelled_at_site, source_rows
from .trained import Trained


@dataclass(frozen=True)
class Subject:
    run: Trained
    images: Shards | ImageFiles
    target: Ints
    validation: Ints  # of the sources; empty for other data than the run's own
    notes: tuple[str, ...] = ()
    caveat: str | None = None  # why the images as a whole are no clean test
    is_as_recorded: bool = False  # It is the data and the split that the run's result describes.
    source_domains: tuple[str, ...] = ()  # those of other data that are new images of a domain that it trained on
    out_of_fold: Predictions | None = None  # They stand for the validation images, where it trained on those.

    @property
    def origin(self) -> object:
        """Where it is equal, one path is one image. Under DomainBed's split, the seed draws the images to score."""
        if isinstance(self.images, ImageFiles):
            return None
        manifest, settings = self.images.manifest, self.run.spec.settings
        return manifest.source or manifest.kind, settings.seed if settings.split == "domainbed" else None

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
    subject = Subject(run, shards, target, split.validation, split.notes + notes, is_as_recorded=True)
    if not run.trained_on_validation:
        return subject if len(target) else replace(subject, caveat="on its own validation images")
    if run.out_of_fold and not run.spec.adaptation:  # The table of an adapted run is about its site.
        subject = replace(cross_validated(run, shards), target=target, notes=subject.notes)
        return replace(subject, caveat=None) if len(target) else subject
    if not len(target):
        return replace(subject, caveat="on images that it trained on")
    note = f"{run.name} trained on its validation images, so only its score on the target is a test."
    return replace(subject, notes=(*subject.notes, note))


def cross_validated(run: Trained, shards: Shards) -> Subject:
    """The sources of a run of `fit`, as its out-of-fold table has them."""
    assert run.out_of_fold
    found = replace(run.out_of_fold.predictions, labels=shards.labels[run.out_of_fold.predictions.rows])
    caveat = "cross-validated on its sources"
    return Subject(run, shards, np.arange(0), found.rows, caveat=caveat, is_as_recorded=True, out_of_fold=found)


def on_files(run: Trained, workspace: Workspace, source: Path, layout: str | None, columns: Columns | None) -> Subject:
    result = run.result
    files = ImageFiles.of(
        source, result.stored_size, result.classes, result.bits, padded=result.padded, layout=layout, columns=columns
    )
    copies, notes = copies_in_files(run, workspace, files)
    rows = copies.trained.without(np.arange(len(files.paths)), "images that the run learnt from", notes)
    if np.isin(rows, copies.validated.rows).all():  # Someone who gives just the validation folder wants its score.
        return Subject(run, files, rows, np.arange(0), tuple(notes), "on its own validation images")
    rows = copies.validated.without(rows, "the run's validation images", notes)
    return Subject(run, files, rows, np.arange(0), tuple(notes), source_domains=_source_domains(run, files, source))


def on_same_images(subjects: Sequence[Subject]) -> list[Subject]:
    """In a domain that several runs are tested on, an image that one of them may not count counts for none."""
    tested = [_tested_paths(subject) for subject in subjects]
    narrowed = []
    for subject, own in zip(subjects, tested, strict=True):
        common = {key: set.intersection(*(other[key] for other in tested if key in other)) for key in own}
        allowed = set().union(*common.values())
        rows = subject.target[np.array([subject.images.paths[row] in allowed for row in subject.target], bool)]
        if len(rows) == len(subject.target):
            narrowed.append(subject)
            continue
        if not len(rows):
            raise FdgError(
                f"None of the {len(subject.target):,} images of {subject.run.name} is new to the other runs too, so "
                "they cannot be compared here. Score each run on its own, or give --data that none has seen."
            )
        note = (
            f"{subject.run.name} is scored on {len(rows):,} of its {len(subject.target):,} images, so that the runs "
            "compare. Another run has seen the rest, or lacks them."
        )
        narrowed.append(replace(subject, target=rows, notes=(*subject.notes, note), is_as_recorded=False))
    return narrowed


def _tested_paths(subject: Subject) -> dict[tuple[object, str], set[str]]:
    """By origin and domain. Every run is tested on each domain of other data, even where it may count no image."""
    images, origin = subject.images, subject.origin
    paths = {(origin, name): set[str]() for name in images.domain_names if isinstance(images, ImageFiles)}
    for row in subject.target:
        paths.setdefault((origin, images.domain_names[images.domains[row]]), set()).add(images.paths[row])
    return paths


def _source_domains(run: Trained, files: ImageFiles, source: Path) -> tuple[str, ...]:
    """The domains that are called like one that the run learnt from, or have images in a folder of such a name."""

    def telling(names: Sequence[str]) -> list[str]:
        return [name for name in names if not (is_container(name) or role_of(name))]

    sources = domain_spellings(known_dataset(run.spec.dataset), run.result.seen_domains).keys()
    folder = source.resolve() if source.is_dir() else source.resolve().parent
    between = files.root.resolve().parts[len(folder.parts) :] if source.is_dir() else ()
    around = [*telling(folder.parts)[-1:], *between] if len(files.domain_names) == 1 else []
    found = set()
    folders = (path.rpartition("/")[0] for path in files.paths)
    for domain, label, below in set(zip(files.domains.tolist(), files.labels.tolist(), folders, strict=True)):
        inside = [name for name in below.split("/") if name != files.class_names[label]]
        if sources & {comparable_name(name) for name in telling([files.domain_names[domain], *around, *inside])}:
            found.add(files.domain_names[domain])
    return tuple(sorted(found))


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
        originals = leaks_among(shards, rows, np.concatenate(source_rows(run.folder, shards)))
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
    found = rows[leaks_among(shards, rows, labelled) >= 0]
    kept = Copies(shards, dict.fromkeys(found.tolist(), "")).without(rows, "images that were labelled for adapt", notes)
    return kept, tuple(notes)
