"""fdg's Python interface. Its names load on first use, so the command line starts quickly."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapt.api import adapt_model
    from .augment.api import augment_dataset
    from .data.torch_dataset import ShardDataset
    from .errors import FdgError
    from .evaluate.classify import predict_images
    from .evaluate.export import export_run
    from .evaluate.predictor import Predictor
    from .evaluate.trained import load_model
    from .fit.api import fit_model
    from .methods.base import Batch, Method, Step, Tail, Training
    from .methods.view import View
    from .models.aloft import Aloft
    from .models.network import Network, Output
    from .models.tail import TailInteraction
    from .report.evaluation import evaluate_runs
    from .spec.base import Frozen
    from .spec.ranges import Choice, LogUniform, Times, Uniform
    from .sweep.run_table import run_table
    from .sweep.table_result import TableResult
    from .train.api import train_runs
    from .transforms import GaussianHighPass, HighPass, ScaleSpectrum, TwoStepHighPass

__all__ = [
    "Aloft", "Batch", "Choice", "FdgError", "Frozen", "GaussianHighPass", "HighPass", "LogUniform", "Method", "Network",
    "Output", "Predictor", "ScaleSpectrum", "ShardDataset", "Step", "TableResult", "Tail", "TailInteraction", "Times",
    "Training", "TwoStepHighPass", "Uniform", "View", "adapt_model", "augment_dataset", "evaluate_runs", "export_run",
    "fit_model", "load_model", "predict_images", "run_table", "train_runs",
]  # fmt: skip

_NAMES_BY_MODULE = {
    "adapt.api": ("adapt_model",),
    "augment.api": ("augment_dataset",),
    "data.torch_dataset": ("ShardDataset",),
    "errors": ("FdgError",),
    "evaluate.classify": ("predict_images",),
    "evaluate.export": ("export_run",),
    "evaluate.predictor": ("Predictor",),
    "evaluate.trained": ("load_model",),
    "fit.api": ("fit_model",),
    "methods.base": ("Batch", "Method", "Step", "Tail", "Training"),
    "methods.view": ("View",),
    "models.aloft": ("Aloft",),
    "models.network": ("Network", "Output"),
    "models.tail": ("TailInteraction",),
    "report.evaluation": ("evaluate_runs",),
    "sweep.run_table": ("run_table",),
    "spec.base": ("Frozen",),
    "spec.ranges": ("Choice", "LogUniform", "Times", "Uniform"),
    "sweep.table_result": ("TableResult",),
    "train.api": ("train_runs",),
    "transforms": ("GaussianHighPass", "HighPass", "ScaleSpectrum", "TwoStepHighPass"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
