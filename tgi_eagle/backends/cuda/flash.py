"""Flash attention for chunked prefill, on flash-attn or else on PyTorch's own kernel."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right

from tgi_eagle.backends.base import AttentionSpec
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Chain, Step

Varlen = Callable[..., Tensor]


@cache
def find_flash_attn() -> Varlen | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    varlen: Varlen = flash_attn_varlen_func
    return varlen


def varlen_attention(
    queries: Tensor,  # [rows, heads, head_dim]
    keys: Tensor,  # [key rows, kv_heads, head_dim]
    values: Tensor,
    cu_seqlens_q: Tensor,  # [sequences + 1], int32, on the device
    cu_seqlens_k: Tensor,
    max_q: int,
    max_k: int,
    *,
    scale: float,
    causal: bool,
    window: int | None = None,
    use_flash_attn: bool = True,
) -> Tensor:
    """Attention within each of several sequences, to `[rows, heads, head_dim]`.

    A sequence's last query stands at its last key. A `window` hides the keys that are so many
    places or more before the query. Any strides will do, if the last is 1 and the others are
    multiples of 8. A head has at most 256 channels.
    """
    head_dim = queries.shape[2]
    if padding := -head_dim % 8:  # the kernels load 8 channels at a time
        queries, keys, values = (functional.pad(x, (0, padding)) for x in (queries, keys, values))
    left, right = -1 if window is None else window - 1, 0 if causal else -1
    attended: Tensor
    if use_flash_attn and (flash_attn := find_flash_attn()):
        attended = flash_attn(
            queries,
            keys,
            values,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=max_q,
            max_seqlen_k=max_k,
            softmax_scale=scale,
            causal=causal,
            window_size=(left, right),
        )
    else:
        # The operator beneath `torch.nn.attention.varlen`, which would prefer cuDNN and its plans.
        attended, *_ = torch.ops.aten._flash_attention_forward(
            queries,
            keys,
            values,
            cu_seqlens_q,
            cu_seqlens_k,
            max_q,
            max_k,
            dropout_p=0.0,
            is_causal=causal,
            return_debug_mask=False,
            scale=scale,
            window_size_left=left,
            window_size_right=right,
        )
    return attended[..., :head_dim] if padding else attended


class Prefill:
    """Gathers each chunk's keys from the KV cache, as flash-attn needs pages of 256 tokens."""

    def __init__(
        self,
        step: Step,
        chains: Sequence[Chain],
        varlen: Varlen | None,
        indices: Callable[[Sequence[int]], Tensor],
    ) -> None:
        self._varlen = varlen
        self._queries = [chain.rows for chain in chains]
        self._keys = [chain.start + chain.rows - step.prefix_start for chain in chains]
        slots = []
        for chain in chains:
            seen = torch.arange(
                step.prefix_start, chain.start + chain.rows, device=step.slots.device
            )
            pages = step.page_table[chain.owner, seen // step.page_size]
            slots.append(pages * step.page_size + seen % step.page_size)
        self._slots = torch.cat(slots)
        self._cu_seqlens_q = indices([0, *accumulate(self._queries)]).int()
        self._cu_seqlens_k = indices([0, *accumulate(self._keys)]).int()
        own = [
            row for chain in chains for row in range(chain.first_row, chain.first_row + chain.rows)
        ]
        self.rows = indices(own)
        self.other_rows = indices(sorted(set(range(len(step.tokens))) - set(own)))

    def serves(self, spec: AttentionSpec) -> bool:
        """PyTorch's kernel has no windows."""
        fits = spec.head_dim % 8 == 0 and spec.head_dim <= 256
        return fits and (self._varlen is not None or max(self._keys) <= (spec.window or 2**30))

    def __call__(self, queries: Tensor, cache: KVCache, layer: int, spec: AttentionSpec) -> Tensor:
        """`[rows, heads, head_dim]`, of its own rows, to the same."""
        keys, values = cache.read(layer, self._slots, queries.dtype)
        if self._varlen is not None:
            return self._varlen(
                queries,
                keys.transpose(0, 1),
                values.transpose(0, 1),
                cu_seqlens_q=self._cu_seqlens_q,
                cu_seqlens_k=self._cu_seqlens_k,
                max_seqlen_q=max(self._queries),
                max_seqlen_k=max(self._keys),
                softmax_scale=spec.scale,
                causal=True,
                window_size=(-1, -1) if spec.window is None else (spec.window - 1, 0),
            )
        chunks = zip(
            queries.transpose(0, 1)[None].split(self._queries, dim=2),
            keys[None].split(self._keys, dim=2),
            values[None].split(self._keys, dim=2),
            self._masks,
            strict=True,
        )
        attend = partial(functional.scaled_dot_product_attention, scale=spec.scale, enable_gqa=True)
        return torch.cat([attend(*chunk) for chunk in chunks], dim=2)[0].transpose(0, 1)

    @cached_property
    def _masks(self) -> list[Tensor]:
        return list(map(causal_lower_right, self._queries, self._keys))
