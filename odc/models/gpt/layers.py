"""The layers of a block, on PyTorch's own operations."""

import torch
import torch.nn.functional as F
from torch import nn

from odc.kernels.attention import Kernel
from odc.kernels.rotary import Tables, rotate
from odc.models.gpt.architecture import Architecture
from odc.models.packing import Packed


class LayerNorm(nn.LayerNorm):
    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if hidden.is_cuda:
            return super().forward(hidden)
        # torch's CPU kernel sums the parameters' gradients over tokens in their own dtype, and in bf16
        # such a sum stops growing after a few hundred terms.
        weight, bias = self.weight.float(), self.bias.float()
        return F.layer_norm(hidden.float(), self.normalized_shape, weight, bias, self.eps).to(hidden.dtype)


class Attention(nn.Module):
    def __init__(self, arch: Architecture, layer: int) -> None:
        super().__init__()
        self.head_counts = (arch.heads, arch.key_heads, arch.key_heads)
        self.kernel = Kernel(layer, arch.attention_scales[layer])
        self.qkv = nn.Linear(arch.width, sum(arch.qkv_sizes), bias=arch.qkv_bias)
        self.query_norm = make_norm(arch, arch.head_size) if arch.qk_norm else nn.Identity()
        self.key_norm = make_norm(arch, arch.head_size) if arch.qk_norm else nn.Identity()
        self.output = nn.Linear(arch.qkv_sizes[0], arch.width, bias=arch.output_bias)

    def forward(self, hidden: torch.Tensor, batch: Packed, rotation: Tables | None) -> torch.Tensor:
        heads = self.qkv(hidden).unflatten(1, (sum(self.head_counts), -1))
        query, key, value = heads.split(self.head_counts, 1)
        query, key = self.query_norm(query), self.key_norm(key)
        if rotation is not None:
            query, key = rotate(query, rotation), rotate(key, rotation)
        return self.output(batch.attend(self.kernel, query, key, value).flatten(1))


class Mlp(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.activation, self.gated = arch.activation, arch.gated
        self.up = nn.Linear(arch.width, (2 if arch.gated else 1) * arch.mlp_width, bias=arch.mlp_bias)
        self.down = nn.Linear(arch.mlp_width, arch.width, bias=arch.mlp_bias)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return self.down(self.activation(self.up(hidden)))
        gate, up = self.up(hidden).chunk(2, -1)
        return self.down(self.activation(gate) * up)


def make_norm(arch: Architecture, size: int) -> nn.Module:
    return nn.RMSNorm(size, arch.norm_eps) if arch.rms_norm else LayerNorm(size, arch.norm_eps)
