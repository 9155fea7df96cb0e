"""3x3 convolutions for float32 training on a CPU, with a quarter of the multiplications.

torch multiplies at the full rate of the core, so only doing fewer can be faster.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .cpu import winograd
from .cpu.simd import LANES

_COEFFICIENTS = winograd.SIDE**2
_TILES_AT_ONCE = 256  # enough for fast products, and few enough to stay in the cache
# Below these, the transforms cost more than the products save.
_FEWEST_CHANNELS, _FEWEST_TILES = 64, 32


class WinogradConvolutions(TorchFunctionMode):
    """In this context, each `conv2d` that gains from Winograd's algorithm uses it."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1) and _gains(*args[:2]):
            maps, weight, bias = args[:3]
            out = _Convolution.apply(maps, weight)
            return out if bias is None else out + bias[:, None, None]
        return function(*args, **kwargs or {})


def _gains(maps: Tensor, weight: Tensor) -> bool:
    return (
        maps.ndim == 4
        and maps.is_cpu
        and maps.dtype == weight.dtype == torch.float32
        and weight.shape[1:] == (maps.shape[1], 3, 3)
        and all(channels >= _FEWEST_CHANNELS and channels % LANES == 0 for channels in weight.shape[:2])
        and min(maps.shape[2:]) >= winograd.STRIDE
        and len(maps) * winograd.tiles_per_map(*maps.shape[2:]) >= _FEWEST_TILES
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor) -> Tensor:
        maps = maps.contiguous(memory_format=torch.channels_last)
        filters = torch.from_numpy(winograd.WEIGHT_TRANSFORM) @ weight.permute(2, 3, 0, 1).reshape(9, -1)
        filters = filters.view(_COEFFICIENTS, *weight.shape[:2])
        context.save_for_backward(maps, filters)
        out = torch.empty(len(maps), len(weight), *maps.shape[2:], memory_format=torch.channels_last)
        for part in _parts(maps):
            _gather(_spread(maps[part], inputs=True), filters.mT, out[part], inputs=False)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        maps, filters = context.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        for_maps, for_filters = torch.empty_like(maps), torch.empty_like(filters)
        for part in _parts(maps):
            tiles = _spread(gradient[part], inputs=False)
            _gather(tiles, filters, for_maps[part], inputs=True)
            for_filters.baddbmm_(tiles.mT, _spread(maps[part], inputs=True), beta=1 if part.start else 0)
        for_weight = torch.from_numpy(winograd.WEIGHT_TRANSFORM).T @ for_filters.flatten(1)
        return for_maps, for_weight.view(3, 3, *filters.shape[1:]).permute(2, 3, 0, 1)


def _parts(maps: Tensor) -> Iterator[slice]:
    step = -(-_TILES_AT_ONCE // winograd.tiles_per_map(*maps.shape[2:]))
    return (slice(start, start + step) for start in range(0, len(maps), step))


def _spread(maps: Tensor, inputs: bool) -> Tensor:
    """(36, tiles, channels)."""
    tiles = torch.empty(len(maps) * winograd.tiles_per_map(*maps.shape[2:]), _COEFFICIENTS, maps.shape[1])
    winograd.spread(maps.detach().permute(0, 2, 3, 1).numpy(), tiles.numpy(), inputs=inputs)
    return tiles.transpose(0, 1)


def _gather(tiles: Tensor, filters: Tensor, out: Tensor, inputs: bool) -> None:
    products = torch.empty(tiles.shape[1], _COEFFICIENTS, filters.shape[2])
    torch.bmm(tiles, filters, out=products.transpose(0, 1))
    winograd.gather(products.numpy(), out.permute(0, 2, 3, 1).numpy(), inputs=inputs)
