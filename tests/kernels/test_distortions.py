import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as tv

from fdg_kernels import tensors, torch_ops
from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD
from fdg_kernels.distortions import Distortions

from ..support import error, photos

SHAPES = [(64, 64, 3), (100, 37, 3), (32, 70, 3), (50, 32, 1), (9, 4, 3)]
OPERATIONS = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue)


def by_torchvision(image, drawn, n, size):
    planes = (torch.from_numpy(image).permute(2, 0, 1) / 255).expand(3, -1, -1)
    planes = tv.resized_crop(planes, *drawn.boxes[n].tolist(), [size, size], antialias=True)
    planes = planes.flip(2) if drawn.flips[n] else planes
    for operation in drawn.order[n]:
        planes = OPERATIONS[operation](planes, float(drawn.factors[n, operation]))
    return tv.normalize(tv.rgb_to_grayscale(planes, 3) if drawn.greys[n] else planes, IMAGENET_MEAN, IMAGENET_STD)


@pytest.mark.parametrize(("stored", "size", "channels"), SHAPES)
@pytest.mark.parametrize("path", ["cpu", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_inputs_match_torchvision(path, stored, size, channels):
    images = photos(stored, stored, 24)[..., :channels].copy()
    drawn = Distortions.draw(np.random.default_rng(0), 24, stored, min_area=0.5, flip=True, jitter=0.4, greyscale=0.2)
    if path == "torch":
        out = torch.empty(24, size, size, 3)
        torch_ops.network_inputs(torch.from_numpy(images), drawn, out)
        found = out.permute(0, 3, 1, 2)
    else:
        found = tensors.network_inputs([(torch.from_numpy(images).to(path), drawn)], size).cpu()
    assert (
        error(found, torch.stack([by_torchvision(image, drawn, n, size) for n, image in enumerate(images)])).max()
        < 2e-3
    )


def test_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(3, 224, 224), (0.8, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    )
    ours = Distortions.draw(np.random.default_rng(0), 1500, 224, min_area=0.8, flip=True, jitter=0.4)
    assert all(ks_2samp(ours.boxes[:, column], theirs[:, column]).pvalue > 0.01 for column in range(4))
    assert (ours.boxes[:, :2] + ours.boxes[:, 2:] <= 224).all()
    assert 0.45 < ours.flips.mean() < 0.55 and len(np.unique(ours.order, axis=0)) == 24
    np.testing.assert_allclose(
        [ours.factors.min(0), ours.factors.max(0)], [[0.6] * 3 + [-0.4], [1.4] * 3 + [0.4]], atol=0.01
    )
