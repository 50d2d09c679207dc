"""The draft of a model that has none: its own 4-bit copy where that pays, or else lookup."""

import gc
import logging
import time

from tgi_eagle.core.errors import one_line
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.shipped import shipped_drafts
from tgi_eagle.drafts.language_model.self_drafter import SelfDrafter, copy_bytes
from tgi_eagle.engine.kv_cache_manager import token_bytes
from tgi_eagle.engine.pass_timing import measure_passes
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.costs import PassCosts

logger = logging.getLogger(__name__)

# Below these, a pass's time goes to launching its kernels, and not to reading its weights.
_LEAST_CPU_PARAMETERS = 50e6
_LEAST_GPU_PARAMETERS = 2.5e9
_LEAST_WEIGHT_BYTES = 1.5  # beside 8 bits, a pass of the copy saves too little
_MOST_MEMORY_SHARE = 1 / 3  # of what the KV cache could have had


def choose_default_drafter(options: ModelOptions, target: Target) -> SelfDrafter | None:
    """None for lookup. It logs the choice, with its reason and its cost."""
    if reason := _obstacle(options, target):
        return _settle_for_lookup(options, target, reason)
    logger.info("This model has no draft, so a 4-bit copy of it is being made and timed")
    started = time.perf_counter()
    drafter: SelfDrafter | None
    try:
        drafter = SelfDrafter(target, options)
        costs = drafter.costs = measure_passes(target, drafter)
    except Exception as error:  # nobody asked for it, so it must not stop the server
        reason = one_line(error)
    else:
        seconds = time.perf_counter() - started
        if costs.speed_up(drafter.agreement) >= tuning.SELF_MIN_SPEED_UP:
            _report_choice(options, target, costs, seconds)
            return drafter
        reason = f"{costs}; --draft lookup saves the {seconds:.0f} s that it took to find out"
    drafter = None
    gc.collect()  # a network and its recorded passes hold each other
    return _settle_for_lookup(options, target, reason)


def _report_choice(options: ModelOptions, target: Target, costs: PassCosts, seconds: float) -> None:
    logger.info(
        "Chose --draft self: it takes %.0f MB and took %.0f s to make, and %s. --draft lookup "
        "turns it off. For a faster draft, %s",
        copy_bytes(target) / 1e6,
        seconds,
        costs,
        _advice(options, target),
    )


def _obstacle(options: ModelOptions, target: Target) -> str | None:
    """What rules the copy out before it is made."""
    is_gpu = target.backend.is_async
    if options.speculate is not None:
        return "a fixed --speculate would not back off under load"
    if target.decoder.group.size > 1:
        return "it needs --num-shard 1"
    if not (is_gpu or target.backend.has_integer_kernels):
        return f"the {target.backend.name} backend has no 4-bit kernels"
    if target.precision.weight_bytes < _LEAST_WEIGHT_BYTES:
        return "the model is quantised already"
    if target.decoder_parameters < (_LEAST_GPU_PARAMETERS if is_gpu else _LEAST_CPU_PARAMETERS):
        return "the model is too small to gain from it"
    if is_gpu and not options.graph_sizes:
        return "it needs CUDA graphs"
    free = target.backend.free_memory()
    free -= (options.max_batch_total_tokens or 0) * token_bytes(target.decoder, None)
    if copy_bytes(target) > _MOST_MEMORY_SHARE * free:
        return f"its {copy_bytes(target) / 1e6:.0f} MB would leave too little memory"
    return None


def _settle_for_lookup(options: ModelOptions, target: Target, reason: str) -> SelfDrafter | None:
    logger.warning(
        "This model has no draft, so lookup is at work, which speeds up only text that repeats "
        "the prompt or the answer. --draft self was not chosen: %s. For a faster draft, %s",
        reason,
        _advice(options, target),
    )
    return None


def _advice(options: ModelOptions, target: Target) -> str:
    spec = target.spec
    advice = "name one with --draft, serve with --learn DIR, or run `tgi-eagle train`"
    if options.learn:
        advice = "wait until one has been learnt from the traffic"
    for draft in shipped_drafts():
        if draft.target_shape == (len(spec.layers), spec.hidden_size, spec.vocab_size):
            advice += (
                f". It has the shape of {draft.target_model_id} but other weights; "
                f"if it is a fine-tune, try --draft {draft.name}"
            )
    return advice
