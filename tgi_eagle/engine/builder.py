"""Builds an engine from a user's options."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from tgi_eagle.backends import create_backend
from tgi_eagle.backends.base import Backend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.core.memory import release_free_memory
from tgi_eagle.core.options import AUTO_SPECULATE, LOOKUP, NO_DRAFT, SELF_DRAFT, ModelOptions
from tgi_eagle.drafts.checkpoint import KEYWORDS, load_draft, locate_draft
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.drafts.language_model.self_drafter import SelfDrafter
from tgi_eagle.drafts.language_model.small_model import SmallModelDrafter
from tgi_eagle.drafts.matching import is_draft_for
from tgi_eagle.drafts.overrides import parse_overrides
from tgi_eagle.engine.default_draft import choose_default_drafter
from tgi_eagle.engine.draft_options import FALLBACK, language_model_folder
from tgi_eagle.engine.draft_options import resolved as resolved
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.kv_cache_manager import token_bytes
from tgi_eagle.engine.limits import (
    GPU_PREFILL_TOKENS,
    NOTHING_ASIDE,
    Limits,
    SetAside,
    default_cache_tokens,
)
from tgi_eagle.engine.observer import CommitObserver
from tgi_eagle.engine.pass_timing import measure_and_report
from tgi_eagle.engine.step_timing import create_planner
from tgi_eagle.engine.warm_up import fill_memory
from tgi_eagle.loading.stored import StoredModel
from tgi_eagle.loading.target import Target, load_target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.speculate.tree_search import parse_paths
from tgi_eagle.speculate.tuning import MAX_DRAFTED

logger = logging.getLogger(__name__)


def load_engine(
    options: ModelOptions,
    group: ProcessGroup = SINGLE_PROCESS,
    observe: Callable[[Target, Draft | None], CommitObserver | None] | None = None,
    set_aside: Callable[[Target, Draft | None], SetAside] | None = None,
) -> Engine:
    options = resolved(options)  # first, so that a mistyped draft costs no download of the target
    target = open_target(options, group)
    draft = open_draft(options, target)
    observer = None if observe is None else observe(target, draft)
    aside = NOTHING_ASIDE if set_aside is None else set_aside(target, draft)
    return build_engine(options, target, draft, observer, aside)


def open_target(options: ModelOptions, group: ProcessGroup = SINGLE_PROCESS) -> Target:
    return load_target(options, create_backend(options.backend, options), group)


def open_draft(options: ModelOptions, target: StoredModel) -> Draft | None:
    """Logs how it was read. None unless it is a trained one."""
    if not options.draft or options.draft in KEYWORDS or language_model_folder(options):
        return None
    folder = locate_draft(options.draft)
    draft = load_draft(folder, target, parse_overrides(options.draft_override))
    log_reading(draft, target, folder, str(folder))
    return draft


def log_reading(draft: Draft, target: StoredModel, folder: Path, name: str) -> None:
    """How it was read, and whether it was trained for this target."""
    config = draft.config
    logger.info(
        "Draft %s: %s in the %s layout, aux boundaries %s",
        name,
        config.kind,
        draft.layout,
        list(config.aux_layer_ids),
    )
    for assumption in draft.assumptions:
        logger.info("Assumed: %s", assumption)
    if draft.assumptions:
        logger.info("`tgi-eagle verify` tests such readings, and --draft-override changes them")
    fingerprint = config.target_fingerprint
    is_its_own = not fingerprint or is_draft_for(target, fingerprint, folder)
    if is_its_own is None:
        logger.info(
            "The draft was trained for %s; it suits quantised copies of that model too",
            config.target_model_id,
        )
    elif not is_its_own:
        logger.warning(
            "The draft was trained for other weights (%s), so it may save less time",
            config.target_model_id,
        )


def build_engine(
    options: ModelOptions,
    target: Target,
    draft: Draft | None,
    observer: CommitObserver | None = None,
    set_aside: SetAside = NOTHING_ASIDE,
) -> Engine:
    is_off = options.speculate == 0 or options.draft == NO_DRAFT
    drafter = None if is_off else _first_drafter(options, target, draft)
    slot_bytes = token_bytes(target.decoder, drafter, set_aside.draft_slot_bytes)
    nodes = 0 if is_off else options.speculate or AUTO_SPECULATE
    limits = _limits(options, target, slot_bytes, nodes, set_aside)
    draft_name = NO_DRAFT if is_off else _announce(options, drafter)
    if is_off:
        logger.info("No draft: decoding is plain")
    try:
        engine = Engine(
            target, drafter, replace(limits, cuda_graphs=()), None, observer, draft_name
        )
    except (RuntimeError, MemoryError) as error:
        tokens = limits.cache_tokens
        raise SetupError(
            f"a cache of {tokens} tokens ({tokens * slot_bytes / 1e9:.1f} GB) does not "
            "fit in memory; lower --max-batch-total-tokens"
        ) from error
    try:
        if limits.fills_memory:
            fill_memory(engine, limits)
        else:
            engine.configure(limits)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            "a step and the CUDA graphs do not fit beside the cache; lower "
            "--max-batch-total-tokens, --max-batch-prefill-tokens or the largest of --cuda-graphs"
        ) from error
    if not is_off and options.speculate is None:
        engine.head.planner = create_planner(target, engine.runner, drafter)
    release_free_memory()  # what loading has left in the heap
    return engine


def _limits(
    options: ModelOptions, target: Target, slot_bytes: int, nodes: int, set_aside: SetAside
) -> Limits:
    context, is_gpu = target.spec.max_positions, target.backend.is_async
    free_bytes, _ = target.decoder.memory()
    if is_gpu:
        free_bytes -= set_aside.device_bytes
        free_bytes //= 2  # the rest is for steps, until warm-up has measured them
    tokens = options.max_batch_total_tokens or default_cache_tokens(context, slot_bytes, free_bytes)
    return Limits(
        cache_tokens=tokens,
        max_total_tokens=min(context, tokens),
        speculate=nodes,
        max_prefill_tokens=_default_prefill_tokens(target.backend),
        max_batch_size=options.max_batch_size,
        prefix_caching=options.prefix_caching,
        cuda_graphs=options.graph_sizes if is_gpu else (),
        max_drafted=options.speculate or MAX_DRAFTED,
        fills_memory=options.fills_memory and is_gpu and not options.max_batch_total_tokens,
        set_aside=set_aside,
    )


def _default_prefill_tokens(backend: Backend) -> int:
    """Running answers wait for each chunk, so a small processor gets a smaller one."""
    if backend.is_async:
        return GPU_PREFILL_TOKENS
    return Limits.max_prefill_tokens if backend.threads >= 4 else Limits.max_prefill_tokens // 2


def _first_drafter(options: ModelOptions, target: Target, draft: Draft | None) -> Drafter | None:
    drafter: LanguageModelDrafter | None = None
    if draft is not None:
        return serving_drafter(options, target, draft)
    if options.draft == SELF_DRAFT:
        drafter = SelfDrafter(target, options)
    elif folder := language_model_folder(options):
        drafter = SmallModelDrafter(folder, target, options)
    elif options.draft_name == FALLBACK:
        drafter = choose_default_drafter(options, target)
    if drafter is None:
        return serving_drafter(options, target, None)
    if drafter.costs is None:
        measure_and_report(target, drafter)
    return drafter


def _announce(options: ModelOptions, drafter: Drafter | None) -> str:
    """Logs how it will speculate, and returns the draft's name."""
    is_lookup = drafter is None or isinstance(drafter, LookupDrafter)
    if options.speculate is None:
        sources = "lookup" if is_lookup else "the draft and lookup"
        logger.info("Speculating as far as it pays, by %s", sources)
    else:
        source = "lookup" if is_lookup else "the draft"
        logger.info("Speculating with %d nodes a step, by %s", options.speculate, source)
    if isinstance(drafter, SelfDrafter):
        return SELF_DRAFT
    return LOOKUP if is_lookup else options.draft_name or str(options.draft)


def serving_drafter(options: ModelOptions, target: Target, draft: Draft | None) -> Drafter | None:
    if draft is None:
        return LookupDrafter() if options.speculate else None  # the planner has its own
    paths = None if options.tree is None else parse_paths(options.tree)
    drafter = create_drafter(draft, target, paths)
    if paths and len(paths[-1]) > drafter.max_depth:
        raise SetupError(
            f"--tree is {len(paths[-1])} deep, but this draft sees {drafter.max_depth} ahead"
        )
    return drafter
