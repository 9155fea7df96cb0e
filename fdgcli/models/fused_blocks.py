"""A vision transformer rebuilt for inference. It is the same function of the same weights."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from timm.layers import Attention, AttentionPoolLatent, LayerScale, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional

from fdg_kernels.layers import Avx2Linear, self_attention

from .joined import Joined, bodies_of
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


def fastest_linear(weight: Tensor, bias: Tensor, gelu: str | None, dtype: torch.dtype) -> nn.Module:
    if Avx2Linear.is_faster(weight, dtype):
        return Avx2Linear(weight, bias, gelu)
    return PackedLinear(weight, bias, gelu, dtype)


def plain_linear(weight: Tensor, bias: Tensor, gelu: str | None) -> nn.Module:
    """Of torch's standard operators, which can be exported."""
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return nn.Sequential(layer, nn.GELU(gelu)) if gelu else layer


def is_plain_transformer(network: Network) -> bool:
    """Whether it is timm's own vision transformer, as SigLIP, DINOv2 and CLIP are, with no method inside it."""
    backbone = network.backbone
    if not network.is_vision_transformer:
        return False
    body = (module for module in backbone.modules() if module is not backbone.head)  # The head is called as it is.
    has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in body)
    return not has_hooks and all(
        (type(block), type(block.attn), type(block.mlp)) == (Block, Attention, Mlp)
        and {type(block.attn.qkv), type(block.attn.proj), type(block.mlp.fc1), type(block.mlp.fc2)} == {nn.Linear}
        and {type(block.ls1), type(block.ls2)} <= {LayerScale, nn.Identity}
        and type(block.attn.q_norm) is type(block.attn.k_norm) is nn.Identity
        and getattr(block.attn, "gate", None) is None
        for transformer in bodies_of(backbone)
        for block in transformer.blocks
    )


@torch.no_grad()
def with_fused_blocks(network: Network, make_linear: MakeLinear, in_first_block: MakeLinear | None = None) -> Network:
    """For a network that `is_plain_transformer`. The result shares the head, so it follows one that is refitted.

    Where the head reads the class token alone, the last block works out no other, and the last map has only that one.
    """

    def fused(body: Any) -> Any:
        reads_class_token = body.global_pool == "token" and body.attn_pool is None and network.tail is None
        makers = [in_first_block or make_linear] + [make_linear] * (len(body.blocks) - 1)
        blocks = [
            FusedBlock(block, maker, class_token_only=reads_class_token and block is body.blocks[-1])
            for block, maker in zip(body.blocks, makers, strict=True)
        ]
        pool = {"attn_pool": FoldedPool(body.attn_pool)} if FoldedPool.takes(body.attn_pool) else {}
        return with_children(body, blocks=nn.Sequential(*blocks), **pool)

    if not isinstance(backbone := network.backbone, Joined):
        return with_children(network, backbone=fused(backbone))
    towers = nn.ModuleList(with_children(tower, backbone=fused(tower.backbone)) for tower in backbone.towers)
    return with_children(network, backbone=with_children(backbone, towers=towers))


class FusedBlock(nn.Module):
    """The residual stream and its norms stay in float32 whatever the layers use, which costs no time."""

    def __init__(self, block: Any, make_linear: MakeLinear, class_token_only: bool) -> None:
        super().__init__()
        attention, mlp = block.attn, block.mlp
        self.heads, self.class_token_only = attention.num_heads, class_token_only
        self.norm1, self.norm2, self.attention_norm = block.norm1, block.norm2, attention.norm
        gelu = _gelu_form(mlp.act)
        self.activation = nn.Sequential(nn.Identity() if gelu else mlp.act, mlp.norm)
        weight, bias = _parameters(attention.qkv)
        # The keys' bias adds the same to all of a query's scores, which the softmax ignores. In DINOv2 it is large,
        # and would bring over a third of bfloat16's error.
        bias = (bias.view(3, -1) * bias.new_tensor([[1], [0], [1]])).flatten()
        self.qkv = make_linear(weight, bias, None)
        self.proj = make_linear(*_parameters(attention.proj, block.ls1), None)
        self.fc1 = make_linear(*_parameters(mlp.fc1), gelu)
        self.fc2 = make_linear(*_parameters(mlp.fc2, block.ls2), None)

    def forward(self, tokens: Tensor) -> Tensor:
        projected = self.qkv(self.norm1(tokens)).unflatten(2, (3, self.heads, -1))
        if self.class_token_only:
            queries, keys, values = projected.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(queries[:, :, :1], keys, values).transpose(1, 2)
            tokens, attended = tokens[:, :1], attended.flatten(2)
        else:
            attended = self_attention(projected)
        summed: Tensor = tokens + self.proj(self.attention_norm(attended))
        return summed.add_(self.fc2(self.activation(self.fc1(self.norm2(summed)))))


class FoldedPool(nn.Module):
    """Attention pooling with one learnt query, as in SigLIP. It works out no token's key or value.

    The query goes through the keys' weights instead, and the values' weights are applied after the weighted sum.
    """

    directions: Tensor  # (width, heads)
    values: Tensor  # (heads, width, a head's width)
    bias: Tensor

    def __init__(self, pool: AttentionPoolLatent) -> None:
        super().__init__()
        weight, bias = _parameters(pool.kv)
        keys, values = weight.view(2, pool.num_heads, pool.head_dim, -1)
        query = pool.q(pool.latent).view(pool.num_heads, 1, -1) * pool.scale
        self.register_buffer("directions", (query @ keys)[:, 0].T.contiguous())
        self.register_buffer("values", values.mT.contiguous())
        self.register_buffer("bias", bias.chunk(2)[1].clone())
        self.proj, self.norm, self.mlp = pool.proj, pool.norm, pool.mlp

    @staticmethod
    def takes(pool: Any) -> bool:
        if type(pool) is not AttentionPoolLatent or pool.pos_embed is not None or pool.mlp is None:
            return False
        return (pool.latent_len, pool.pool, type(pool.q_norm), type(pool.k_norm)) == (1, "token", *[nn.Identity] * 2)

    def forward(self, tokens: Tensor) -> Tensor:
        means = (tokens @ self.directions).mT.softmax(dim=2) @ tokens  # (images, heads, width)
        pooled: Tensor = self.proj((means.transpose(0, 1) @ self.values).transpose(0, 1).flatten(1) + self.bias)
        return pooled.add(self.mlp(self.norm(pooled)))


def _parameters(layer: nn.Linear, scale: nn.Module | None = None) -> tuple[Tensor, Tensor]:
    """The weight and the bias, with the layer scale that follows them folded in."""
    weight = layer.weight.detach()
    bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()
    return (weight * scale.gamma[:, None], bias * scale.gamma) if isinstance(scale, LayerScale) else (weight, bias)


def _gelu_form(activation: nn.Module) -> str | None:
    if isinstance(activation, nn.GELU):
        return activation.approximate
    return {"GELU": "none", "GELUTanh": "tanh"}.get(type(activation).__name__)  # timm's own


def with_children(module: Module, **children: nn.Module) -> Module:
    """A copy that shares all else with the module."""
    other = copy.copy(module)
    other._modules = {**module._modules, **children}
    return other
