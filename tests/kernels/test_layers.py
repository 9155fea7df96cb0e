import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fdg_kernels.layers import FastLayers


def always_fast():
    """So that every processor tests the kernels that only some would choose."""
    mode = FastLayers()
    mode.takes_onednn = mode.takes_plain_attention = True
    return mode


def relative_error(found, expected):
    return (found - expected).abs().max() / expected.abs().max()


needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch has no oneDNN.")


@needs_onednn
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(2, 70), st.booleans(), st.booleans())
def test_a_linear_layer_matches_float64_in_any_layout(leading, width, has_bias, is_strided):
    torch.manual_seed(0)
    inputs, weight = torch.randn(*leading, 2 * width), torch.randn(9, width)
    inputs, weight = (inputs[..., ::2], weight.T.contiguous().T) if is_strided else (inputs[..., :width], weight)
    bias = [torch.randn(18)[::2] if is_strided else torch.randn(9)] * has_bias
    with torch.no_grad(), always_fast():
        found = functional.linear(inputs, weight, *bias)
    assert relative_error(found, inputs.double() @ weight.double().T + sum(bias)) < 1e-5


@needs_onednn
def test_a_linear_layer_keeps_its_gradient_and_follows_autocast():
    inputs, layer = torch.ones(3, 4), torch.nn.Linear(4, 2)
    with always_fast():
        layer(inputs).sum().backward()
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            assert layer(inputs).dtype == torch.bfloat16
    assert torch.equal(layer.weight.grad, torch.full((2, 4), 3.0))


@pytest.mark.parametrize(
    ("options", "is_plain"),
    [
        ({"attn_mask": None, "dropout_p": 0.0}, True),
        ({"is_causal": True}, False),
        ({"scale": 0.5}, False),
        ({"attn_mask": torch.eye(50, dtype=torch.bool).roll(1, 0) | torch.eye(50, dtype=torch.bool)}, False),
    ],
)
def test_attention_and_its_gradients_match_float64(options, is_plain):
    torch.manual_seed(0)
    given = torch.randn(3, 2, 4, 50, 16).bfloat16().requires_grad_()
    exact, gradient = given.detach().double().requires_grad_(), torch.randn(2, 4, 50, 16).bfloat16()
    with always_fast():
        found = functional.scaled_dot_product_attention(*given, **options)
    expected = functional.scaled_dot_product_attention(*exact, **options)
    found.backward(gradient)
    expected.backward(gradient.double())
    assert ("ScaledDotProduct" not in found.grad_fn.name()) == is_plain
    assert relative_error(found, expected) < 0.02 and relative_error(given.grad, exact.grad) < 0.02
