import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fdg_kernels.layers import FastLayers
from fdgcli.models.plain_cnns import DigitsBlock

pytestmark = pytest.mark.skipif(torch.float32 not in FastLayers().dtypes, reason="This processor uses torch's.")

KERNELS = {3: "ColourBlockBackward", 32: "FeatureBlockBackward", 96: "FeatureBlockBackward"}


def small_integers(*shape):
    """Their sums are exact, and many are equal or 0, so results match torch's to the bit only if ties do."""
    return torch.randint(-2, 3, shape).float()


def block_and_reference(channels):
    torch.manual_seed(0)
    block = DigitsBlock.reading(channels)
    block.load_state_dict({name: small_integers(*value.shape) for name, value in block.state_dict().items()})
    return block, nn.Sequential(*copy.deepcopy(block))


def fast(block, maps):
    with FastLayers():
        return block(maps)


@given(st.sampled_from(list(KERNELS)), st.integers(2, 11), st.integers(2, 11), st.booleans(), st.booleans())
def test_outputs_and_gradients_are_torchs(channels, height, width, channels_last, of_maps):
    block, reference = block_and_reference(channels)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    maps = small_integers(3, channels, height, width).to(memory_format=layout).requires_grad_(of_maps)
    out, expected = fast(block.to(memory_format=layout), maps), reference(maps)
    assert (out.grad_fn.name() == KERNELS[channels]) == (height % 2 == width % 2 == 0)
    assert torch.equal(out, expected)
    gradient, inputs = small_integers(*out.shape), [maps] * of_maps
    found = torch.autograd.grad(out, [*inputs, *block.parameters()], gradient)
    assert all(map(torch.equal, found, torch.autograd.grad(expected, [*inputs, *reference.parameters()], gradient)))


@pytest.mark.parametrize("channels", KERNELS)
def test_second_derivatives_are_torchs(channels):
    block, reference = block_and_reference(channels)
    maps, results = small_integers(2, channels, 4, 6).requires_grad_(), []
    for layers in (block, reference):
        wanted = [maps, *layers.parameters()]
        first = torch.autograd.grad(fast(layers, maps).square().sum(), wanted, create_graph=True)
        results.append(torch.autograd.grad(sum(gradient.abs().sum() for gradient in first), wanted))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("channels", KERNELS)
def test_a_nan_reaches_the_output(channels):
    block, reference = block_and_reference(channels)
    maps = small_integers(1, channels, 8, 8)
    maps[0, 0, 4, 4] = torch.nan
    assert torch.equal(fast(block, maps).isnan(), reference(maps).isnan())


@pytest.mark.parametrize("channels", KERNELS)
def test_threads_share_the_work(channels):
    (block, _), before, results = block_and_reference(channels), torch.get_num_threads(), []
    maps, gradient = small_integers(7, channels, 4, 4).requires_grad_(), small_integers(7, 64, 2, 2)
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(torch.autograd.grad(fast(block, maps), [maps, *block.parameters()], gradient))
    torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("bias", [-10, 0, 10], ids=["none pass", "some pass", "all pass"])
def test_a_batch_that_takes_winograds_algorithm_has_torchs_gradients(bias):
    torch.manual_seed(0)
    block, maps, gradient = DigitsBlock.reading(64), torch.randn(4, 64, 16, 16), torch.randn(4, 64, 8, 8)
    maps[0] = 0  # All its places tie, so one pixel's list is as long as a list can be.
    nn.init.constant_(block[0].bias, bias)
    reference = nn.Sequential(*copy.deepcopy(block)).double()
    found = torch.autograd.grad(fast(block, maps.requires_grad_()), [maps, *block.parameters()], gradient)
    wanted = torch.autograd.grad(reference(maps.double()), [maps, *reference.parameters()], gradient.double())
    torch.testing.assert_close(found, wanted, check_dtype=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", KERNELS)
def test_the_block_follows_autocast(channels):
    block, reference = block_and_reference(channels)
    maps = small_integers(2, channels, 4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        out, expected = fast(block, maps), reference(maps)
    assert out.dtype == torch.bfloat16 and torch.equal(out, expected)
    found, wanted = (torch.autograd.grad(own.sum(), by[0].weight) for own, by in ((out, block), (expected, reference)))
    assert torch.equal(*found, *wanted)


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers[0].register_forward_hook(lambda _layer, _inputs, maps: -maps),
        lambda layers: layers[2].register_forward_pre_hook(lambda _layer, inputs: -inputs[0]),
        lambda layers: layers.__setitem__(1, nn.Tanh()),
        lambda layers: layers.append(nn.Tanh()),
        lambda layers: setattr(layers[0], "padding_mode", "reflect"),
    ],
    ids=["hook", "pre-hook", "replaced", "added", "setting"],
)
def test_a_method_may_change_a_layer_of_the_block(change):
    block, reference = block_and_reference(3)
    images = small_integers(2, 3, 4, 4)
    unchanged = reference(images)
    change(block), change(reference)
    assert torch.equal(fast(block, images), reference(images)) and not torch.equal(unchanged, reference(images))


def test_a_copy_of_the_block_is_still_fused():
    assert fast(copy.deepcopy(DigitsBlock.reading(3)), torch.ones(1, 3, 4, 4)).grad_fn.name() == KERNELS[3]
