"""fdg's parts for your own training loop. They load on first use, so the command line starts quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data.torch_dataset import ShardDataset
    from .errors import FdgError
    from .evaluate.trained import load_model
    from .models.aloft import Aloft
    from .models.tail import TailInteraction
    from .transforms import GaussianHighPass, HighPass, ScaleSpectrum, TwoStepHighPass

__all__ = [
    "Aloft",
    "FdgError",
    "GaussianHighPass",
    "HighPass",
    "ScaleSpectrum",
    "ShardDataset",
    "TailInteraction",
    "TwoStepHighPass",
    "load_model",
]

_HOMES = {
    "Aloft": "models.aloft",
    "FdgError": "errors",
    "GaussianHighPass": "transforms",
    "HighPass": "transforms",
    "ScaleSpectrum": "transforms",
    "ShardDataset": "data.torch_dataset",
    "TailInteraction": "models.tail",
    "TwoStepHighPass": "transforms",
    "load_model": "evaluate.trained",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
