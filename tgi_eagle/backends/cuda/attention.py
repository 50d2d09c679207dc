"""One step's attention: RoPE and the cache write, then flash attention and the paged kernel."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec, Rotation
from tgi_eagle.backends.cuda.flash import MAX_HEAD_DIM
from tgi_eagle.backends.cuda.kernels.rotary import rotate_and_store
from tgi_eagle.backends.cuda.paged import PagedAttention
from tgi_eagle.backends.cuda.prefill import Prefill, flash_chunks
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step


class StepAttention:
    def __init__(
        self,
        step: Step,
        cache: KVCache,
        query_rows: Tensor | None,
        *,
        upload: Callable[[Tensor], Tensor],
        multiprocessors: int,
        flash_rows: int,
        use_flash_attn: bool,
    ) -> None:
        self._step, self._cache = step, cache
        self._prefill: Prefill | None = None
        self._paged_rows = query_rows
        fits_flash = query_rows is None and cache.entries.shape[-1] <= MAX_HEAD_DIM
        if fits_flash and (chunks := flash_chunks(step, flash_rows)):
            self._prefill = Prefill(step, cache, chunks, upload, use_flash_attn)
            is_paged = np.ones(len(step.tokens), bool)
            for chunk in chunks:
                is_paged[chunk.rows.start : chunk.rows.stop] = False
            if is_paged.any():
                self._paged_rows = upload(torch.from_numpy(np.flatnonzero(is_paged)))
        self._paged = PagedAttention(step, cache, self._paged_rows, multiprocessors)

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        heads = rotate_and_store(qkv, rotation, self._step.slots, self._cache, layer, spec)
        if self._prefill is None:
            return self._paged(heads, layer, spec).flatten(1)
        attended = self._prefill(heads, layer, spec)
        if self._paged_rows is not None:
            attended.index_copy_(0, self._paged_rows, self._paged(heads, layer, spec))
        return attended.flatten(1)
