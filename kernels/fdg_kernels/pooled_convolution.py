"""A 3x3 convolution, a ReLU and a 2x2 max-pooling as one operator, which is a block of the digits network.

As three operators, the first block spends most of its time on moving a map that is twenty times the size of its
images. Fused, that map never leaves the registers.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from .convolution import as_array, gradients_with_torch
from .cpu import pooling
from .cpu.simd import LANES
from .definitions import Floats
from .torch_threads import for_ranges


def pooled_convolution(maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """torch's own three operators, unless `FastLayers` takes the call."""
    if has_torch_function((maps, weight, bias)):
        taken: Tensor = handle_torch_function(pooled_convolution, (maps, weight, bias), maps, weight, bias)
        return taken
    return relu_and_pool_with_torch(functional.conv2d(maps, weight, bias, padding=1))


def relu_and_pool_with_torch(maps: Tensor) -> Tensor:
    return functional.max_pool2d(functional.relu(maps, inplace=True), 2)


def can_pool(maps: Tensor, channels: int) -> bool:
    """Whether the kernels take maps of this size and type, once they have so many channels."""
    is_float32_batch = maps.is_cpu and maps.dtype == torch.float32 and maps.ndim == 4 and maps.numel() > 0
    return is_float32_batch and maps.shape[2] % 2 == maps.shape[3] % 2 == channels % LANES == 0


def can_fuse(images: Tensor, weight: Tensor) -> bool:
    is_of_colours = weight.dtype == torch.float32 and weight.shape[1:] == (pooling.COLOURS, 3, 3)
    return is_of_colours and can_pool(images, len(weight)) and images.shape[1] == pooling.COLOURS


class ReluAndPool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        out, winners = _empty_results(maps, maps.shape[1])
        for_ranges(len(maps), partial(pooling.pool, as_array(maps), as_array(out), as_array(winners)))
        context.save_for_backward(winners)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _unpool(gradient, *context.saved_tensors)


class FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out, winners = _empty_results(images, len(weight))
        taps = weight.detach().permute(2, 3, 1, 0).reshape(3, pooling.ROW_TAPS, -1).contiguous()
        operands = _padded(images), taps.numpy(), bias.detach().contiguous().numpy(), as_array(out), as_array(winners)
        for_ranges(len(images), partial(pooling.convolve_and_pool, *operands))
        context.save_for_backward(images, weight, winners)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, winners = context.saved_tensors
        if torch.is_grad_enabled() or context.needs_input_grad[0]:  # Plain training needs neither.
            return gradients_with_torch(_unpool(gradient, winners), images, weight, context.needs_input_grad)
        sums = torch.zeros(len(images), 3, pooling.ROW_TAPS, len(weight))
        bias_sums = torch.zeros(len(images), len(weight))
        operands = _padded(images), as_array(gradient), as_array(winners), sums.numpy(), bias_sums.numpy()
        for_ranges(len(images), partial(pooling.add_gradients, *operands))
        return None, sums.sum(0).view(3, 3, pooling.COLOURS, -1).permute(3, 2, 0, 1), bias_sums.sum(0)


def _unpool(gradient: Tensor, winners: Tensor) -> Tensor:
    count, channels, height, width = gradient.shape
    if torch.is_grad_enabled():  # A second derivative will follow, which torch's own operators have.
        places = torch.stack([gradient * (winners == place) for place in range(4)], dim=2)
        return functional.pixel_shuffle(places.flatten(1, 2), 2)
    out = torch.empty(count, channels, 2 * height, 2 * width, memory_format=torch.channels_last)
    for_ranges(count, partial(pooling.unpool, as_array(gradient), as_array(winners), as_array(out)))
    return out


def _empty_results(maps: Tensor, channels: int) -> tuple[Tensor, Tensor]:
    shape = len(maps), channels, maps.shape[2] // 2, maps.shape[3] // 2
    empty = partial(torch.empty, shape, memory_format=torch.channels_last)
    return empty(dtype=torch.float32), empty(dtype=torch.uint8)


def _padded(images: Tensor) -> Floats:
    return (
        functional.pad(images.detach().permute(0, 2, 3, 1).flatten(2), [pooling.COLOURS] * 2 + [1, 1])
        .contiguous()
        .numpy()
    )
