"""The methods that change uint8 images, against SciPy and torchvision."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torchvision.transforms import v2

from fdgcli.data.shards import Shards
from fdgcli.data.splits import split_for
from fdgcli.methods.edges import Edges
from fdgcli.methods.highpass import HighPass
from fdgcli.methods.randconv import RandConv
from fdgcli.methods.trivial_augment import OPERATIONS, TrivialAugment
from fdgcli.runtime.hardware import Hardware
from fdgcli.spec.workspace import Workspace
from fdgcli.train.batches import Batches

from ..support import error, methods_for, photos, settings_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mix", [False, True])
def test_randconv_is_a_convolution_of_each_image_stretched_to_the_full_range(device, mix):
    view, images = RandConv(RandConv.Options(mix=mix)), photos(20, 20, count=6)
    choices = view.draw(np.random.default_rng(0), 6, 1, None)
    found = view.compute(torch.from_numpy(images).to(device), choices).cpu().numpy()
    for image, kernel, share, result in zip(images.astype(float), *choices.values(), found, strict=True):
        planes = [sum(ndimage.correlate(image[..., c], rows[c], mode="nearest") for c in range(3)) for rows in kernel]
        stretched = np.stack([255 * (plane - plane.min()) / np.ptp(plane) for plane in planes], axis=2)
        assert error(result, share * stretched + (1 - share) * image).max() < 0.6


@pytest.mark.parametrize("device", DEVICES)
def test_randconvs_patches_blend_two_convolutions_by_a_smooth_map(device):
    view, images = RandConv(RandConv.Options(patches=4)), torch.from_numpy(photos(20, 20, count=6)).to(device)
    choices = view.draw(np.random.default_rng(0), 6, 1, None)
    first, second = (
        RandConv().compute(images, {"kernel": choices[name], "share": choices["share"]}).cpu().numpy()
        for name in ("kernel", "second_kernel")
    )
    weights = ndimage.zoom(choices["second_share"][:, 0], (1, 5, 5), order=1, mode="nearest", grid_mode=True)[..., None]
    assert error(view.compute(images, choices).cpu().numpy(), (1 - weights) * first + weights * second).max() < 1.01


def test_randconvs_kernels_have_the_papers_sizes_and_variance():
    kernels = RandConv().draw(np.random.default_rng(0), 2000, 1, None)["kernel"]
    sizes = np.sqrt((kernels[:, 0, 0] != 0).sum(axis=(1, 2)))
    assert np.unique(sizes).tolist() == [1, 3, 5, 7]
    for size in (1, 3, 5, 7):
        weights = kernels[sizes == size]
        assert weights[weights != 0].var() == pytest.approx(1 / (3 * size**2), rel=0.05)


def edges_of(images, device="cpu", **options):
    view = Edges(Edges.Options(**options))
    choices = view.draw(np.random.default_rng(0), len(images), 1, None)
    return view.compute(torch.from_numpy(images).to(device), choices).cpu().numpy(), choices


@pytest.mark.parametrize("device", DEVICES)
def test_a_line_drawing_is_the_strongest_ridges_of_the_blurred_gradient(device):
    images = photos(200, 160, count=4)
    found, choices = edges_of(images, device, lines=1)
    for image, blur, share, result in zip(images, choices["blur"], choices["ink"], found, strict=True):
        grey = image @ (0.299, 0.587, 0.114)
        blurred, inside = (ndimage.gaussian_filter(x, blur * 200, mode="constant") for x in (grey, np.ones_like(grey)))
        down, across = np.gradient(blurred / inside)
        sizes = np.hypot(down, across)
        peaks = np.where(abs(across) > abs(down), *(ndimage.maximum_filter1d(sizes, 3, axis) for axis in (1, 0)))
        ridges = sizes * (sizes == peaks)
        ink = np.clip(2 * ridges / max(1, np.quantile(ridges, 1 - share)) - 1, 0, 1)
        expected = 255 - 255 * ndimage.maximum_filter(ink, 2)
        assert error(result, expected[..., None]).mean() < 0.3 and (result == 0).mean() > 0.015


@pytest.mark.parametrize("level", [0, 131, 255])
def test_the_line_drawing_of_a_flat_image_is_white(level):
    assert (edges_of(np.full((2, 32, 32, 3), level, np.uint8), lines=1)[0] == 255).all()


@pytest.mark.parametrize("device", DEVICES)
def test_edges_gives_each_image_its_own_drawing_or_relief(device):
    images = photos(48, 48, count=12)
    found, choices = edges_of(images, device)
    relief = HighPass(HighPass.Options(form="printed", round_radius=False))
    reliefs = relief.compute(torch.from_numpy(images).to(device), choices).cpu().numpy()
    expected = np.where(choices["is_drawn"][:, None, None, None], edges_of(images, device, lines=1)[0], reliefs)
    assert 0 < choices["is_drawn"].sum() < 12 and error(found, expected).mean((1, 2, 3)).max() < 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("level", [-30, -7, 0, 12, 30])
def test_trivial_augment_has_torchvisions_operations_and_ranges(device, level):
    theirs, image = v2.TrivialAugmentWide(), torch.from_numpy(photos(224, 224, count=1))
    images = image.repeat(len(OPERATIONS), 1, 1, 1).to(device)
    choices = {"operation": np.arange(len(OPERATIONS)), "strength": np.full(len(OPERATIONS), level / 30)}
    found = TrivialAugment().change_images(images, choices).cpu().permute(0, 3, 1, 2)
    for ours, (name, (ranges, is_signed)) in zip(found, theirs._AUGMENTATION_SPACE.items(), strict=True):
        amounts = ranges(31, 224, 224)
        amount = 0.0 if amounts is None else float(amounts[abs(level)]) * (np.sign(level) if is_signed else 1)
        expected = theirs._apply_image_or_video_transform(
            image[0].permute(2, 0, 1), name, float(amount), v2.InterpolationMode.NEAREST, theirs._fill
        )
        assert error(ours, expected).mean() < 0.5, name


def test_a_change_in_place_adds_no_rows_and_leaves_the_views_alone(prepared):
    def first_batch(method):
        settings, shards = (
            settings_for(method=method, backbone="digits", target="sand", crop_area=1, flip=False, jitter=0),
            Shards(prepared),
        )
        split, hardware = split_for(shards, settings), Hardware(torch.device("cpu"))
        return next(Batches(shards, split, settings, methods_for(settings), hardware, Workspace.locate())([0]))

    plain, changed = first_batch("second-crop"), first_batch("second-crop+trivial-augment")
    originals, copies = plain.views.values()
    assert torch.equal(plain.inputs[originals], plain.inputs[copies]) and changed.views == plain.views
    assert torch.equal(changed.inputs[copies], plain.inputs[copies])
    assert not torch.equal(changed.inputs[originals], plain.inputs[originals])
