"""Variable-length flash attention, on flash-attn or else on PyTorch's own kernel."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

MAX_HEAD_DIM = 256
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
    multiples of 8.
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
