"""A vision tower's attention, having checked all that its kernels take on trust."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tgi_eagle.backends.base import Rotation
from tgi_eagle.backends.cpu.library import Kernels
from tgi_eagle.backends.cpu.recording import launch, new_rows, operand


class BlockedAttention:
    def __init__(self, kernels: Kernels, rows: int, heads: int, head_dim: int) -> None:
        self._kernels = kernels
        self._rows, self._heads, self._head_dim = rows, heads, head_dim
        self._qkv = torch.empty(3, heads, rows, head_dim, dtype=torch.float32)

    def store(self, qkv: Tensor, start: int, rotation: Rotation | None = None) -> None:
        count = len(qkv)
        self._check_rows(start, start + count)
        cos, sin = rotation or (None, None)
        launch(
            self._kernels,
            "store_heads",
            operand(qkv, count, 3 * self._heads * self._head_dim),
            operand(cos, count, self._head_dim // 2),
            operand(sin, count, self._head_dim // 2),
            count,
            start,
            self._rows,
            self._heads,
            self._head_dim,
            self._qkv,
        )

    def attend(self, start: int, stop: int, cu_seqlens: Sequence[int]) -> Tensor:
        self._check_rows(start, stop)
        is_ascending = all(low < high for low, high in pairwise(cu_seqlens))
        if not is_ascending or (cu_seqlens[0], cu_seqlens[-1]) != (0, self._rows):
            raise IndexError(f"the windows do not cover the rows from 0 to {self._rows} in order")
        return launch(
            self._kernels,
            "encoder_attention",
            self._qkv,
            torch.tensor(cu_seqlens, dtype=torch.int64),
            start,
            stop,
            self._rows,
            self._heads,
            self._head_dim,
            self._head_dim**-0.5,
            new_rows(stop - start, self._heads * self._head_dim),
        )

    def _check_rows(self, start: int, stop: int) -> None:
        if not 0 <= start <= stop <= self._rows:
            raise IndexError(f"the rows from {start} to {stop} are not among {self._rows}")
