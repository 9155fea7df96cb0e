"""Writes files of weights, and reads them without running the code that a pickle can hold."""

import argparse
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from ..errors import FdgError, first_few
from ..files import atomic

State = dict[str, Tensor]

# Where training scripts keep the weights, and what DDP, torch.compile and Lightning put before each name.
_WRAPPERS = ("model", "state_dict", "model_state_dict", "model_state", "net", "network", "weights")
_PREFIXES = ("module.", "_orig_mod.", "model.", "net.", "network.", "backbone.")


def write_state(file: Path, state: State) -> None:
    """Straight from the tensors, since copies of a large model take longer than the disk. Tied ones are parted."""
    owners = {value.untyped_storage().data_ptr(): key for key, value in state.items()}.values()
    apart = {key: value.to("cpu", copy=key not in owners).contiguous() for key, value in state.items()}
    with atomic(file) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            safetensors.torch.save_file(apart, temporary)
        except safetensors.SafetensorError as error:
            if found := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1])), str(file)) from None
            raise
        temporary.chmod(mode)  # safetensors lets only the owner read its files.


def read_state(file: Path) -> State:
    """The tensors of a safetensors or torch file, from under the usual keys."""
    content = _read(file)
    while isinstance(content, dict) and (keys := [key for key in _WRAPPERS if isinstance(content.get(key), dict)]):
        content = content[keys[0]]
    if not isinstance(content, dict) or not all(isinstance(value, Tensor) for value in content.values()):
        raise FdgError(f"{file} holds no weights at its top, or under one of the keys {', '.join(_WRAPPERS)}.")
    return {str(key): value for key, value in content.items()}


def without_prefixes(state: State, expected: Mapping[str, Tensor]) -> State:
    """Takes off each prefix that all the names share, unless the network's own names have it."""
    for prefix in _PREFIXES:
        if (
            state
            and all(key.startswith(prefix) for key in state)
            and not any(key.startswith(prefix) for key in expected)
        ):
            return without_prefixes({key.removeprefix(prefix): value for key, value in state.items()}, expected)
    return state


def _read(file: Path) -> object:
    # Beside the weights, training scripts save their flags and NumPy scores.
    numbers = [type(np.dtype(code)) for code in "?bBhiIlLefd"]
    rebuilders = [value.__reduce__()[0] for value in (np.float64(0), np.zeros(1))]
    from_numpy_1 = [(function, f"numpy.core.multiarray.{function.__name__}") for function in rebuilders]  # type: ignore[union-attr]
    harmless: list[Any] = [argparse.Namespace, np.dtype, np.ndarray, *numbers, *rebuilders, *from_numpy_1]
    try:
        if file.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(file)
        require_intact(file)
        with torch.serialization.safe_globals(harmless):
            return torch.load(file, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise FdgError(f"{file} holds more than tensors, or is no checkpoint. fdg does not run pickled code.") from None
    except Exception as error:  # torch and safetensors raise many types on a damaged file.
        if "legacy .tar format" in str(error):
            raise FdgError(
                f"{file} is in torch's old tar format, which can be read only by running pickled code. If you trust "
                "it, convert it in Python: torch.save(torch.load(OLD, weights_only=False), NEW)"
            ) from None
        raise FdgError(f"{file} is damaged, cut short, or no checkpoint ({str(error).partition('.')[0]}).") from None


def require_intact(file: Path) -> None:
    """torch writes a CRC for each tensor of its zip files, and never checks one."""
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(member.CRC for member in archive.infolist()) and archive.testzip():  # torch can leave them out.
                raise ValueError("a part of it does not match its checksum")


def require_fit(given: Mapping[str, Tensor], expected: Mapping[str, Tensor], file: Path, network: str) -> None:
    problems = {
        "missing": [key for key in expected if key not in given and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in given if key not in expected],
        "of another shape": [
            f"{key} is {tuple(given[key].shape)}, not {tuple(value.shape)}"
            for key, value in expected.items()
            if key in given and given[key].shape != value.shape
        ],
    }
    if found := [f"{len(keys)} {kind} ({first_few(keys, 2)})" for kind, keys in problems.items() if keys]:
        raise FdgError(f"{file} does not fit {network}. Tensors: {'; '.join(found)}.")
