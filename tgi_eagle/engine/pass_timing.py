"""Measures what a language model's draft pass costs, beside a pass of the target."""

import logging
import math
from collections.abc import Callable
from functools import partial

import torch

from tgi_eagle.backends.timing import time_call
from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import Step, StepBuilder
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.drafts.language_model.network import Network, Query
from tgi_eagle.inputs.prompt import linear_layout
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.costs import PassCosts

logger = logging.getLogger(__name__)

_ROWS = (1, 4, 16)
_ROUNDS = 5
_TIMING_SECONDS = 3


def measure_and_report(target: Target, drafter: LanguageModelDrafter) -> None:
    """For a draft that the user has named, and so gets whatever it costs."""
    costs = drafter.costs = measure_passes(target, drafter)
    logger.info("The draft's weights take %.0f MB, and %s", drafter.weight_bytes / 1e6, costs)
    if costs.speed_up(drafter.agreement) < 1:
        logger.warning("At that cost it is unlikely to save time; --draft lookup turns it off")


@torch.inference_mode()
def measure_passes(target: Target, drafter: LanguageModelDrafter) -> PassCosts:
    """The two take turns, as in serving, and the least time of each counts."""
    backend, decoder = target.backend, target.decoder
    slots = max(*_ROWS, backend.page_size)
    table = PageTable(backend.page_size, list(range(slots // backend.page_size)))
    whole = Network(decoder.stack, decoder.embed, decoder.capped, target.spec.vocab_size)
    draft = drafter.create_passes(drafter.network.stack.create_kv_cache(slots))
    run_target: Callable[..., object]
    if decoder.group.size == 1:
        run_target = drafter.create_passes(decoder.create_kv_cache(slots), whole).run
    else:
        run_target = _rank_passes(target, slots)

    work: dict[tuple[bool, int], Callable[[], object]] = {}
    for rows in _ROWS:
        builder = StepBuilder()
        builder.add_chain(table, linear_layout, 0, [0] * rows)
        step, queries = builder.build(), [Query(row, None, 0) for row in range(rows)]
        work[False, rows] = partial(run_target, step, queries)
        work[True, rows] = partial(draft.run, step, queries)
    least = dict.fromkeys(work, math.inf)
    with backend.stepping():
        for done in range(1, _ROUNDS + 1):
            for key, call in work.items():
                least[key] = min(least[key], time_call(call, backend))
            if done > 1 and done * sum(least.values()) > _TIMING_SECONDS:
                break
    # Fewer rows never take longer, so such a time was a stall.
    return PassCosts(
        draft={rows: min(least[True, n] for n in _ROWS if n >= rows) for rows in _ROWS},
        target={rows: min(least[False, n] for n in _ROWS if n >= rows) for rows in _ROWS},
    )


def _rank_passes(target: Target, slots: int) -> Callable[..., object]:
    """Through the decoder, which tells the other ranks."""
    decoder, backend = target.decoder, target.backend
    cache = decoder.create_kv_cache(slots)

    def run(step: Step, queries: object) -> object:
        step = step.uploaded(backend.upload)
        return decoder.verify(decoder.embed(step.tokens), step, cache, (), None)

    return run
