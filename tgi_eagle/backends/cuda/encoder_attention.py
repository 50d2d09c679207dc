"""A vision tower's attention on a GPU: one call of flash attention for all windows and tiles."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tgi_eagle.backends.base import Rotation
from tgi_eagle.backends.cuda import flash
from tgi_eagle.backends.cuda.kernels.encoder_rotary import rotate_queries_and_keys


class VarlenAttention:
    """Takes all rows at once, and reads them where their product left them."""

    def __init__(
        self, rows: int, heads: int, head_dim: int, upload: Callable[[Tensor], Tensor]
    ) -> None:
        self._rows, self._heads, self._head_dim = rows, heads, head_dim
        self._upload = upload
        self._qkv: Tensor | None = None  # [rows, 3, heads, head_dim]
        self._windows: dict[tuple[int, ...], tuple[Tensor, int]] = {}  # uploaded, and the longest

    def store(self, qkv: Tensor, start: int, rotation: Rotation | None = None) -> None:
        self._check_rows(start, start + len(qkv))
        self._qkv = qkv.view(self._rows, 3, self._heads, self._head_dim)
        if rotation is not None:
            rotate_queries_and_keys(self._qkv, rotation)

    def attend(self, start: int, stop: int, cu_seqlens: Sequence[int]) -> Tensor:
        self._check_rows(start, stop)
        bounds, longest = self._uploaded(tuple(cu_seqlens))
        assert self._qkv is not None
        queries, keys, values = self._qkv.unbind(1)
        self._qkv = None  # so that the MLP can have its memory
        scale = self._head_dim**-0.5
        return flash.varlen_attention(
            queries, keys, values, bounds, bounds, longest, longest, scale=scale, causal=False
        ).flatten(1)

    def _uploaded(self, cu_seqlens: tuple[int, ...]) -> tuple[Tensor, int]:
        if cu_seqlens not in self._windows:
            lengths = [high - low for low, high in pairwise(cu_seqlens)]
            # The kernel takes them on trust, and a fault on a GPU ends every request.
            if min(lengths) < 1 or (cu_seqlens[0], cu_seqlens[-1]) != (0, self._rows):
                raise IndexError(f"the windows do not cover the rows from 0 to {self._rows}")
            bounds = self._upload(torch.tensor(cu_seqlens, dtype=torch.int32))
            self._windows[cu_seqlens] = bounds, max(lengths)
        return self._windows[cu_seqlens]

    def _check_rows(self, start: int, stop: int) -> None:
        if (start, stop) != (0, self._rows):
            raise IndexError(f"the rows from {start} to {stop} are not all {self._rows}")
