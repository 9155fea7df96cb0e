"""3x3 convolutions on a CPU, with under half of the multiplications.

torch multiplies at nearly the full rate of the core, so only doing fewer can be faster.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import torch_threads
from .cpu import tiles, winograd

_ALGORITHMS = {torch.float32: tiles.FOR_FLOAT32, torch.bfloat16: tiles.FOR_BFLOAT16}
_FEWEST_CHANNELS = 64  # Below this, the transforms cost more than the products save.
_MOST_THREADS = 8  # Each thread's share is handed over in Python, one at a time.


def kernel_dtypes() -> set[torch.dtype]:
    """Those in which fdg's own matrix product keeps up with torch's on this processor."""
    has = torch.cpu.get_capabilities()
    # AMX multiplies many times faster than the vector units that these kernels use.
    wins = {torch.float32: has.get("avx2"), torch.bfloat16: has.get("avx512_bf16") and not has.get("amx_bf16")}
    has_threads = torch_threads.AVAILABLE and torch.get_num_threads() <= _MOST_THREADS
    return {dtype for dtype, is_faster in wins.items() if is_faster and has_threads}


class WinogradConvolutions(TorchFunctionMode):
    """In this context, each `conv2d` that gains from Winograd's algorithm uses it. It follows autocast.

    The choice goes by the processor's features and the shapes, and never by a clock, so a run repeats exactly.
    """

    def __init__(self) -> None:
        super().__init__()
        self.dtypes = kernel_dtypes()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1):
            maps, weight, bias = args[:3]
            dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else maps.dtype
            if dtype in self.dtypes and _gains(maps, weight, dtype):
                return _Convolution.apply(maps.to(dtype), weight, bias)
        return function(*args, **kwargs or {})


def _gains(maps: Tensor, weight: Tensor, dtype: torch.dtype) -> bool:
    return (
        maps.ndim == 4
        and maps.is_cpu
        and weight.dtype == torch.float32
        and weight.shape[1:] == (maps.shape[1], 3, 3)
        and all(channels >= _FEWEST_CHANNELS and channels % winograd.PANEL == 0 for channels in weight.shape[:2])
        and winograd.gains(len(maps), maps.shape[2], maps.shape[3], _ALGORITHMS[dtype])
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(maps, weight)
        return _convolve(maps, weight, weight.new_zeros(len(weight)) if bias is None else bias, backward=False)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight), (of_maps, of_weight, of_bias) = context.saved_tensors, context.needs_input_grad
        if torch.is_grad_enabled():  # A second derivative will follow, which torch's own operators have.
            return gradients_with_torch(gradient, maps, weight, context.needs_input_grad)
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        return (
            _convolve(gradient, weight, weight.new_zeros(maps.shape[1]), backward=True) if of_maps else None,
            torch.from_numpy(winograd.weight_gradient(as_array(maps), as_array(gradient))).permute(0, 3, 1, 2)
            if of_weight
            else None,
            gradient.sum((0, 2, 3), dtype=torch.float32) if of_bias else None,
        )


def gradients_with_torch(
    gradient: Tensor, maps: Tensor, weight: Tensor, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Those of a padded 3x3 convolution, for its maps, its weight and its bias."""
    return tuple(
        torch.ops.aten.convolution_backward(
            gradient, maps, weight.to(maps.dtype), [len(weight)], [1, 1], [1, 1], [1, 1], False, [0, 0], 1, wanted
        )
    )


def _convolve(maps: Tensor, weight: Tensor, bias: Tensor, *, backward: bool) -> Tensor:
    out = torch.empty(len(maps), len(bias), *maps.shape[2:], dtype=maps.dtype, memory_format=torch.channels_last)
    offsets = bias.detach().float().contiguous().numpy()
    winograd.convolve(as_array(maps), as_array(weight), offsets, as_array(out), backward=backward)
    return out


def as_array(tensor: Tensor) -> NDArray[Any]:
    """The kernels' layout, with the channels last. A tensor that has it already shares its memory with the array."""
    channels_last = tensor.detach().permute(0, 2, 3, 1).contiguous()
    return (channels_last.view(torch.uint16) if tensor.dtype == torch.bfloat16 else channels_last).numpy()
