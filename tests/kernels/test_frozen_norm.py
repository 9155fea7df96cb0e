from contextlib import nullcontext

import pytest
import torch

from fdg_kernels.frozen_norm import FastFrozenNorms


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_values_and_gradients_are_torchs(device, dtype, tolerance, is_frozen):
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm2d(8).train(not is_frozen)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.detach().uniform_(0.5, 2)
    maps, gradient = (torch.randn(4, 8, 5, 5).to(device, dtype, memory_format=torch.channels_last) for _ in range(2))
    learning, found = [maps.requires_grad_(), *norm.to(device).parameters()], []
    for mode in (nullcontext(), FastFrozenNorms()):
        with mode:
            normalised = norm(maps)
        found.append([normalised, *torch.autograd.grad(normalised, learning, gradient)])
    assert ("FrozenNorm" in normalised.grad_fn.name()) == is_frozen
    torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)
