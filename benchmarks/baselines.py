"""What a competent user would write without fdg."""

import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timm.layers import drop_path
from torchvision import datasets, transforms

from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD

SCALES = (0.6, 0.7, 0.8, 0.9, 1.0)


@cache
def disc_masks(size: int) -> np.ndarray:
    frequencies = np.fft.fftfreq(size, 1 / size).round()
    return np.stack([frequencies[:, None] ** 2 + frequencies**2 >= (level * size // 100) ** 2 for level in range(1, 6)])


def to_uint8(planes: np.ndarray) -> np.ndarray:
    return np.rint(planes.clip(0, 255)).astype(np.uint8).transpose(1, 2, 0)


def numpy_highpass(image: np.ndarray, levels=(1, 2, 3, 4, 5)) -> list[np.ndarray]:
    """float64, on contiguous planes, with cached masks and one forward transform for all levels."""
    spectrum = np.fft.fft2(np.ascontiguousarray(image.transpose(2, 0, 1), np.float64))
    return [to_uint8(np.abs(np.fft.ifft2(spectrum * disc_masks(len(image))[level - 1]))) for level in levels]


def numpy_scale(image: np.ndarray, alpha: float, beta: float) -> np.ndarray:
    spectrum = np.fft.fft2(np.ascontiguousarray(image.transpose(2, 0, 1), np.float64))
    return to_uint8(np.fft.ifft2(alpha * np.abs(spectrum) * np.exp(1j * beta * np.angle(spectrum))).real)


@cache
def half_masks(size: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(disc_masks(size)[..., : size // 2 + 1]).to(device, torch.float32)


def torch_highpass(images: torch.Tensor) -> torch.Tensor:
    spectrum = torch.fft.rfft2(images.permute(0, 3, 1, 2).contiguous().float())
    out = images.new_empty(5, *images.shape)
    for level, mask in enumerate(half_masks(images.shape[1], images.device)):
        planes = torch.fft.irfft2(spectrum * mask, images.shape[1:3])
        torch.stack(planes.abs_().clamp_(max=255).round_().to(torch.uint8).unbind(1), dim=3, out=out[level])
    return out


def opencv_gaussian(image: np.ndarray, size: int = 63) -> np.ndarray:
    import cv2

    grey = cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2GRAY)
    return cv2.convertScaleAbs(grey - cv2.GaussianBlur(grey, (size, size), 0))


class PillowPipeline:
    """The usual torchvision transforms, and with `views` also the two-step filter in NumPy."""

    def __init__(self, views: bool) -> None:
        crop = [transforms.RandomResizedCrop(224, (0.8, 1.0)), transforms.RandomHorizontalFlip()]
        finish = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
        self.original = transforms.Compose([*crop, transforms.ColorJitter(0.4, 0.4, 0.4, 0.4), *finish])
        self.view = transforms.Compose([*crop, *finish]) if views else None

    def __call__(self, image: Image.Image) -> list[torch.Tensor]:
        if self.view is None:
            return [self.original(image)]
        level, alpha, beta = torch.randint(5, (3,)).tolist()
        (filtered,) = numpy_highpass(np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR)), [level + 1])
        return [self.original(image), self.view(Image.fromarray(numpy_scale(filtered, SCALES[alpha], SCALES[beta])))]


def torchvision_loader(source: Path, views: bool, workers: int, pin: bool = False) -> torch.utils.data.DataLoader:
    domains = [datasets.ImageFolder(folder, PillowPipeline(views)) for folder in sorted(source.iterdir())]
    options = {"num_workers": workers, "persistent_workers": True, "pin_memory": pin, "drop_last": True}
    options["multiprocessing_context"] = "fork" if sys.platform == "linux" else None
    return torch.utils.data.DataLoader(torch.utils.data.ConcatDataset(domains), 64, shuffle=True, **options)


def plain_gfnet_block(block: torch.nn.Module, grid: torch.Tensor) -> torch.Tensor:
    """A GFNet block in its usual form."""
    spectrum = torch.fft.rfft2(block.norm1(grid).float(), dim=(1, 2), norm="ortho")
    spectrum = spectrum * torch.view_as_complex(block.filter.complex_weight)
    filtered = torch.fft.irfft2(spectrum, grid.shape[1:3], dim=(1, 2), norm="ortho")
    return grid + drop_path(block.gamma * block.mlp(block.norm2(filtered)), block.drop_rate, block.training)
