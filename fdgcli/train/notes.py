"""What a user should know beside a run's scores. Each note is printed, and kept in the result."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..data.shards import Shards
from ..data.splits import Split
from ..errors import first_few
from ..methods.base import Method
from ..models.scoring import Predictions
from ..spec.settings import Settings

_NEAR_CHANCE = 0.15  # of the way from the best blind guess to no mistakes


def before_training(shards: Shards, split: Split, settings: Settings, methods: Sequence[Method]) -> Iterator[str]:
    held_out = [shards.class_names[label] for label in np.unique(shards.labels[split.target])]
    if unseen := [name for name in held_out if name not in split.classes]:
        yield f"No source has the target's classes {first_few(unseen)}: their images count as mistakes."
    for method in methods:
        yield from method.notes(shards.manifest.size)
    if shards.manifest.skipped:
        yield f"{len(shards.manifest.skipped)} unreadable files were left out of the data."


def after_training(validation: Predictions, classes: Sequence[str], settings: Settings) -> Iterator[str]:
    accuracy = validation.accuracy(domains_weigh_equally=False)
    blind = 100 * np.bincount(validation.truths).max() / len(validation.truths)
    # A model that finds a rare class may well be right less often than guessing is.
    chance = 100 / len(np.unique(validation.truths))
    finds_classes = validation.balanced_accuracy() > chance + _NEAR_CHANCE * (100 - chance)
    if blind < 100 and accuracy <= blind + _NEAR_CHANCE * (100 - blind) and not finds_classes:
        yield (
            f"This run ended near chance: {accuracy:.1f}% on source validation, where always guessing the commonest "
            f"class gives {blind:.1f}%. Try {_remedies(settings)}; and check that the labels are right."
        )
    if never := [classes[label] for label in validation.never_predicted()]:
        advice = "Add images of them" if settings.balance != "none" else "If they are rare, add --set balance=classes"
        yield f"On source validation, the classes {first_few(never)} are never predicted. {advice}."


def _remedies(settings: Settings) -> str:
    if not settings.pretrained:
        return "a pretrained backbone, more --epochs, or another --lr"
    if not settings.tune:
        return "another --backbone, or --recipe quick"
    return f"--recipe probe, a lower rate (--lr {settings.lr / 10:g}), or more --epochs"
