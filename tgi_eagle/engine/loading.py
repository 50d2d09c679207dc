"""Builds an engine from a user's options."""

import logging
from pathlib import Path

from tgi_eagle.backends import create_backend
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import DEFAULT_SPECULATE, NO_DRAFT, ModelOptions
from tgi_eagle.core.shipped import shipped_draft
from tgi_eagle.drafts.checkpoint import load_draft, locate_draft
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits, default_cache_tokens
from tgi_eagle.shims.target import Target, load_target
from tgi_eagle.speculate.eagle3 import Eagle3Drafter

logger = logging.getLogger(__name__)


def open_target(options: ModelOptions) -> Target:
    return load_target(
        options.model_id,
        create_backend(options.backend),
        revision=options.revision,
        dtype=options.dtype,
        max_image_edge=options.max_image_edge,
        image_cache_mib=options.image_cache_mib,
    )


def load_engine(options: ModelOptions) -> Engine:
    folder = _draft_folder(options)  # first, so that a mistyped draft costs no download
    target = open_target(options)
    draft = None if folder is None else load_draft(folder, target)
    drafter, speculate, slot_bytes = None, 0, target.spec.cache_shape.slot_bytes
    if draft is not None and options.speculate != 0:
        drafter = Eagle3Drafter(draft, target)
        speculate = options.speculate or DEFAULT_SPECULATE
        slot_bytes += drafter.slot_bytes
        boundaries = list(drafter.boundaries)
        logger.info("Draft %s: %d nodes a step, aux boundaries %s", folder, speculate, boundaries)
    else:
        logger.info("No draft: decoding is plain")

    context_length = target.spec.max_positions
    cache_tokens = options.max_batch_total_tokens or default_cache_tokens(
        context_length, slot_bytes
    )
    limits = Limits(
        cache_tokens,
        max_total_tokens=min(context_length, cache_tokens),
        speculate=speculate,
        max_batch_size=options.max_batch_size,
        prefix_caching=options.prefix_caching,
    )
    try:
        return Engine(target, drafter, limits)
    except (RuntimeError, MemoryError) as error:
        raise SetupError(
            f"a cache of {cache_tokens} tokens ({cache_tokens * slot_bytes / 1e9:.1f} GB) does not "
            "fit in memory; lower --max-batch-total-tokens"
        ) from error


def _draft_folder(options: ModelOptions) -> Path | None:
    if options.draft and options.draft != NO_DRAFT:
        return locate_draft(options.draft)
    folder = None if options.draft else shipped_draft(options.model_id)
    if folder is None and options.speculate:
        raise SetupError(
            f"speculation needs a draft for {options.model_id}; "
            "name one with --draft, or make one with `tgi-eagle train`"
        )
    return folder
