"""The names of the methods, and the slot that each one fills."""

from collections.abc import Iterable

from ..errors import FdgError, unknown

VIEWS = ("highpass", "gaussian", "amplitude-mix", "amplitude-swap", "canny", "hed")
TAILS = ("tail", "self-attention")
ALOFTS = ("aloft-e", "aloft-s", "aloft-swap", "aloft-mix", "aloft-only")
FEATURES = (*ALOFTS, "efdmix")
AVERAGING = ("swad",)
METHODS = (*VIEWS, *TAILS, *FEATURES, *AVERAGING)

ORIGINAL = "original"
SCALES = (0.6, 0.7, 0.8, 0.9, 1.0)  # of the amplitude and the phase


def canonical_method(method: str) -> str:
    """One spelling for each combination, so that the order of the names never makes a second run."""
    names = {name.strip() for name in method.lower().split("+")} - {"erm"}
    for name in sorted(names.difference(METHODS)):
        raise unknown("method", name, ("erm", *METHODS))
    if names.issuperset(TAILS):
        raise FdgError("'tail' and 'self-attention' take the same place in the network. Choose one.")
    return "+".join(name for name in METHODS if name in names) or "erm"


def highpass_array(level: int) -> str:
    return f"highpass_{level}"


def gaussian_array(kernel_size: int) -> str:
    return f"gaussian_{kernel_size}"


def numbered(arrays: Iterable[str], view: str) -> dict[str, int]:
    """The level or kernel size of each of a view's arrays."""
    return {array: int(array.removeprefix(f"{view}_")) for array in arrays if array.startswith(f"{view}_")}


def channels_of(array: str) -> int:
    return 3 if array == ORIGINAL or array.startswith("highpass") else 1
