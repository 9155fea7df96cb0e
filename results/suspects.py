"""Other readings of the paper's method, as plug-ins for the table `pacs-suspects.toml`."""

from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from pydantic import Field

from fdg_kernels import radius, tensors
from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD
from fdg_kernels.distortions import Distortions
from fdg_kernels.torch_ops import upload
from fdgcli import Frozen, Method
from fdgcli.methods.highpass import HighPass
from fdgcli.methods.view import PICK


def normalisation(device):
    """ImageNet's mean and deviation, for (N, 3, H, W) images from 0 to 1."""
    return upload(np.array([IMAGENET_MEAN, IMAGENET_STD], np.float32), device)[..., None, None]


def to_pixels(inputs):
    mean, deviation = normalisation(inputs.device)
    return (255 * (inputs * deviation + mean)).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous()


def algorithm_1(planes, choices, levels):
    """The printed filter on float (N, 3, H, W), with its signed result."""
    side = planes.shape[-1]
    radii = np.array([radius(levels[pick], side) for pick in choices[PICK]], np.float32)
    radii, alpha, beta = upload(np.stack([radii, choices["alpha"], choices["beta"]]), planes.device)[
        ..., None, None, None
    ]
    frequencies = torch.fft.fftfreq(side, 1 / side, device=planes.device)
    is_kept = frequencies[:, None] ** 2 + frequencies[: side // 2 + 1] ** 2 >= radii**2
    spectrum = torch.fft.rfft2(planes)
    return torch.fft.irfft2(torch.polar(alpha * is_kept * spectrum.abs(), beta * spectrum.angle()), (side, side))


class Signed(HighPass):
    """Algorithm 1, with other ways to bring its negative values into 8 bits."""

    name = "signed"

    class Options(HighPass.Options):
        negatives: Literal["wrapped", "clipped"] = Field("wrapped", description="A bare cast wraps them.")

    runs_in_cuda_graph = True

    def arrays(self):
        return ()

    def compute(self, originals, choices):
        filtered = algorithm_1(originals.permute(0, 3, 1, 2).float(), choices, self.options.levels).int()
        pixels = filtered % 256 if self.options.negatives == "wrapped" else filtered.clamp(0, 255)
        return pixels.byte().permute(0, 2, 3, 1)

    def finish(self, images, choices):
        return images


class Retouched(HighPass):
    """fdg's view, with one more operation."""

    name = "retouched"
    runs_in_cuda_graph = True

    class Options(HighPass.Options):
        by: Literal["stretch", "jitter", "half-turn", "inversion", "no-normalisation"] = Field(
            "stretch", description="Equation 9's sign gives a half turn."
        )

    def arrays(self):
        return HighPass(self.options).arrays()

    def draw(self, rng, count, ranks, settings):
        return super().draw(rng, count, ranks, settings) | {"seed": rng.integers(2**32, size=count)}

    def finish(self, images, choices):
        images, side = super().finish(images, choices), images.shape[1]
        match self.options.by:
            case "stretch":
                low, high = (ends[:, None, None, None].float() for ends in images.flatten(1).aminmax(dim=1))
                return ((images - low) * (255 / (high - low).clamp(min=1))).round().byte()
            case "jitter":
                drawn = Distortions.draw(np.random.default_rng(choices["seed"]), len(images), side, jitter=0.4)
                return to_pixels(tensors.network_inputs([(images, drawn)], side))
            case "half-turn":
                return images.flip(1, 2)
            case "inversion":
                return 255 - images
        return images

    def change_batch(self, batch):
        if self.options.by != "no-normalisation":
            return batch
        originals, views = batch.inputs.chunk(2)
        mean, deviation = normalisation(views.device)
        return replace(batch, inputs=torch.cat([originals, views * deviation + mean]))


class AfterCrop(Method):
    """The view of each original as the network sees it: cropped, flipped and jittered."""

    name = "after-crop"
    runs_in_cuda_graph = True

    class Options(Frozen):
        normalised: bool = Field(False, description="Filter the normalised image by Algorithm 1, and keep the sign.")

    def setup(self, training):
        self._seed, self._view = training.settings.seed, HighPass()

    def change_batch(self, batch):
        view, side = self._view, batch.inputs.shape[-1]
        choices = view.draw(np.random.default_rng([self._seed, batch.step]), len(batch.labels), 1, None)
        # The radii are those of 224 pixels, so that a small input loses the same frequencies.
        large = torch.nn.functional.interpolate(batch.inputs, 224, mode="bilinear")
        if self.options.normalised:
            filtered = algorithm_1(large, choices, view.options.levels)
            filtered = torch.nn.functional.interpolate(filtered, side, mode="area")
        else:
            pixels = view.finish(view.compute(to_pixels(large), choices), choices)
            filtered = tensors.network_inputs([(pixels, Distortions.none(len(pixels), 224))], side)
        return batch.with_view(self.name, filtered.contiguous(memory_format=torch.channels_last))


class FastHead(Method):
    """Ten times the gradient for the classifier and the tail. Under SGD, that is ten times their rate."""

    name = "fast-head"
    runs_in_cuda_graph = True

    def setup(self, training):
        for layer in filter(None, [training.network.backbone.get_classifier(), training.network.tail]):
            for parameter in layer.parameters():
                parameter.register_hook(lambda gradient: 10 * gradient)
