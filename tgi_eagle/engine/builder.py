"""Builds an engine from a user's options."""

import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from tgi_eagle.backends import create_backend
from tgi_eagle.backends.base import Backend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.core.memory import release_free_memory
from tgi_eagle.core.options import AUTO_SPECULATE, LOOKUP, NO_DRAFT, ModelOptions
from tgi_eagle.core.shipped import SHIPPED_PREFIX, shipped_drafts
from tgi_eagle.drafts.checkpoint import load_draft, locate_draft
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.layouts import medusa, mlp
from tgi_eagle.drafts.matching import is_draft_for
from tgi_eagle.drafts.overrides import parse_overrides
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
from tgi_eagle.engine.step_timing import create_planner
from tgi_eagle.engine.warm_up import fill_memory
from tgi_eagle.loading.checkpoint import Checkpoint
from tgi_eagle.loading.stored import StoredModel, open_model
from tgi_eagle.loading.target import Target, load_target
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.lookup import LookupDrafter
from tgi_eagle.speculate.tree_search import parse_paths
from tgi_eagle.speculate.tuning import MAX_DRAFTED

logger = logging.getLogger(__name__)

_FALLBACK = "lookup, for want of a draft"  # as a `draft_name`: the user did not ask for lookup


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


def resolved(options: ModelOptions) -> ModelOptions:
    """With the target's own id, and with `draft` as a folder, LOOKUP or NO_DRAFT."""
    parse_overrides(options.draft_override)
    if options.tree is not None:
        nodes = len(parse_paths(options.tree))
        if options.speculate not in (None, nodes):
            raise SetupError(f"--tree has {nodes} nodes, but --speculate is {options.speculate}")
        options = replace(options, speculate=nodes)
    if options.draft and options.draft not in (LOOKUP, NO_DRAFT):
        name = options.draft_name or options.draft
        options = replace(options, draft=str(_draft_folder(options.draft)), draft_name=name)
    checkpoint = Checkpoint.locate(options.model_id, options.revision, ("config.json",))
    settings = checkpoint.read_json("config.json") if checkpoint.has("config.json") else {}
    if medusa.LAYOUT.claims(settings) or mlp.LAYOUT.claims(settings):
        options = _with_base_model(options, checkpoint, settings)
    if not options.draft:
        options = _with_default_draft(options, settings)

    if options.draft == NO_DRAFT and options.speculate:
        raise SetupError("--speculate and --tree need a draft, but --draft is none")
    if options.draft in (LOOKUP, NO_DRAFT) and (options.tree or options.draft_override):
        raise SetupError("--tree and --draft-override need a trained draft; name one with --draft")
    return options


def open_target(options: ModelOptions, group: ProcessGroup = SINGLE_PROCESS) -> Target:
    return load_target(options, create_backend(options.backend, options), group)


def open_draft(options: ModelOptions, target: StoredModel) -> Draft | None:
    """Logs how it was read."""
    if options.draft in (None, LOOKUP, NO_DRAFT):
        return None
    folder = locate_draft(options.draft)
    draft = load_draft(folder, target, parse_overrides(options.draft_override))
    config = draft.config
    logger.info(
        "Draft %s: %s in the %s layout, aux boundaries %s",
        folder,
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
    return draft


def build_engine(
    options: ModelOptions,
    target: Target,
    draft: Draft | None,
    observer: CommitObserver | None = None,
    set_aside: SetAside = NOTHING_ASIDE,
) -> Engine:
    is_off = options.speculate == 0 or options.draft == NO_DRAFT
    drafter = None if is_off else serving_drafter(options, target, draft)
    slot_bytes = token_bytes(target.decoder, drafter, set_aside.draft_slot_bytes)
    nodes = 0 if is_off else options.speculate or AUTO_SPECULATE
    limits = _limits(options, target, slot_bytes, nodes, set_aside)
    draft_name = NO_DRAFT
    if is_off:
        logger.info("No draft: decoding is plain")
    else:
        draft_name = LOOKUP if draft is None else options.draft_name or str(options.draft)
        if draft is None and options.draft_name == _FALLBACK:
            _advise_on_drafts(target)
        sources = "lookup" if draft is None else "the draft"
        if options.speculate is None:
            sources = "lookup" if draft is None else "the draft and lookup"
            logger.info("Speculating as far as it pays, by %s", sources)
        else:
            logger.info("Speculating with %d nodes a step, by %s", limits.speculate, sources)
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
        engine.head.planner = create_planner(target, engine.runner)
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


def _draft_folder(name: str) -> Path:
    if not name.startswith(SHIPPED_PREFIX):
        return locate_draft(name)
    folders = {draft.name: draft.folder for draft in shipped_drafts()}
    if name not in folders:
        raise SetupError(f"{name}: no such draft; these are shipped: {', '.join(folders)}")
    return folders[name]


def _with_default_draft(options: ModelOptions, settings: dict[str, Any]) -> ModelOptions:
    """The shipped draft for this Hub id, or for these weights, even quantised; else lookup."""
    text = settings.get("text_config")
    text = text if isinstance(text, dict) else settings
    shape = text.get("num_hidden_layers"), text.get("hidden_size"), text.get("vocab_size")
    for draft in shipped_drafts():
        is_its_target = draft.target_model_id.lower() == options.model_id.lower()
        if not is_its_target and draft.target_shape == shape:  # a fingerprint needs the weights
            model = open_model(options.model_id, options.revision)
            is_its_target = bool(is_draft_for(model, draft.target_fingerprint, draft.folder))
        if is_its_target:
            return replace(options, draft=str(draft.folder), draft_name=draft.name)
    return replace(options, draft=LOOKUP, draft_name=_FALLBACK)


def _advise_on_drafts(target: Target) -> None:
    spec = target.spec
    advice = "Name a draft with --draft, or train one with `tgi-eagle train`"
    for draft in shipped_drafts():
        if draft.target_shape == (len(spec.layers), spec.hidden_size, spec.vocab_size):
            advice += (
                f". It has the shape of {draft.target_model_id} but other weights; "
                f"if it is a fine-tune, try --draft {draft.name}"
            )
    logger.warning(
        "This model has no draft, so lookup is at work, which speeds up only text that repeats "
        "the prompt or the answer. %s",
        advice,
    )


def _with_base_model(
    options: ModelOptions, checkpoint: Checkpoint, settings: dict[str, Any]
) -> ModelOptions:
    """As in TGI, a Medusa or MLP repository may stand for the model that it names."""
    if not options.draft:
        folder = locate_draft(options.model_id, options.revision)
        options = replace(options, draft=str(folder), draft_name=options.model_id)
    if "medusa" in settings:  # ModelOpt saves the heads inside their model
        return options
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise SetupError(
            f"{checkpoint.require('config.json')}: base_model_name_or_path is missing; "
            "give this as --draft, and its target as --model-id"
        )
    return replace(options, model_id=base, revision=None)
