"""Every network takes images in ImageNet's normalisation, whatever its weights learnt from."""

from typing import Any

import torch
from torch import Tensor, nn

from fdg_kernels.definitions import IMAGENET_MEAN, IMAGENET_STD


class Renormalise(nn.Module):
    """From ImageNet's normalisation to that of a backbone's weights. A run saves it, as it does the weights."""

    scale: Tensor
    shift: Tensor

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        config = backbone.pretrained_cfg
        values = (IMAGENET_MEAN, IMAGENET_STD, config.get("mean", IMAGENET_MEAN), config.get("std", IMAGENET_STD))
        given_mean, given_std, mean, std = (torch.tensor(rgb)[:, None, None] for rgb in values)
        self.register_buffer("scale", given_std / std)
        self.register_buffer("shift", (given_mean - mean) / std)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.scale + self.shift
