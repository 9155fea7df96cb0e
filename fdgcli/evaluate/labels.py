"""Names runs by what differs between them."""

from collections.abc import Sequence
from typing import Any

from ..spec.runs import RunSpec
from ..spec.settings import as_text

# These need no key to be understood, and come first. Most other settings follow from them.
_PLAIN = ("method", "backbone", "recipe")
_NEXT = ("dataset", "target", "seed", "image_size", "weights")
_LONGEST_VALUE = 40


def run_labels(specs: Sequence[RunSpec]) -> list[str]:
    """The method, and each further setting that tells some runs apart which the earlier ones do not.

    A run that trained on all its images, as one of `fit` does, was chosen for its backbone and recipe. Those lead then.
    """
    values = [_values(spec) for spec in specs]
    keys = ["backbone", "recipe"] if any(spec.settings.train_on_validation for spec in specs) else ["method"]
    for key in dict.fromkeys((*_PLAIN, *_NEXT, *(key for run in values for key in run))):
        if _kinds(values, [*keys, key]) > _kinds(values, keys):
            keys.append(key)
    labels = [
        " ".join(run[key] if key in _PLAIN else f"{key}={run[key]}" for key in keys if key in run)
        + ("" if spec.settings.pretrained else " (from scratch)")
        + (" adapted" if spec.adaptation else "")
        for spec, run in zip(specs, values, strict=True)
    ]
    return [label if labels.count(label) == 1 else f"{label} #{place}" for place, label in enumerate(labels, 1)]


def _values(spec: RunSpec) -> dict[str, str]:
    named: dict[str, Any] = {"recipe": spec.recipe, "dataset": spec.dataset, "target": spec.target_name}
    settings = spec.used_settings.in_effect() | named | {"data": spec.fingerprint[:8]}
    return {key: as_text(value)[:_LONGEST_VALUE] for key, value in settings.items()}


def _kinds(values: Sequence[dict[str, str]], keys: Sequence[str]) -> int:
    return len({tuple(run.get(key) for key in keys) for run in values})
