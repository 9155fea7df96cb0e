"""Batch norm with frozen statistics, for training on a GPU.

torch's gradient of it is written channels-first and then copied back, which is a third of a ResNet-18's step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class FastFrozenNorms(TorchFunctionMode):
    """In this context, that gradient keeps its layout. It costs the host more, which a CUDA graph pays only once."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.batch_norm and not kwargs["training"] and kwargs["bias"] is not None:
            return _FrozenNorm.apply(*args, kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return function(*args, **kwargs)


class _FrozenNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, maps: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        normalised, *statistics = torch.native_batch_norm(maps, weight, bias, mean, variance, False, 0, eps)
        context.save_for_backward(maps, weight, mean, variance, *statistics)
        context.eps = eps
        return normalised

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _, weight, mean, variance, *_ = context.saved_tensors
        # The layer is a factor and a shift, so the maps' gradient is the same layer without the shift.
        of_maps, _, _ = torch.native_batch_norm(
            gradient, weight, None, torch.zeros_like(mean), variance, False, 0, context.eps
        )
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, *context.saved_tensors, False, context.eps, [False, True, True]
        )
        return of_maps, None, None, of_weight, of_bias, None
