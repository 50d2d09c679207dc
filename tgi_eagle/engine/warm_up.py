"""Measures how large a KV cache fits on this GPU."""

import logging
import math
from dataclasses import replace

import torch

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import MAX_GRAPH_ROWS
from tgi_eagle.engine.encoder_queue import probe_towers
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import USUAL_CACHE_TOKENS, Limits
from tgi_eagle.engine.request import Request, SamplingParams
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.loading.target import Target

logger = logging.getLogger(__name__)

_PROBE_LOGITS = 1024  # rows
_SECOND_CHUNK = 80  # tokens, so that the kernels of a chunk with a prefix are compiled too
_SCRATCH_MARGIN = 1.25
_GRAPH_BYTES = 1 << 30  # beside their logits; without graphs, a margin for what loads late
_GRAPH_LOGIT_BYTES = 4 + 4 + 2  # twice in float32, and as the head gives it


def fill_memory(engine: Engine, wanted: Limits) -> None:
    """Gives the cache all that the largest step, the graphs and the vision tower leave free."""
    target, context = engine.target, engine.target.spec.max_positions
    prefill_tokens = wanted.max_prefill_tokens
    graph_bytes = _graph_bytes(wanted, target.spec.vocab_size)
    # The graphs are captured once, for the cache that stays.
    limits = replace(wanted, max_total_tokens=context, cuda_graphs=())
    engine.configure(replace(limits, cache_tokens=2 * prefill_tokens + 1024))
    step_bytes = _step_bytes(engine, min(prefill_tokens + _SECOND_CHUNK, context - 4))
    engine.configure(replace(limits, cache_tokens=1))
    # The tower runs beside a step and on a stream of its own, so they share no memory.
    tower_bytes = _tower_bytes(target)
    free, _ = target.decoder.memory()
    images = target.input_processor.image_cache.capacity_bytes if target.vision else 0
    room = free - step_bytes - graph_bytes - images - wanted.set_aside.device_bytes

    slot_bytes = engine.kv_cache.budgeted_slot_bytes(wanted)
    least_cache = min(room / 2, min(context, USUAL_CACHE_TOKENS) * slot_bytes)
    tokens = int(max(room - tower_bytes, least_cache)) // slot_bytes
    if tokens < 2 * engine.kv_cache.page_size:
        aside = wanted.set_aside.device_bytes
        drafts = f", beside {aside / 1e9:.1f} GB for learning or swapping drafts" if aside else ""
        raise SetupError(
            f"the model leaves {max(free, 0) / 1e9:.1f} GB, too little for a cache and a step"
            f"{drafts}; "
            "lower --max-batch-prefill-tokens, or raise --cuda-memory-fraction or --num-shard"
        )
    if room - tower_bytes < least_cache:
        logger.warning(
            "Only %.1f GB are left for the vision tower, so the largest pictures may fail to "
            "encode; --max-image-edge scales them down",
            (room - least_cache) / 1e9,
        )
    limits = replace(limits, cache_tokens=tokens, layer_groups=target.decoder.layer_groups)
    engine.configure(
        replace(limits, max_total_tokens=limits.longest, cuda_graphs=wanted.cuda_graphs)
    )


def _graph_bytes(limits: Limits, vocab_size: int) -> int:
    rows = min(max(limits.cuda_graphs, default=0) * (1 + limits.speculate), MAX_GRAPH_ROWS)
    return _GRAPH_BYTES + rows * vocab_size * _GRAPH_LOGIT_BYTES


def _step_bytes(engine: Engine, prompt_tokens: int) -> float:
    """Runs the largest step."""
    target, sampling = engine.target, SamplingParams(top_p=0.9, typical_p=0.9)
    target.decoder.memory()  # so that the scratch is counted from here
    request = Request(Prompt([0] * prompt_tokens), 4, sampling, ignore_eos=True, store=False)
    (completion,) = engine.generate([request])
    if completion.error:
        raise SetupError(f"warm-up failed: {completion.error}; lower --max-batch-prefill-tokens")
    with torch.inference_mode():
        engine.head.logits(target.decoder.embed(target.backend.indices([0] * _PROBE_LOGITS)))
    engine.reset_caches()
    engine.statistics.reset()
    _, scratch = target.decoder.memory()
    # A prompt's last chunk copies a layer's keys and values for the whole context, maybe twice.
    slot_elements = 2 * target.spec.kv_heads * target.spec.head_dim
    gathered = 2 * target.spec.max_positions * slot_elements * target.backend.dtype.itemsize
    # With images, DeepStack widens the embeddings. Ranks get a copy, and a layer's part is cut out.
    widths = 2 * target.spec.deepstack_layers + 3 if target.spec.deepstack_layers else 0
    widened = widths * prompt_tokens * target.spec.hidden_size * target.backend.dtype.itemsize
    return _SCRATCH_MARGIN * scratch + gathered + widened


def _tower_bytes(target: Target) -> float:
    """Encodes the largest batch of pictures. Infinite if that does not fit even now."""
    if target.vision is None:
        return 0
    target.decoder.memory()
    try:
        probe_towers(target)
    except torch.OutOfMemoryError:
        return math.inf
    _, scratch = target.decoder.memory()
    return _SCRATCH_MARGIN * scratch
