"""A network's layers on a CPU, where torch's own choice of kernel is a slow one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .convolution import WinogradConvolutions, kernel_dtypes
from .cpu import attention, linear, simd
from .pooled_convolution import ColourBlock, FeatureBlock, pooled_convolution, relu_and_pool_with_torch

_MOST_TOKENS = 300  # Plain attention keeps a weight for each pair of them.


class FastLayers(WinogradConvolutions):
    """In this context, pooling, linear layers and attention take a quicker kernel too, where the processor has one."""

    def __init__(self) -> None:
        super().__init__()
        has = torch.cpu.get_capabilities()
        is_amd = has.get("sse4a")
        # torch's float32 products are MKL's, which run at half of oneDNN's rate on an AMD processor with AVX-512.
        self.takes_onednn = bool(is_amd and has.get("avx512_f") and hasattr(torch.ops.mkldnn, "_linear_pointwise"))
        # There, torch's fused attention also takes two to four times as long in bfloat16 as its three plain steps.
        self.takes_plain_attention = bool(is_amd and has.get("avx512_bf16"))

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is pooled_convolution and torch.float32 in self.dtypes:
            return self._pooled_convolution(*args)
        if function is functional.linear and self.takes_onednn and not kwargs and _is_float32_inference(*args):
            # The operator misreads a bias that is not contiguous.
            inputs, weight, bias = (part if part is None else part.contiguous() for part in (*args, None)[:3])
            return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        is_attention = function is functional.scaled_dot_product_attention
        if is_attention and self.takes_plain_attention and _is_small_bfloat16_attention(args, kwargs or {}):
            queries, keys, values = args
            return (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(dim=-1) @ values
        return super().__torch_function__(function, types, args, kwargs)

    def _pooled_convolution(self, maps: Tensor, weight: Tensor, bias: Tensor) -> Any:
        is_autocast = torch.is_autocast_enabled("cpu")
        if ColourBlock.takes(maps, weight):
            pooled = ColourBlock.apply(maps, weight, bias)
            return pooled.to(torch.get_autocast_dtype("cpu")) if is_autocast else pooled
        if FeatureBlock.takes(maps, weight) and not is_autocast:
            return FeatureBlock.apply(maps, weight, bias)
        maps = super().__torch_function__(torch.conv2d, (), (maps, weight, bias, (1, 1), (1, 1), (1, 1), 1))
        return relu_and_pool_with_torch(maps)


class Avx2Linear(nn.Module):
    """A float32 linear layer for inference. `gelu` is the `approximate` of a GELU that follows it, if one does."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: str | None) -> None:
        super().__init__()
        self.panels = weight.unflatten(0, (-1, simd.LANES)).mT.contiguous()
        self.bias, self.gelu = bias.contiguous(), gelu

    @staticmethod
    def is_faster(weight: Tensor, dtype: torch.dtype) -> bool:
        """Than oneDNN, which has slower products and a far slower GELU where there is no AVX-512."""
        return dtype == torch.float32 and dtype in kernel_dtypes() and not simd.WIDE and len(weight) % simd.LANES == 0

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.detach().flatten(0, -2).contiguous()
        out = rows.new_empty(len(rows), len(self.bias))
        linear.linear(rows.numpy(), self.panels.numpy(), self.bias.numpy(), self.gelu == "none", out.numpy())
        out = out.unflatten(0, tokens.shape[:-1])
        return functional.gelu(out, approximate="tanh") if self.gelu == "tanh" else out


def self_attention(projected: Tensor) -> Tensor:
    """For inference, from queries, keys and values (N, tokens, 3, heads, width) to (N, tokens, heads * width)."""
    count, tokens, _, heads, width = projected.shape
    has_kernel = projected.is_cpu and projected.dtype in kernel_dtypes() and width % attention.PANEL == 0
    if not has_kernel or torch.compiler.is_exporting():
        return functional.scaled_dot_product_attention(*projected.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
    out = projected.new_empty(count, tokens, heads, width)
    stored = torch.uint16 if projected.dtype == torch.bfloat16 else projected.dtype  # NumPy has no bfloat16.
    attention.attend(projected.detach().contiguous().view(stored).numpy(), out.view(stored).numpy())
    return out.flatten(2)


def _is_float32_inference(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """oneDNN's operator has no gradient, and does not follow autocast."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    is_float32 = inputs.dtype == weight.dtype == torch.float32
    return is_float32 and inputs.is_cpu and inputs.numel() > 0 and inputs.ndim >= weight.ndim == 2


def _is_small_bfloat16_attention(args: tuple[Tensor, ...], options: dict[str, Any]) -> bool:
    """A mask, dropout or any other option is left to torch."""
    if len(args) != 3 or any(isinstance(value, Tensor) or value for value in options.values()):
        return False
    return all(part.is_cpu and part.dtype == torch.bfloat16 and part.shape[-2] <= _MOST_TOKENS for part in args)
