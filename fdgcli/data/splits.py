"""Which rows a run trains on, selects on and is scored on."""

import hashlib
import logging
import shlex
from dataclasses import dataclass, field

import numpy as np

from fdg_kernels.definitions import Ints

from ..errors import FdgError, first_few
from ..spec.settings import Settings
from .copies import describe_leaks, leaks_among
from .manifest import TRAIN, VALIDATION
from .own_split import warn_of_odd_split
from .shards import Shards

log = logging.getLogger(__name__)

_DOMAINBED_HELD_OUT = 0.2


@dataclass(frozen=True)
class Split:
    train: Ints
    validation: Ints
    target: Ints
    sources: tuple[str, ...]
    classes: tuple[str, ...]  # those that the sources have: the target must not even size the classifier
    description: str
    notes: tuple[str, ...] = ()  # count and name the leaks that each score leaves out or, in a benchmark, keeps
    validation_copies: Ints = field(default_factory=lambda: np.arange(0))  # the rows that `validation` leaves out

    @property
    def source_rows(self) -> Ints:
        """What a run trains on when it trains on its validation images too."""
        return np.unique(np.concatenate([self.train, self.validation, self.validation_copies]))


def split_for(shards: Shards, settings: Settings) -> Split:
    """The rows of a run with these settings. No score counts a picture or a subject that the run learns from.

    A published benchmark is the exception: it keeps its protocol, and `notes` counts its copies.
    """
    sources = tuple(name for name in shards.domain_names if name not in settings.target)
    if not sources:
        raise FdgError(f"No source domain is left to train on: {first_few(shards.domain_names)} would be held out.")
    is_target = np.isin(shards.domains, [shards.domain_names.index(name) for name in settings.target])
    if settings.split == "domainbed":
        validates = np.zeros(len(shards), bool)
        for domain in range(len(shards.domain_names)):
            rows = np.flatnonzero(shards.domains == domain)
            validates[rows[domainbed_held_out(len(rows), settings.seed, domain)]] = True
        if shards.subjects.any():
            validates = validates[shards.groups]  # A subject goes where its first image does.
        trains, scores, description = ~validates, ~validates, "DomainBed's 80/20, with the seed as the trial"
    else:
        trains, validates = shards.roles == TRAIN, shards.roles == VALIDATION
        scores, description = np.ones(len(shards), bool), shards.manifest.split
    train, validation = np.flatnonzero(trains & ~is_target), np.flatnonzero(validates & ~is_target)
    if len(train) == 0 or len(validation) == 0:
        raise FdgError(
            f"The sources ({first_few(sources)}) have {len(train)} training and {len(validation)} validation images, "
            "and a run needs both. Add images, or give a split."
        )
    classes = tuple(shards.class_names[label] for label in np.unique(shards.labels[~is_target]))
    target = np.flatnonzero(scores & is_target)
    # The validation images choose the weights, so the target may not repeat those either.
    fresh_target, target_notes = _without_leaks(shards, target, np.union1d(train, validation), "target", "source")
    fresh_validation, validation_notes = _without_leaks(shards, validation, train, "validation", "training")
    if lost := np.setdiff1d(shards.domains[target], shards.domains[fresh_target]).tolist():
        raise FdgError(
            f"Every image of {first_few([shards.domain_names[domain] for domain in lost])} is a copy of a source "
            f"image or shares its subject, so nothing is left to score. {' '.join(target_notes)} "
            f"Remove one of the domains, or hold out both.{_per_domain_advice(shards)}"
        )
    if len(fresh_validation) == 0:
        raise FdgError(
            f"Every validation image is a copy of a training image or shares its subject. {' '.join(validation_notes)} "
            f"For a new split without the copies, run: fdg augment {shlex.quote(shards.folder.name)} --skip-duplicates"
        )
    notes, left_out = validation_notes + target_notes, np.setdiff1d(validation, fresh_validation)
    split = Split(train, fresh_validation, fresh_target, sources, classes, description, notes, left_out)
    _warn_of_weak_spots(shards, split, _DOMAINBED_HELD_OUT if settings.split == "domainbed" else None)
    return split


def _without_leaks(shards: Shards, rows: Ints, seen: Ints, part: str, seen_part: str) -> tuple[Ints, tuple[str, ...]]:
    """The rows to score, and a note on those that repeat a picture of `seen`, and on those that repeat a subject."""
    originals, notes = leaks_among(shards, rows, seen), []
    is_leak, is_copy = originals >= 0, shards.pictures[originals] == shards.pictures[rows]
    fate = "scored, as in the benchmark's published protocol" if shards.manifest.known else "not scored"
    for are_copies in (True, False):
        chosen = np.flatnonzero(is_leak & (is_copy == are_copies))
        if pairs := [(shards.paths[rows[at]], shards.paths[originals[at]]) for at in chosen]:
            found = describe_leaks(pairs, f"{len(rows):,} {part} images", f"{seen_part} images", are_copies=are_copies)
            notes.append(f"{found}. They are {fate}.")
    return rows if shards.manifest.known else rows[~is_leak], tuple(notes)


def _per_domain_advice(shards: Shards) -> str:
    columns = ",".join(f"{kind}={name}" for kind, name in (shards.manifest.columns | {"group": "per-domain"}).items())
    command = shlex.join(["fdg", "augment", shards.folder.name, "--columns", columns])
    return f" If each domain numbers its own subjects, run: {command}" if shards.subjects.any() else ""


def _warn_of_weak_spots(shards: Shards, split: Split, share: float | None) -> None:
    if len(split.classes) == 1:
        log.warning("The sources have only one class, '%s', so the model has nothing to tell apart.", *split.classes)
    names = np.array(shards.class_names, object)
    warn_of_odd_split(
        names[shards.labels[split.train]], names[shards.labels[split.validation]], share, " in the sources"
    )


def domainbed_held_out(count: int, trial: int, domain: int) -> Ints:
    seed = int(hashlib.md5(str((trial, domain)).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31
    return np.random.RandomState(seed).permutation(count)[: int(_DOMAINBED_HELD_OUT * count)]


def relabel(class_names: tuple[str, ...], model_classes: tuple[str, ...]) -> Ints:
    """For each of a dataset's labels, the model's output for the class of that name, or -1."""
    outputs = {name: output for output, name in enumerate(model_classes)}
    return np.array([outputs.get(name, -1) for name in class_names], np.int64)
