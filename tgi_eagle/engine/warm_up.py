"""Measures what only this machine can tell: how large a cache fits, and how long a step takes."""

import io
import logging
import time
from contextlib import suppress
from dataclasses import replace

import torch
from PIL import Image

from tgi_eagle.core.errors import RequestError, SetupError
from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.engine.encoder_queue import encode_images
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.inputs.prompt import Prompt, linear_layout
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.costs import SIZES, StepCosts

logger = logging.getLogger(__name__)

_PROBE_EDGE = 2048  # of a picture. A larger one that does not fit fails alone.
_PROBE_LOGITS = 1024  # rows
_SCRATCH_MARGIN = 1.25
_GRAPH_BYTES = 1 << 30
_MOST_TIMED_ROWS = 64
_TIMING_SECONDS = 3
_ATTENTION_SLOWNESS = 3  # of a multiplication in attention, against one in a linear layer
_CACHE_SLOWNESS = 1.3  # of reading a byte of the KV cache, against one of the weights


def fill_memory(engine: Engine, prefill_tokens: int) -> None:
    """Gives the cache all that the largest step, the draft and the vision tower leave free."""
    target, context = engine.target, engine.target.spec.max_positions
    limits = replace(engine.limits, max_prefill_tokens=prefill_tokens, max_total_tokens=context)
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
    engine.configure(replace(limits, cache_tokens=tokens, max_total_tokens=min(context, tokens)))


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


@torch.inference_mode()
def time_steps(target: Target) -> StepCosts:
    backend, decoder, spec = target.backend, target.decoder, target.spec
    table = PageTable(backend.page_size, list(range(-(-_MOST_TIMED_ROWS // backend.page_size))))
    cache = decoder.create_kv_cache(len(table.pages) * backend.page_size)

    def timed(rows: int) -> float:
        builder = StepBuilder()
        builder.add_chain(table, linear_layout, 0, [0] * rows)
        started = time.perf_counter()
        step = builder.build(backend.upload)
        decoder.logits(decoder(decoder.embed(step.tokens), step, cache).hidden)
        backend.wait()
        return time.perf_counter() - started

    measured: dict[int, float] = {}
    with backend.stepping():
        timed(1)
        for rows in (size for size in SIZES if size <= _MOST_TIMED_ROWS):
            measured[rows] = min(timed(rows), timed(rows))
            if len(measured) > 4 and 2 * sum(measured.values()) > _TIMING_SECONDS:
                break
    shown = (
        f"{rows}: {1e3 * seconds:.1f}"
        for rows, seconds in measured.items()
        if rows.bit_count() == 1
    )
    logger.info("Milliseconds a step, by its rows: %s", ", ".join(shown))

    # First guesses at the costs of a key, from its multiplications and bytes beside the weights'.
    most = max(measured)
    row_seconds = max(measured[most] - measured[1], 0.01 * measured[1]) / most
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    weights = spec.hidden_size * (2 * queries + 2 * keys + 3 * spec.intermediate_size)
    all_weights = len(spec.layers) * weights + spec.vocab_size * spec.hidden_size
    rank_bytes = all_weights * target.precision.weight_bytes / decoder.group.size
    return StepCosts(
        measured,
        key_seconds=_ATTENTION_SLOWNESS * row_seconds * 2 * queries / weights,
        read_seconds=_CACHE_SLOWNESS * measured[1] * decoder.slot_bytes / rank_bytes,
    )
