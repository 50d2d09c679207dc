"""Finds how a foreign draft was meant to be read, by trying variants of its config."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from tgi_eagle.core.errors import SetupError
from tgi_eagle.drafts.checkpoint import validated
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.drafts.overrides import READINGS_BY_KIND
from tgi_eagle.engine.replay import Recording, replay
from tgi_eagle.loading.target import Target

_USUAL_ROPE_THETAS = (1e4, 5e5, 1e6)
_USUAL_BLOCK_SIZES = (8, 16)

Changes = dict[str, Any]


class ConfigVariant(NamedTuple):
    changes: Changes  # from the draft as it was loaded
    tokens_per_step: float


def candidate_aux_layer_ids(config: TransformerConfig) -> list[int]:
    """Those whose states the recordings must hold."""
    near = {boundary + shift for boundary in config.aux_boundaries for shift in (-1, 0, 1)}
    return sorted(near & set(range(config.target_layers + 1)))


def rank_variants(
    target: Target, draft: Draft, recordings: Sequence[Recording], nodes: int
) -> tuple[ConfigVariant, list[ConfigVariant]]:
    """The variant to use, and all that were tried. Each setting builds on the best so far."""
    config = cast(TransformerConfig, draft.config)

    def measured(changes: Changes) -> Iterator[ConfigVariant]:
        try:
            changed = validated(config.model_dump() | changes, "")
        except SetupError:
            return
        drafter = create_drafter(replace(draft, config=changed), target)
        yield ConfigVariant(changes, replay(target, drafter, recordings, nodes).tokens_per_step)

    # A smaller gain than this, among so few tokens, could be luck.
    noise = 1 / math.sqrt(sum(len(each.tokens) - len(each.prompt.tokens) for each in recordings))
    best = next(measured({}))
    tried = [best]
    has_images = any(each.prompt.images for each in recordings)
    for options in _uncertain_settings(config, target, has_images):
        novel = [o for o in options if any(getattr(config, k) != v for k, v in o.items())]
        variants = [variant for option in novel for variant in measured(best.changes | option)]
        tried += variants
        rival = max(variants, key=lambda variant: variant.tokens_per_step, default=best)
        if rival.tokens_per_step > best.tokens_per_step * (1 + noise):
            best = rival
    return best, sorted(tried, key=lambda variant: -variant.tokens_per_step)


def _uncertain_settings(
    config: TransformerConfig, target: Target, has_images: bool
) -> Iterator[list[Changes]]:
    """The most harmful first."""
    if isinstance(config, DFlashConfig):
        return _dflash_settings(config, target)
    return _eagle_settings(cast(EagleConfig, config), target, has_images)


def _eagle_settings(
    config: EagleConfig, target: Target, has_images: bool
) -> Iterator[list[Changes]]:
    if config.kind != "eagle1":
        yield _moved_boundaries(config.aux_boundaries)
        for flag in ("norm_before_residual", "norm_output", "extra_input_norm"):
            if flag in READINGS_BY_KIND[config.kind]:
                yield [{flag: not getattr(config, flag)}]
    yield from _rope_settings()
    if has_images:
        yield [{"image_rows": mode} for mode in ("placeholder", "vision")]
        if sections := config.mrope_section or target.spec.layers[0].rotary.sections:
            yield [{"mrope_section": None}] + [
                {"mrope_section": sections, "mrope_interleaved": mixed, "mrope_shifted": shifted}
                for mixed in (False, True)
                for shifted in (False, True)
            ]


def _dflash_settings(config: DFlashConfig, target: Target) -> Iterator[list[Changes]]:
    yield [{"sample_from_anchor": not config.sample_from_anchor}]
    yield [
        {"embedding_scale": scale} for scale in sorted({1.0, target.spec.embedding_scale or 1.0})
    ]
    yield _moved_boundaries(config.aux_boundaries)
    is_mixed = any(config.windows) and not all(config.windows)  # or else "sliding" is no third way
    yield [{"causal_layers": which} for which in ["none", "all"] + ["sliding"] * is_mixed]
    if any(config.windows) or config.lookback:
        yield [{"window_from_anchor": not config.window_from_anchor}]
    yield from _rope_settings()
    # Trainers differ on whether the size counts the anchor.
    sizes = {config.block_size - 1, config.block_size + 1, *_USUAL_BLOCK_SIZES}
    yield [{"block_size": size} for size in sorted(sizes)]


def _moved_boundaries(layers: tuple[int, ...]) -> list[Changes]:
    """All of them, or only one: trainers have been off by one in both ways."""
    moved = [range(len(layers)), *([index] for index in range(len(layers)))]
    return [
        {"aux_boundaries": tuple(b + shift if i in which else b for i, b in enumerate(layers))}
        for which in moved
        for shift in (-1, 1)
    ]


def _rope_settings() -> Iterator[list[Changes]]:
    yield [{"rope_scaling": None}]
    yield [{"rope_theta": theta} for theta in _USUAL_ROPE_THETAS]
