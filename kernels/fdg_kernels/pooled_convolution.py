"""A 3x3 convolution, a ReLU and a 2x2 max-pooling as one operator, which is a block of the digits network.

As three operators, the first block spends most of its time on moving a map that is twenty times the size of its
images. Fused, that map never leaves the registers. The other blocks gain in the backward pass, where they know that
most of the convolution's outputs have no gradient.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from .convolution import WinogradConvolutions, as_array, gradients_with_torch
from .cpu import pooling, sparse_gradients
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


class ColourBlock(torch.autograd.Function):
    """The first block, which reads the images."""

    @staticmethod
    def takes(images: Tensor, weight: Tensor) -> bool:
        return _can_pool(images, weight) and images.shape[1] == pooling.COLOURS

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


class FeatureBlock(torch.autograd.Function):
    """A later block, which reads a feature map."""

    @staticmethod
    def takes(maps: Tensor, weight: Tensor) -> bool:
        return _can_pool(maps, weight) and maps.shape[1] % sparse_gradients.PANEL == 0

    @staticmethod
    def forward(context: Any, maps: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        with WinogradConvolutions():
            convolved = torch.conv2d(maps, weight, bias, (1, 1), (1, 1), (1, 1), 1)
        out, winners = _empty_results(maps, len(weight))
        for_ranges(len(maps), partial(pooling.pool, as_array(convolved), as_array(out), as_array(winners)))
        context.save_for_backward(maps, weight, winners)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (maps, weight, winners), (of_maps, of_weight, of_bias) = context.saved_tensors, context.needs_input_grad
        if torch.is_grad_enabled():  # A second derivative will follow, which torch's own operators have.
            return gradients_with_torch(_unpool(gradient, winners), maps, weight, context.needs_input_grad)
        pooled = as_array(gradient), as_array(winners)
        for_maps = for_weight = None
        if of_maps:
            for_maps = torch.empty(maps.shape, memory_format=torch.channels_last)
            sparse_gradients.of_maps(as_array(weight), *pooled, as_array(for_maps))
        if of_weight:
            for_weight = torch.from_numpy(sparse_gradients.of_weight(as_array(maps), *pooled)).permute(0, 3, 1, 2)
        return for_maps, for_weight, (gradient * (winners != pooling.NO_WINNER)).sum((0, 2, 3)) if of_bias else None


def _can_pool(maps: Tensor, weight: Tensor) -> bool:
    is_float32_batch = maps.is_cpu and maps.dtype == weight.dtype == torch.float32 and maps.ndim == 4
    if not is_float32_batch or maps.numel() == 0 or weight.shape[1:] != (maps.shape[1], 3, 3):
        return False
    return maps.shape[2] % 2 == maps.shape[3] % 2 == len(weight) % LANES == 0


def _unpool(gradient: Tensor, winners: Tensor) -> Tensor:
    places = torch.stack([gradient * (winners == place) for place in range(4)], dim=2)
    return functional.pixel_shuffle(places.flatten(1, 2), 2)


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
