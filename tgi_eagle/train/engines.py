"""The engine that writes the answers to learn from, and the draft that helps it."""

from dataclasses import dataclass, replace
from typing import Self

from tgi_eagle.core.options import AUTO_SPECULATE, LOOKUP, default_graph_sizes
from tgi_eagle.core.shipped import shipped_drafts
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.matching import is_draft_for
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.kv_cache_manager import token_bytes
from tgi_eagle.engine.limits import GPU_PREFILL_TOKENS, Limits, default_cache_tokens
from tgi_eagle.engine.observer import CommitObserver
from tgi_eagle.engine.step_timing import create_planner
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.tuning import MAX_DRAFTED

# The CPU kernels work on tiles of up to 16 rows, and more of those make a row no cheaper.
_CPU_BATCH = 32
_GPU_BATCH = 40
_MOST_CACHE_TOKENS = 65_536


@dataclass(frozen=True)
class Speculation:
    """What an engine speculates with, as far as the planner finds that it pays."""

    draft: Draft | None = None  # beside lookup
    name: str = LOOKUP

    @classmethod
    def at_hand(cls, target: Target) -> Self:
        """The shipped draft, if the target has one."""
        shape = len(target.spec.layers), target.spec.hidden_size, target.spec.vocab_size
        for shipped in shipped_drafts():
            fingerprint, folder = shipped.target_fingerprint, shipped.folder
            if shipped.target_shape == shape and is_draft_for(target, fingerprint, folder):
                return cls(load_draft(folder, target), "the shipped draft")
        return cls()


def batch_size(target: Target) -> int:
    """How many answers to keep under way."""
    return _GPU_BATCH if target.backend.is_async else _CPU_BATCH


def private_engine(
    target: Target, observer: CommitObserver | None = None, speculation: Speculation | None = None
) -> Engine:
    draft = None if speculation is None else speculation.draft
    drafter = None if draft is None else create_drafter(draft, target)
    context, (free_bytes, _) = target.spec.max_positions, target.decoder.memory()
    tokens = default_cache_tokens(
        min(context, _MOST_CACHE_TOKENS), token_bytes(target.decoder, drafter), free_bytes // 2
    )
    limits = Limits(tokens, context)
    if speculation is not None:
        limits = replace(limits, speculate=AUTO_SPECULATE, max_drafted=MAX_DRAFTED)
    if target.backend.is_async:
        graphs = default_graph_sizes(_GPU_BATCH)
        limits = replace(limits, max_prefill_tokens=GPU_PREFILL_TOKENS, cuda_graphs=graphs)
    engine = Engine(target, drafter, limits, observer=observer)
    if speculation is not None:
        engine.head.planner = create_planner(target, engine.runner)
    return engine
