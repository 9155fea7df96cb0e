"""Puts pretrained weights into a backbone, all of them but the classifier's, or none."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from ..data.download import fetch
from ..errors import FdgError
from ..spec.weights_source import run_of
from ..spec.workspace import Workspace
from .checkpoints import read_state, require_fit, without_prefixes

WAYS_OUT = "Or name a local file with --weights FILE, or train from scratch with --no-pretrained."
_TRUNK = "visual.trunk."  # where an OpenCLIP model keeps an image tower of timm's
_BESIDE_BACKBONE = ("tail.", "stage_methods.", "renormalise.")  # in the weights of a run


def load_weights(backbone: Any, file: Path, name: str, *, mapped: bool = False) -> None:
    """The classifier is loaded too if it fits, so a model with its original classes is the original.

    `mapped` weights stay in their file, which saves the time of a copy. That file must never change.
    """
    blank = backbone.state_dict()
    state = read_state(run.weights_file if (run := run_of(file)) else file)
    if any(key.startswith(_BESIDE_BACKBONE) for key in state) and any(key.startswith("backbone.") for key in state):
        state = {key: value for key, value in state.items() if not key.startswith(_BESIDE_BACKBONE)}
    if trunk := {key.removeprefix(_TRUNK): value for key, value in state.items() if key.startswith(_TRUNK)}:
        state = trunk
    state = without_prefixes(state, blank)
    # By timm's convention, this function beside a model renames old keys and resizes embeddings.
    if adapt := getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None):
        try:
            state = adapt(state, backbone)
        except (KeyError, IndexError, RuntimeError, ValueError, AssertionError) as error:
            raise FdgError(f"{file} does not fit {name}: {error}") from None
    classifier = backbone.pretrained_cfg.get("classifier") or ()
    heads = tuple(f"{head}." for head in ([classifier] if isinstance(classifier, str) else classifier))
    blank_head = {key: value for key, value in blank.items() if key.startswith(heads)}
    if not all(key in state and state[key].shape == value.shape for key, value in blank_head.items()) or not blank_head:
        state = {key: value for key, value in state.items() if not key.startswith(heads)} | blank_head
    require_fit(state, blank, file, name)
    backbone.load_state_dict(blank | {key: state[key].to(blank[key].dtype) for key in state}, assign=mapped)


def download_weights(name: str, workspace: Workspace) -> Path:
    return fetch(name, workspace, WAYS_OUT)[0]


def with_pretrained(build: Callable[..., nn.Module], options: dict[str, Any], download: str | None) -> nn.Module:
    """Builds one of fdg's own models for `timm.create_model`."""
    timm_only = ("pretrained_cfg", "pretrained_cfg_overlay", "cache_dir")
    model = build(**{key: value for key, value in options.items() if key not in timm_only})
    if download:
        load_weights(model, download_weights(download, Workspace.locate()), download)
    return model
