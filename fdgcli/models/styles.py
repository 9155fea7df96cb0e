"""Changes the style of (B, C, H, W) feature maps: each channel's mean and deviation over the positions."""

import torch
from torch import Tensor

from fdg_kernels.torch_ops import upload

_LEAST_VARIANCE = 1e-6


def draw_partners(maps: Tensor, probability: float, concentration: float) -> tuple[Tensor, Tensor] | None:
    """Each image's partner and its own share of their mix, or None if this batch is left as it is."""
    if len(maps) < 2 or torch.rand(()) >= probability:
        return None
    own_shares = torch.distributions.Beta(concentration, concentration).sample((len(maps),))
    partners = torch.randperm(len(maps))
    return upload(partners.numpy(), maps.device), upload(own_shares.numpy(), maps.device)


def mix_styles(maps: Tensor, partners: Tensor, own_shares: Tensor) -> Tensor:
    """The styles are constants to autograd."""
    styles = _styles(maps.detach())
    return _restyle(maps, styles, styles[:, partners].lerp(styles, own_shares[:, None]))


def shift_styles(maps: Tensor, noise: Tensor) -> Tensor:
    """`noise` is (2, B, C), in units of the styles' deviation over the batch. Gradients flow through the styles."""
    styles = _styles(maps)
    return _restyle(maps, styles, styles + noise * (styles.var(dim=1, keepdim=True) + _LEAST_VARIANCE).sqrt())


def _styles(maps: Tensor) -> Tensor:
    """float32 (2, B, C): the means, and the deviations."""
    # On a CPU, `torch.var_mean` takes five times as long as these two passes.
    means = maps.mean(dim=(2, 3), dtype=torch.float32)
    variances = (maps - means[..., None, None]).square().sum(dim=(2, 3)) / max(1, maps.shape[2:].numel() - 1)
    return torch.stack([means, (variances + _LEAST_VARIANCE).sqrt()])


def _restyle(maps: Tensor, old: Tensor, new: Tensor) -> Tensor:
    (old_mean, old_deviation), (new_mean, new_deviation) = old[..., None, None], new[..., None, None]
    restyled: Tensor = (maps - old_mean) * (new_deviation / old_deviation) + new_mean
    return restyled.to(maps.dtype)
