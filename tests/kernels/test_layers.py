import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from fdg_kernels.layers import Avx2Linear, FastLayers, self_attention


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


@given(
    st.integers(1, 330),
    st.sampled_from([1, 37, 768, 769, 1600]),
    st.sampled_from([None, "none", "tanh"]),
    st.booleans(),
)
def test_the_layer_for_avx2_matches_float64_at_any_size(rows, depth, gelu, is_strided):
    torch.manual_seed(rows)
    inputs, weight, bias = torch.randn(1, rows, 2 * depth), torch.randn(48, depth) / depth**0.5, torch.randn(96)[::2]
    inputs = inputs[..., ::2] if is_strided else inputs[..., :depth].contiguous()
    expected = inputs.double() @ weight.double().T + bias
    expected = functional.gelu(expected, approximate=gelu) if gelu else expected
    assert relative_error(Avx2Linear(weight, bias, gelu)(inputs), expected) < 1e-5


def test_its_gelu_is_as_exact_as_float32_from_tiny_to_huge_inputs():
    sizes = torch.cat([torch.linspace(0, 12, 4000), torch.logspace(-20, 20, 96)])
    inputs = torch.cat([sizes, -sizes]).view(-1, 16)
    found = Avx2Linear(torch.eye(16), torch.zeros(16), "none")(inputs)
    assert ((found - functional.gelu(inputs.double())).abs() <= 4e-7 * inputs.abs()).all()


def test_its_answer_for_a_row_does_not_depend_on_the_others():
    torch.manual_seed(0)
    layer, inputs = Avx2Linear(torch.randn(32, 800), torch.randn(32), "none"), torch.randn(205, 800)
    inputs[0] = torch.nan
    found = layer(inputs)
    assert found[0].isnan().all()
    assert torch.equal(found[1:], torch.cat([layer(row[None]) for row in inputs[1:]]))


def test_it_takes_a_batch_of_no_rows():
    assert Avx2Linear(torch.ones(32, 8), torch.ones(32), "none")(torch.ones(0, 8)).shape == (0, 32)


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


@given(st.integers(1, 140), st.sampled_from([16, 32, 96]), st.sampled_from([0.1, 1, 30]), st.booleans())
def test_self_attention_matches_float64_for_any_count_of_tokens_and_any_scores(tokens, width, scale, is_rough):
    torch.manual_seed(tokens)
    projected = (scale * torch.randn(2, tokens, 3, 3, width)).to(torch.bfloat16 if is_rough else torch.float32)
    queries, keys, values = projected.double().permute(2, 0, 3, 1, 4)
    expected = ((queries @ keys.mT / width**0.5).softmax(dim=3) @ values).transpose(1, 2).flatten(2)
    assert relative_error(self_attention(projected), expected) < (0.01 if is_rough else 2e-6 * max(1, scale**2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_image_that_is_no_number_spoils_only_its_own_attention(dtype):
    projected = torch.randn(2, 37, 3, 1, 32).to(dtype)
    projected[0] = torch.nan
    assert self_attention(projected).isnan().all(dim=(1, 2)).tolist() == [True, False]
    assert torch.equal(self_attention(projected)[1:], self_attention(projected[1:]))
