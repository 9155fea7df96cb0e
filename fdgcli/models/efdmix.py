"""EFDMix (Zhang et al., 2022): moves each value toward the value of the same rank in a partner's map."""

import torch
from torch import Tensor, nn

from fdg_kernels.torch_ops import upload


class EfdMix(nn.Module):
    def __init__(self, probability: float = 0.5, concentration: float = 0.1) -> None:
        super().__init__()
        self.probability, self.concentration = probability, concentration

    def forward(self, maps: Tensor) -> Tensor:
        if not self.training or len(maps) < 2 or torch.rand(()) >= self.probability:
            return maps
        own_shares = torch.distributions.Beta(self.concentration, self.concentration).sample((len(maps),))
        partners = torch.randperm(len(maps))
        return mix_by_rank(maps, upload(partners.numpy(), maps.device), upload(own_shares.numpy(), maps.device))


def mix_by_rank(maps: Tensor, partners: Tensor, own_shares: Tensor) -> Tensor:
    """The change is a constant to autograd, so the gradient to the map is the identity."""
    values = maps.detach().flatten(2)
    ascending, order = values.sort(dim=2, stable=True)
    matched = torch.empty_like(values).scatter_(2, order, ascending[partners])
    change = (matched - values) * (1 - own_shares[:, None, None]).to(maps.dtype)
    return maps + change.reshape(maps.shape)
