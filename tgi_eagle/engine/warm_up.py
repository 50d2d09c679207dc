"""Measures how large a KV cache fits on this GPU."""

import io
from contextlib import suppress
from dataclasses import replace

import torch
from PIL import Image

from tgi_eagle.core.errors import RequestError, SetupError
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.inputs.prompt import Prompt

_PROBE_EDGE = 2048  # of a picture. A larger one that does not fit fails alone.
_PROBE_LOGITS = 1024  # rows
_SCRATCH_MARGIN = 1.25
_GRAPH_BYTES = 1 << 30


def fill_memory(engine: Engine, prefill_tokens: int) -> None:
    """Gives the cache all that the largest step, the draft and the vision tower leave free."""
    target, context = engine.target, engine.target.spec.max_positions
    graphs = engine.limits.cuda_graphs  # captured once, for the cache that stays
    limits = replace(
        engine.limits, max_prefill_tokens=prefill_tokens, max_total_tokens=context, cuda_graphs=()
    )
    engine.configure(replace(limits, cache_tokens=2 * prefill_tokens + 1024))
    target.decoder.memory()  # so that the scratch is counted from here
    _run_largest_step(engine, min(prefill_tokens, context - 4))
    _, scratch = target.decoder.memory()
    engine.configure(replace(limits, cache_tokens=1))
    free, _ = target.decoder.memory()
    images = target.input_processor.image_cache.capacity_bytes if target.vision else 0
    # A prompt's last chunk copies a layer's keys and values for the whole context, maybe twice.
    slot_elements = 2 * target.spec.kv_heads * target.spec.head_dim
    gathered = 2 * context * slot_elements * target.backend.dtype.itemsize
    reserved = _SCRATCH_MARGIN * scratch + gathered + images + _GRAPH_BYTES
    tokens = int(free - reserved) // engine.kv_cache.slot_bytes
    if tokens < 2 * engine.kv_cache.page_size:
        raise SetupError(
            f"the model leaves {max(free, 0) / 1e9:.1f} GB, too little for a cache and a step; "
            "lower --max-batch-prefill-tokens, or raise --cuda-memory-fraction or --num-shard"
        )
    limits = replace(limits, cache_tokens=tokens, layer_groups=target.decoder.layer_groups)
    engine.configure(replace(limits, max_total_tokens=limits.longest, cuda_graphs=graphs))


def _run_largest_step(engine: Engine, prompt_tokens: int) -> None:
    target, sampling = engine.target, SamplingParams(top_p=0.9, typical_p=0.9)
    request = Request(Prompt([0] * prompt_tokens), 4, sampling, ignore_eos=True)
    (completion,) = engine.generate([request])
    if completion.error:
        raise SetupError(f"warm-up failed: {completion.error}; lower --max-batch-prefill-tokens")
    with torch.inference_mode():
        engine.head.logits(target.decoder.embed(target.backend.indices([0] * _PROBE_LOGITS)))
    if target.input_processor.takes_images:
        Image.new("RGB", (_PROBE_EDGE, _PROBE_EDGE)).save(file := io.BytesIO(), "PNG")
        with suppress(RequestError, torch.OutOfMemoryError):
            encode_images(target, target.input_processor.encode([file.getvalue()], False))
    engine.reset_caches()
    engine.statistics.reset()
