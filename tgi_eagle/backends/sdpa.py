"""A vision tower's attention by PyTorch's `scaled_dot_product_attention`, on any device."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Rotation


def rotated(heads: Tensor, rotation: Rotation) -> Tensor:
    """RoPE, on `[rows, heads, head_dim]`."""
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    low, high = heads.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


class SdpaAttention:
    def __init__(
        self, rows: int, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._qkv = torch.empty(rows, 3, heads, head_dim, device=device, dtype=dtype)

    def store(self, qkv: Tensor, start: int, rotation: Rotation | None = None) -> None:
        own = self._qkv[start : start + len(qkv)]
        own.copy_(qkv.view_as(own))
        if rotation is not None:
            for part in (own[:, 0], own[:, 1]):
                part.copy_(rotated(part, rotation))

    def attend(self, start: int, stop: int, cu_seqlens: Sequence[int]) -> Tensor:
        def shape(window: tuple[int, int]) -> tuple[int, int, int]:
            """Its length, and which of its rows are queries."""
            low, high = window
            return high - low, max(start - low, 0), min(stop, high) - low

        windows = [(low, high) for low, high in pairwise(cu_seqlens) if low < stop and high > start]
        parts = []
        for (length, first, end), run in groupby(windows, shape):  # a run is one batch
            alike = list(run)
            qkv = self._qkv[alike[0][0] : alike[-1][1]].unflatten(0, (-1, length))
            queries, keys, values = qkv.permute(2, 0, 3, 1, 4)  # [windows, heads, length, head_dim]
            attended = functional.scaled_dot_product_attention(
                queries[:, :, first:end], keys, values
            )
            parts.append(attended.transpose(1, 2).flatten(2).flatten(0, 1))
        return torch.cat(parts)
