from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from ..spec.base import Ascending, Frozen, Several
from .view import View

if TYPE_CHECKING:
    from torch import Tensor

    from fdg_kernels.definitions import Floats

    from ..spec.settings import Settings
    from .base import Choices

KernelSize = Annotated[Literal[1, 3, 5, 7, 9, 11], BeforeValidator(int)]


class RandConv(View):
    """RandConv (Xu et al., 2021): a random convolution, which keeps shapes and changes colours and textures."""

    name = "randconv"
    runs_on_stored_features = runs_in_cuda_graph = True

    class Options(Frozen):
        sizes: Annotated[Several[KernelSize], Field(min_length=1), Ascending] = Field(
            (1, 3, 5, 7), description="The sides that a kernel may have."
        )
        mix: bool = Field(False, description="Blend the result with its original, by a uniform weight.")
        patches: int = Field(
            0, ge=0, le=64, description="Unless 0, two kernels share each image, in this many smooth patches a side."
        )

    def draw(self, rng: np.random.Generator, count: int, ranks: int, settings: Settings) -> Choices:
        kernels, shares = self._kernels(rng, count), rng.random(count) if self.options.mix else np.ones(count)
        choices = {"kernel": kernels, "share": shares.astype(np.float32)}
        if side := self.options.patches:
            choices["second_kernel"] = self._kernels(rng, count)
            choices["second_share"] = rng.random((count, 1, side, side), np.float32)
        return choices

    def compute(self, originals: Tensor, choices: Choices) -> Tensor:
        from torch.nn import functional

        from fdg_kernels.torch_ops import upload

        drawn = {name: upload(values, originals.device) for name, values in choices.items()}
        images = originals.permute(0, 3, 1, 2).float()
        changed = _convolved(images, drawn["kernel"])
        if self.options.patches:
            # After Ouyang et al., 2022: a shape's colour then says nothing about that of its surroundings.
            weights = functional.interpolate(drawn["second_share"], images.shape[2:], mode="bilinear")
            changed = changed.lerp(_convolved(images, drawn["second_kernel"]), weights)
        changed = images.lerp(changed, drawn["share"][:, None, None, None])
        return changed.round().byte().permute(0, 2, 3, 1).contiguous()

    def _kernels(self, rng: np.random.Generator, count: int) -> Floats:
        """Each image has its own. Zeros pad the smaller ones, so that one convolution serves the batch."""
        sizes, largest = rng.choice(self.options.sizes, count)[:, None, None, None, None], self.options.sizes[-1]
        from_centre = np.abs(np.arange(largest) - largest // 2)
        is_inside = np.maximum.outer(from_centre, from_centre) <= sizes // 2
        kernels: Floats = rng.standard_normal((count, 3, 3, largest, largest)) * is_inside / (np.sqrt(3) * sizes)
        return kernels.astype(np.float32)


def _convolved(images: Tensor, kernels: Tensor) -> Tensor:
    """Each image with its own kernel, and each channel stretched to 0..255."""
    from torch.nn import functional

    padded = functional.pad(images, [kernels.shape[-1] // 2] * 4, mode="replicate")
    filtered = functional.conv2d(padded.flatten(0, 1)[None], kernels.flatten(0, 1), groups=len(images))
    filtered = filtered.reshape(images.shape)
    low, high = filtered.amin((2, 3), keepdim=True), filtered.amax((2, 3), keepdim=True)
    return (filtered - low) * (255 / (high - low).clamp(min=1))  # A flat image stays flat.
