import copy

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fdg_kernels import torch_threads
from fdg_kernels.convolution import WinogradConvolutions
from fdgcli.runtime.hardware import Hardware


def is_torchs(out):
    return out.grad_fn.name() == "ConvolutionBackward0"


def relative_error(found, expected):
    return (found - expected).abs().max() / expected.abs().max()


def needs(dtype):
    return pytest.mark.skipif(dtype not in WinogradConvolutions().dtypes, reason="This processor uses torch's.")


pytestmark = needs(torch.float32)


# In bfloat16, torch's own largest error is about 0.005.
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 3e-5), pytest.param(torch.bfloat16, 0.012, marks=needs(torch.bfloat16))]
)
@given(st.integers(6, 18), st.integers(6, 18), st.sampled_from([64, 96]), st.booleans(), st.booleans())
def test_outputs_and_gradients_match_float64(dtype, tolerance, height, width, channels, bias, channels_last):
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    layer = nn.Conv2d(channels, 64, 3, padding=1, bias=bias).to(memory_format=layout)
    maps = torch.randn(13, channels, height, width).to(memory_format=layout).requires_grad_()
    exact_layer, exact_maps = copy.deepcopy(layer).double(), maps.detach().double().requires_grad_()
    with Hardware(torch.device("cpu"), str(dtype).removeprefix("torch.")).fast_arithmetic():
        out = layer(maps)
    exact, gradient = exact_layer(exact_maps), torch.randn_like(out)
    found = torch.autograd.grad(out, [maps, *layer.parameters()], gradient)
    expected = torch.autograd.grad(exact, [exact_maps, *exact_layer.parameters()], gradient.double())
    assert not is_torchs(out) and out.dtype == dtype
    assert max(map(relative_error, (out, *found), (exact, *expected))) < tolerance


def test_threads_share_the_work_and_repeat_exactly():
    torch.manual_seed(0)
    layer, maps = nn.Conv2d(64, 64, 3, padding=1), torch.randn(9, 64, 23, 23, requires_grad=True)
    before, results = torch.get_num_threads(), []
    for count in (1, 3, 3):
        torch.set_num_threads(count)
        with WinogradConvolutions():
            out = layer(maps)
        results.append([out, *torch.autograd.grad(out, [maps, layer.weight], maps)])
    torch.set_num_threads(before)
    assert not is_torchs(out) and all(map(torch.equal, *results[1:]))
    assert max(map(relative_error, *results[:2])) < 1e-5


def test_an_error_in_a_thread_reaches_the_caller():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    with pytest.raises(ZeroDivisionError):
        torch_threads.for_ranges(2, lambda start, stop: 1 / (start - 1))
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"kernel_size": 5}, {"out_channels": 72}],
    ids=str,
)
def test_other_convolutions_are_left_to_torch(options):
    layer = nn.Conv2d(**{"in_channels": 128, "out_channels": 64, "kernel_size": 3, "padding": 1} | options)
    with WinogradConvolutions():
        assert is_torchs(layer(torch.randn(8, 128, 8, 8)))


def test_a_resnet_trains_as_it_does_with_torchs_convolutions():
    torch.manual_seed(0)
    plain = timm.create_model(
        "resnet18", zero_init_last=False, act_layer=nn.SiLU
    )  # A ReLU's kink would amplify errors.
    fast, images = copy.deepcopy(plain), torch.randn(8, 3, 80, 80)
    with Hardware(torch.device("cpu"), "float32").fast_arithmetic():
        logits = fast(images)
    for own in (logits, expected := plain(images)):
        own.square().mean().backward()
    assert 0 < relative_error(logits, expected) < 1e-4
    assert (
        max(relative_error(a.grad, b.grad) for a, b in zip(fast.parameters(), plain.parameters(), strict=True)) < 1e-3
    )
