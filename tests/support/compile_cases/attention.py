import random
from dataclasses import replace

import torch

from tests.support.compile_cases import meta
from tests.support.steps import random_step
from tgi_eagle.backends.base import AttentionSpec, Norm, Rotation
from tgi_eagle.backends.cuda.kernels.gather import gather
from tgi_eagle.backends.cuda.kernels.rotary import rotate_and_store
from tgi_eagle.backends.cuda.paged import PagedAttention
from tgi_eagle.core.kv_cache import FP8_DTYPES, KVCache, KVCacheShape


def _step_and_cache(kv_heads, head_dim, stored):
    step = random_step(random.Random(0), 16, 0)
    step = replace(step, **{name: each.to("meta") for name, each in step.tensors.items()})
    return step, KVCache(KVCacheShape(1, kv_heads, head_dim), 64, "meta", stored)


def _attend(heads, kv_heads, head_dim, stored=torch.bfloat16, dtype=torch.bfloat16, splits=True):
    step, cache = _step_and_cache(kv_heads, head_dim, stored)
    attention = PagedAttention(step, cache, None, multiprocessors=132 if splits else 0)
    rotated = meta(len(step.tokens), heads + 2 * kv_heads, head_dim, dtype=dtype)
    attention(rotated, 0, AttentionSpec(heads, kv_heads, head_dim, 1.0))


def _store_and_gather(heads, kv_heads, head_dim, stored, has_norms):
    step, cache = _step_and_cache(kv_heads, head_dim, stored)
    norm = Norm(meta(head_dim, dtype=torch.float32), 1e-6) if has_norms else None
    spec = AttentionSpec(heads, kv_heads, head_dim, 1.0, None, norm, norm)
    angles = meta(len(step.tokens), head_dim // 2, dtype=torch.float32)
    qkv = meta(len(step.tokens), (heads + 2 * kv_heads) * head_dim)
    rotate_and_store(qkv, Rotation(angles, angles), step.slots, cache, 0, spec)
    numbers = meta(2, dtype=torch.int32)
    gather(step, cache, 0, numbers, numbers, numbers, [40], qkv.dtype)


def usual():
    _attend(32, 8, 128)  # Llama-8B
    _attend(8, 4, 256, torch.float8_e4m3fn, splits=False)  # Gemma3-4B
    _store_and_gather(8, 4, 256, torch.float8_e4m3fn, has_norms=True)
    _store_and_gather(0, 8, 128, torch.bfloat16, has_norms=True)  # DFlash's context has no queries


def wide():
    for head_dim in (64, 80, 128, 256):
        for group in range(1, 9):
            _attend(4 * group, 4, head_dim, splits=group in (1, 7))
        for group, stored in zip((4, 7), FP8_DTYPES.values(), strict=True):
            _attend(group, 1, head_dim, stored, splits=False)
            _store_and_gather(group, 1, head_dim, stored, has_norms=group == 4)
        _store_and_gather(32, 8, head_dim, torch.bfloat16, has_norms=head_dim >= 128)
    _attend(28, 4, 128, torch.float8_e4m3fn)  # Qwen2.5-VL-7B
    _attend(32, 8, 128, torch.float8_e4m3fn, torch.float16)
    _attend(32, 8, 128, torch.float16, torch.float16)
    _attend(128, 8, 128)  # Llama-405B
    _attend(40, 1, 256)
