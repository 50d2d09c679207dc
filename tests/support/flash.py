"""Doubles of the two flash attention kernels. Importing this gives PyTorch's one a CPU version."""

import sys
from itertools import pairwise
from types import ModuleType

import torch


def _attend(q, k, v, cu_seqlens_q, cu_seqlens_k, max_q, max_k, scale, causal, window_size):
    """What both require and compute, since PyTorch's is a copy of FlashAttention-2."""
    assert q.dtype == k.dtype == v.dtype
    assert q.ndim == 3 and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    for part in (q, k, v):  # loaded 16 bytes at a time, which the real kernels do not check
        assert part.stride(2) == 1
        assert part.stride(0) % 8 == part.stride(1) % 8 == part.storage_offset() % 8 == 0
    assert len(cu_seqlens_q) == len(cu_seqlens_k) > 1
    for bounds, most, rows in ((cu_seqlens_q, max_q, q), (cu_seqlens_k, max_k, k)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous() and type(most) is int
        assert (bounds[0], bounds[-1]) == (0, len(rows))
        assert bounds.diff().min() >= 0 and bounds.diff().max() <= most

    out, group = torch.empty_like(q), q.shape[1] // k.shape[1]
    spans = (pairwise(bounds.tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
    for own, seen in ((slice(*a), slice(*b)) for a, b in zip(*spans, strict=True)):
        keys, values = (part[seen].float().repeat_interleave(group, 1) for part in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[own].float(), keys) * (scale or q.shape[2] ** -0.5)
        # Masks align at the bottom right, and a window's bounds are inclusive.
        places = torch.arange(len(keys) - scores.shape[1], len(keys))
        behind = places[:, None] - torch.arange(len(keys))
        left, right = window_size[0], 0 if causal else window_size[1]
        hidden = ((behind > left) & (left >= 0)) | ((-behind > right) & (right >= 0))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(2)
        out[own] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def _flash_attention_forward(
    query,
    key,
    value,
    cum_seq_q,
    cum_seq_k,
    max_q,
    max_k,
    dropout_p,
    is_causal,
    return_debug_mask,
    *,
    scale=None,
    window_size_left=None,
    window_size_right=None,
):
    """Unlike the real one, it takes float32, in which whole engines are compared."""
    assert dropout_p == 0 and not return_debug_mask
    window = [-1 if side is None else side for side in (window_size_left, window_size_right)]
    out = _attend(query, key, value, cum_seq_q, cum_seq_k, max_q, max_k, scale, is_causal, window)
    log_sums = torch.full((query.shape[1], len(query)), torch.nan)
    return out, log_sums, torch.empty(2), torch.empty(()), torch.empty(0)


_LIBRARY = torch.library.Library("aten", "IMPL")  # the registration lasts as long as this does
_LIBRARY.impl("_flash_attention_forward", _flash_attention_forward, "CPU")


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    alibi_slopes=None,
    deterministic=False,
    return_attn_probs=False,
    block_table=None,
):
    """The signature of flash-attn 2.8."""
    flash_attn_varlen_func.calls += 1
    assert dropout_p == softcap == 0 and not return_attn_probs
    assert alibi_slopes is None and block_table is None
    assert q.dtype in (torch.float16, torch.bfloat16)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(q, k, v, *lengths, softmax_scale, causal, window_size)


def install_flash_attn_double(monkeypatch):
    from tgi_eagle.backends.cuda import flash

    module = ModuleType("flash_attn")
    module.flash_attn_varlen_func = flash_attn_varlen_func
    flash_attn_varlen_func.calls = 0
    monkeypatch.setitem(sys.modules, "flash_attn", module)
    monkeypatch.setattr(flash, "find_flash_attn", flash.find_flash_attn.__wrapped__)  # uncached
    return flash_attn_varlen_func
