"""Measures how long a step takes on this machine, for the planner."""

import logging
import time

import torch

from tgi_eagle.core.pages import PageTable
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.engine.model_runner import ModelRunner, PassSeconds
from tgi_eagle.inputs.prompt import linear_layout
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.costs import SIZES, DraftPassCosts, StepCosts
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.planner import TreePlanner

logger = logging.getLogger(__name__)

_MOST_TIMED_ROWS = 64
_TIMING_SECONDS = 3
_ATTENTION_SLOWNESS = 3  # of a multiplication in attention, against one in a linear layer
_CACHE_SLOWNESS = 1.3  # of reading a byte of the KV cache, against one of the weights


def create_planner(
    target: Target, runner: ModelRunner, drafter: Drafter | None = None
) -> TreePlanner:
    """On a GPU, from the very graphs that will serve."""
    if (passes := runner.time_passes()) is None:
        passes = PassSeconds(verify=_time_steps(target), draft={})
    costs = _step_costs(target, passes.verify)
    if isinstance(drafter, LanguageModelDrafter):
        return TreePlanner(costs, drafter.costs)
    graphs = DraftPassCosts(passes.draft) if passes.draft else None
    return TreePlanner(costs, graphs, is_parallel=bool(drafter and drafter.is_parallel))


@torch.inference_mode()
def _time_steps(target: Target) -> dict[int, float]:
    """Seconds, by rows."""
    backend, decoder = target.backend, target.decoder
    table = PageTable(backend.page_size, list(range(-(-_MOST_TIMED_ROWS // backend.page_size))))
    cache = decoder.create_kv_cache(len(table.pages) * backend.page_size)

    def timed(rows: int) -> float:
        builder = StepBuilder()
        builder.add_chain(table, linear_layout, 0, [0] * rows)
        started = time.perf_counter()
        step = builder.build(backend.upload)
        decoder.logits(decoder(decoder.embed(step.tokens), step, cache).hidden)
        return time.perf_counter() - started

    measured: dict[int, float] = {}
    with backend.stepping():
        timed(1)
        for rows in (size for size in SIZES if size <= _MOST_TIMED_ROWS):
            measured[rows] = min(timed(rows), timed(rows))
            if len(measured) > 4 and 2 * sum(measured.values()) > _TIMING_SECONDS:
                break
    return measured


def _step_costs(target: Target, measured: dict[int, float]) -> StepCosts:
    decoder, spec = target.decoder, target.spec
    shown = (
        f"{rows}: {1e3 * seconds:.1f}"
        for rows, seconds in measured.items()
        if rows.bit_count() == 1
    )
    logger.info("Milliseconds a step, by its rows: %s", ", ".join(shown))

    # First guesses at the costs of a key, from its multiplications and bytes beside the weights'.
    most = max(measured)
    row_seconds = max(measured[most] - measured[1], 0.01 * measured[1]) / most
    queries, weights = spec.heads * spec.head_dim, spec.layer_parameters
    all_weights = len(spec.layers) * weights + spec.vocab_size * spec.hidden_size
    rank_bytes = all_weights * target.precision.weight_bytes / decoder.group.size
    return StepCosts(
        measured,
        key_seconds=_ATTENTION_SLOWNESS * row_seconds * 2 * queries / weights,
        read_seconds=_CACHE_SLOWNESS * measured[1] * decoder.slot_bytes / rank_bytes,
    )
