"""What a network costs: parameters, multiply-adds and measured speed."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..models.embed import seconds_per_image
from ..models.gfnet import GlobalFilter
from ..models.network import Network


def cost(network: Network) -> dict[str, float]:
    device = next(network.parameters()).device
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "flops": multiply_adds(network),
        "images_per_second": 1 / seconds_per_image(network, device)[0],  # in float32
    }


def multiply_adds(network: Network) -> int:
    """Of convolutions, linear layers and attention, for one image. As is usual, Fourier transforms are left out."""
    counter, in_filters = FlopCounterMode(display=False), 0

    def enter(*_: object) -> None:
        nonlocal in_filters
        in_filters -= counter.get_total_flops()

    def leave(*_: object) -> None:
        nonlocal in_filters
        in_filters += counter.get_total_flops()

    filters = [module for module in network.modules() if isinstance(module, GlobalFilter)]
    hooks = [hook for f in filters for hook in (f.register_forward_pre_hook(enter), f.register_forward_hook(leave))]
    with torch.enable_grad(), counter, sdpa_kernel(SDPBackend.MATH):  # The counter misses fused attention on a CPU.
        network.eval()(_blank(network))
    for hook in hooks:
        hook.remove()
    return (counter.get_total_flops() - in_filters) // 2


def _blank(network: Network) -> torch.Tensor:
    size = network.image_size
    return torch.zeros(1, size, size, 3, device=next(network.parameters()).device).permute(0, 3, 1, 2)
