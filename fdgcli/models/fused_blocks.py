"""A vision transformer rebuilt for inference on a CPU. It is the same function of the same weights."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from timm.layers import Attention, LayerScale, Mlp
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional

from .network import Network

Module = TypeVar("Module", bound=nn.Module)
# Makes a linear layer from its weight, its bias, and the `approximate` of a GELU that follows it, if one does.
MakeLinear = Callable[[Tensor, Tensor, str | None], nn.Module]

_TYPICAL_ROWS = 1024  # oneDNN lays a weight out for a product of about this many rows. Any other number works too.


class PackedLinear(nn.Module):
    """oneDNN's linear operator, with the weight converted and laid out once, and the GELU in the same pass."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: str | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype), _TYPICAL_ROWS)
        self.bias = bias.to(dtype)
        self.activation: tuple[str, list[float], str] = ("gelu", [], gelu) if gelu else ("none", [], "")

    def forward(self, tokens: Tensor) -> Tensor:
        inputs = tokens.to(self.bias.dtype).contiguous()
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self.weight, self.bias, *self.activation)
        return outputs


def is_plain_transformer(network: Network) -> bool:
    """Whether it is timm's own vision transformer, as SigLIP, DINOv2 and CLIP are, with no method inside it."""
    backbone = network.backbone
    if type(backbone) is not VisionTransformer:
        return False
    has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in backbone.modules())
    return not has_hooks and all(
        (type(block), type(block.attn), type(block.mlp)) == (Block, Attention, Mlp)
        and {type(block.attn.qkv), type(block.attn.proj), type(block.mlp.fc1), type(block.mlp.fc2)} == {nn.Linear}
        and {type(block.ls1), type(block.ls2)} <= {LayerScale, nn.Identity}
        and getattr(block.attn, "gate", None) is None
        for block in backbone.blocks
    )


@torch.no_grad()
def with_fused_blocks(network: Network, make_linear: MakeLinear) -> Network:
    """For a network that `is_plain_transformer`. The result shares the head, so it follows one that is refitted.

    Where the head reads the class token alone, the last block works out no other, and the last map has only that one.
    """
    backbone = network.backbone
    reads_class_token = backbone.global_pool == "token" and backbone.attn_pool is None and network.tail is None
    blocks = [
        FusedBlock(block, make_linear, class_token_only=reads_class_token and block is backbone.blocks[-1])
        for block in backbone.blocks
    ]
    return _with_children(network, backbone=_with_children(backbone, blocks=nn.Sequential(*blocks)))


class FusedBlock(nn.Module):
    """The residual stream and its norms stay in float32 whatever the layers use, which costs no time."""

    def __init__(self, block: Any, make_linear: MakeLinear, class_token_only: bool) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self.heads, self.class_token_only = attention.num_heads, class_token_only
        self.norm1, self.norm2 = block.norm1, block.norm2
        self.q_norm, self.k_norm, self.attention_norm = attention.q_norm, attention.k_norm, attention.norm
        gelu = _gelu_form(mlp.act)
        self.activation = nn.Sequential(nn.Identity() if gelu else mlp.act, mlp.norm)
        weight, bias = _parameters(attention.qkv)
        if isinstance(attention.k_norm, nn.Identity):
            # The keys' bias adds the same to all of a query's scores, which the softmax ignores. In DINOv2 it is
            # large, and would bring over a third of bfloat16's error.
            bias = (bias.view(3, -1) * bias.new_tensor([[1], [0], [1]])).flatten()
        self.qkv = make_linear(weight, bias, None)
        self.proj = make_linear(*_parameters(attention.proj, block.ls1), None)
        self.fc1 = make_linear(*_parameters(mlp.fc1), gelu)
        self.fc2 = make_linear(*_parameters(mlp.fc2, block.ls2), None)

    def forward(self, tokens: Tensor) -> Tensor:
        queries, keys, values = self.qkv(self.norm1(tokens)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.class_token_only:
            tokens, queries = tokens[:, :1], queries[:, :, :1]
        attended = functional.scaled_dot_product_attention(self.q_norm(queries), self.k_norm(keys), values)
        summed: Tensor = tokens + self.proj(self.attention_norm(attended.transpose(1, 2).flatten(2)))
        return summed.add_(self.fc2(self.activation(self.fc1(self.norm2(summed)))))


def _parameters(layer: nn.Linear, scale: nn.Module | None = None) -> tuple[Tensor, Tensor]:
    """The weight and the bias, with the layer scale that follows them folded in."""
    weight = layer.weight.detach()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    return (weight * scale.gamma[:, None], bias * scale.gamma) if isinstance(scale, LayerScale) else (weight, bias)


def _gelu_form(activation: nn.Module) -> str | None:
    if isinstance(activation, nn.GELU):
        return activation.approximate
    return {"GELU": "none", "GELUTanh": "tanh"}.get(type(activation).__name__)  # timm's own


def _with_children(module: Module, **children: nn.Module) -> Module:
    """A copy that shares all else with the module."""
    other = copy.copy(module)
    other._modules = {**module._modules, **children}
    return other
