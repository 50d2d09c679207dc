import random
from dataclasses import replace

import torch

from tests.support.compile_cases import meta
from tests.support.steps import random_step
from tgi_eagle.backends.base import AttentionSpec
from tgi_eagle.backends.cuda.kernels import attention
from tgi_eagle.core.kv_cache import KVCache, KVCacheShape


def usual():
    step = random_step(random.Random(0), 16, 0)
    step = replace(step, **{name: each.to("meta") for name, each in step.tensors.items()})
    cache = KVCache(KVCacheShape(1, 8, 64), 4096, "meta", torch.bfloat16)
    metadata = attention.QueryMetadata.of(step, None)
    queries = meta(len(step.tokens), 32, 64)
    attention.paged_attention(queries, metadata, step, cache, 0, AttentionSpec(32, 8, 64, 1.0))
