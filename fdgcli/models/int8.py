"""A linear layer that multiplies 8-bit integers, with oneDNN's kernel."""

from functools import cached_property

import torch
from torch import Tensor, nn

# A processor without VNNI adds two products of a byte and a weight in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_TINY = 1e-12


def has_int8_kernel(device: torch.device) -> bool:
    return device.type == "cpu" and "x86" in torch.backends.quantized.supported_engines


class Int8Linear(nn.Module):
    """Each output has a scale of its own, and so has each token of the input, which is found as it comes.

    So a few huge tokens cost the others no precision, and an image's result does not depend on its batch.
    `one_sided` is for inputs that are hardly ever negative, as after GELU, which then get all 256 levels.
    """

    weight: Tensor  # int8 (inputs, outputs)
    scales: Tensor
    weight_sums: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, gelu: str | None = None, one_sided: bool = False) -> None:
        super().__init__()
        self.one_sided, self.gelu, weight = one_sided, gelu, weight.detach()
        scales = weight.abs().amax(dim=1).clamp(min=_TINY) / _LARGEST_WEIGHT
        rounded = (weight / scales[:, None]).round_()
        self.register_buffer("weight", rounded.to(torch.int8).T.contiguous())
        self.register_buffer("scales", scales)
        self.register_buffer("weight_sums", rounded.sum(dim=1) * scales)
        self.register_buffer("bias", bias.detach())

    def forward(self, tokens: Tensor) -> Tensor:
        outputs = self._linear(tokens)
        return nn.functional.gelu(outputs, approximate=self.gelu) if self.gelu else outputs

    def _linear(self, tokens: Tensor) -> Tensor:
        shape = (*tokens.shape[:-1], len(self.scales))
        if torch.compiler.is_exporting():  # One node, which `int8_onnx` spells out. Tracing each step takes a minute.
            name = "fdg::OneSidedLinear" if self.one_sided else "fdg::SymmetricLinear"
            inputs = [tokens, self.weight, self.scales, self.bias, *([self.weight_sums] if self.one_sided else [])]
            return torch.onnx.ops.symbolic(name, inputs, dtype=torch.float32, shape=shape, version=1)
        rows = tokens.detach().flatten(0, -2)
        highest, lowest = rows.amax(dim=1, keepdim=True), rows.amin(dim=1, keepdim=True)
        if self.one_sided:
            lowest = lowest.clamp(max=0)
            step = (highest.clamp(min=_TINY) - lowest) / 254  # One level is spare, since `zero` is rounded.
            zero = (0.5 - lowest / step).round()
            products = self._multiply(rows, step, zero, 0).addcmul_(zero, self.weight_sums, value=-1)
        else:
            step = torch.maximum(highest, -lowest).clamp(min=_TINY) / 127
            products = self._multiply(rows, step, torch.full_like(step, 128), 128)
        return torch.addcmul(self.bias, products, step, out=products).reshape(shape)

    def _multiply(self, rows: Tensor, step: Tensor, zero: Tensor, offset: int) -> Tensor:
        """(round(rows / step) + zero - offset) @ weight * scales"""
        levels = torch.addcmul(zero + 0.5, rows, 1 / step).to(torch.int16).to(torch.uint8)  # Directly is slower.
        products: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels,
            1.0,
            offset,
            self._packed,
            self.scales,
            self._no_offsets,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        return products

    @cached_property
    def _packed(self) -> Tensor:
        packed: Tensor = torch.ops.onednn.qlinear_prepack(self.weight.T.contiguous(), None)
        return packed

    @cached_property
    def _no_offsets(self) -> Tensor:
        return torch.zeros(len(self.scales), dtype=torch.int64)
