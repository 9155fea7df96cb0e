"""A linear layer that multiplies 8-bit integers, with oneDNN's kernel."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# A processor without VNNI adds two products of a byte and a weight in 16 bits, which larger weights would overflow.
_LARGEST_WEIGHT = 64
_TINY = 1e-12


def has_int8_kernel(device: torch.device) -> bool:
    return device.type == "cpu" and "x86" in torch.backends.quantized.supported_engines


class Int8Linear(nn.Module):
    """Each output has a scale of its own, and each token of the input spreads its own range over the 256 levels.

    So a few huge tokens cost the others no precision, and an image's result does not depend on its batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor, gelu: str | None) -> None:
        super().__init__()
        self.scales = weight.abs().amax(dim=1).clamp(min=_TINY) / _LARGEST_WEIGHT
        rounded = (weight / self.scales[:, None]).round_()
        self.weight = torch.ops.onednn.qlinear_prepack(rounded.to(torch.int8), None)
        self.weight_sums, self.zero_points = (
            rounded.sum(dim=1) * self.scales,
            torch.zeros(len(weight), dtype=torch.int64),
        )
        self.bias, self.gelu = bias, gelu

    def forward(self, tokens: Tensor) -> Tensor:
        rows = tokens.flatten(0, -2)
        lowest = rows.amin(dim=1, keepdim=True)
        step = (rows.amax(dim=1, keepdim=True) - lowest).clamp(min=_TINY) / 255
        levels = (rows - lowest).div_(step).round_().to(torch.int16).to(torch.uint8)  # Directly is slower.
        plain_float32 = (None, 1.0, 0, torch.float32, "none", (), "")  # no bias, no output scale and no activation
        products = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self.weight, self.scales, self.zero_points, *plain_float32
        )
        outputs = torch.addcmul(self.bias, products, step, out=products).addcmul_(lowest, self.weight_sums)
        outputs = outputs.view(*tokens.shape[:-1], -1)
        return functional.gelu(outputs, approximate=self.gelu) if self.gelu else outputs
