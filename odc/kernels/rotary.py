"""Applying rotary position embeddings."""

import torch

Tables = tuple[torch.Tensor, torch.Tensor]
"""Cosines and signed sines, each of shape (tokens, 1, head size)."""


def rotate(heads: torch.Tensor, tables: Tables) -> torch.Tensor:
    """Turn each head, pairing the channels of its first half with those of its second."""
    cos, signed_sin = tables
    first, second = heads.chunk(2, -1)
    return torch.addcmul(heads * cos, torch.cat([second, first], -1), signed_sin)
