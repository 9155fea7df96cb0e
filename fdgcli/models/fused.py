"""Two operations of GFNet with their own backward passes, where autograd's dominate a step on a CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def complex_product(spectrum: Tensor, weight: Tensor) -> Tensor:
    """(B, 2, ...) times (2, ...), each with its real and then its imaginary parts."""
    if _is_eager_training(spectrum):
        product: Tensor = _ComplexProduct.apply(spectrum, weight)
        return product
    (real, imag), (a, b) = spectrum.unbind(1), weight
    return torch.stack([real * a - imag * b, real * b + imag * a], dim=1)


def gelu(values: Tensor) -> Tensor:
    has_fast_kernel = values.is_cpu and values.dtype == torch.bfloat16 and _is_eager_training(values)
    if has_fast_kernel and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        activated: Tensor = _OneDnnGelu.apply(values)
        return activated
    return functional.gelu(values)


def _is_eager_training(values: Tensor) -> bool:
    """A compiler or an exporter does better with the plain form."""
    return values.requires_grad and not torch.compiler.is_compiling()


class _ComplexProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, spectrum: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(spectrum, weight)
        return _product(spectrum, weight[0], weight[1], conjugate=False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        spectrum, weight = context.saved_tensors
        for_weight = _product(gradient, spectrum[:, 0], spectrum[:, 1], conjugate=True).sum(dim=0)
        return _product(gradient, weight[0], weight[1], conjugate=True), for_weight


def _product(spectrum: Tensor, a: Tensor, b: Tensor, conjugate: bool) -> Tensor:
    """Times a + jb, or its conjugate, in three passes and one allocation."""
    sign = -1 if conjugate else 1
    out = spectrum * a.unsqueeze(-4)
    out[:, 0].addcmul_(spectrum[:, 1], b, value=-sign)
    out[:, 1].addcmul_(spectrum[:, 0], b, value=sign)
    return out


class _OneDnnGelu(torch.autograd.Function):
    """torch uses oneDNN for GELU but not for its gradient, which is then several times slower."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        context.save_for_backward(values)
        return functional.gelu(values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (values,) = context.saved_tensors
        flat: Tensor = torch.ops.aten.gelu_backward(gradient.flatten().to_mkldnn(), values.flatten().to_mkldnn())
        return flat.to_dense().view(values.shape)
