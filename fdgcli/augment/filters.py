"""Computes a chunk's stored arrays from its originals, on the CPU or on a GPU."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import fdg_kernels
from fdg_kernels.definitions import Images

from ..errors import unknown
from ..spec.methods import ORIGINAL, VIEWS, gaussian_array, highpass_array, numbered
from ..spec.settings import Gaussian
from ..spec.workspace import Workspace

if TYPE_CHECKING:
    from ..views.hed import Hed

# Calling it waits until the arrays are in host memory.
Pending = Callable[[], dict[str, Images]]


def requested_arrays(levels: int, views: Iterable[str]) -> tuple[str, ...]:
    """The arrays for `--levels` and `--views`. The amplitude views are random, so they have none."""
    arrays = [ORIGINAL, *(highpass_array(level) for level in range(1, levels + 1))]
    for view in views:
        if sized := re.fullmatch(r"gaussian(?:[_-](\d+))?", view):
            arrays.append(gaussian_array(Gaussian.parse({"size": sized[1]} if sized[1] else {}, view).size))
        elif view in ("canny", "hed"):
            arrays.append(view)
        elif view not in VIEWS:
            raise unknown("view", view, (*VIEWS, "gaussian-SIZE"))
    return tuple(dict.fromkeys(arrays))


class Filters:
    def __init__(self, workspace: Workspace, backend: str = "cpu") -> None:
        self._workspace, self._backend = workspace, backend

    def start(self, images: Any, arrays: Sequence[str]) -> Pending:
        """On a GPU, this returns once the work is queued."""
        if self._backend == "cuda":
            from . import cuda_transfer

            on_device = cuda_transfer.to_device(images)
            pending = cuda_transfer.start_download({ORIGINAL: on_device} | _kernel_views(on_device, arrays))
            return lambda: self._with_edges(pending(), arrays)
        on_host = images.get() if hasattr(images, "get") else images
        computed = self._with_edges({ORIGINAL: on_host} | _kernel_views(on_host, arrays), arrays)
        return lambda: computed

    @cached_property
    def hed(self) -> "Hed":
        import torch

        from ..views.hed import load_hed

        on_gpu = self._backend == "cuda" and torch.cuda.is_available()
        return load_hed(self._workspace).to("cuda" if on_gpu else "cpu")

    def _with_edges(self, computed: dict[str, Images], arrays: Sequence[str]) -> dict[str, Images]:
        if "canny" in arrays:
            from ..views.canny import canny_edges

            computed["canny"] = canny_edges(computed[ORIGINAL])
        if "hed" in arrays:
            import torch

            computed["hed"] = self.hed(torch.from_numpy(computed[ORIGINAL]).to(self.hed.mean.device)).cpu().numpy()
        return {array: computed[array] for array in arrays}


def _kernel_views(images: Any, arrays: Sequence[str]) -> dict[str, Any]:
    levels = numbered(arrays, "highpass")
    views = dict(zip(levels, fdg_kernels.highpass(images, [*levels.values()]), strict=True)) if levels else {}
    return views | {
        array: fdg_kernels.gaussian_highpass(images, size) for array, size in numbered(arrays, "gaussian").items()
    }
