"""The settings of the draft that a run starts from."""

from dataclasses import replace
from typing import Any

from tgi_eagle.drafts.checkpoint import validated
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds import KINDS
from tgi_eagle.loading.target import Target
from tgi_eagle.train.settings import DraftShape

_ROPE_THETA = 100_000.0
_MASK_CANDIDATES = 1024  # the last tokens of a vocabulary, which tend to be its rarest


def warm_start(draft: Draft) -> Draft:
    """It will learn on whole samples, so a lookback that was only assumed no longer holds."""
    if not any(text.startswith("lookback ") for text in draft.assumptions):
        return draft
    return replace(draft, config=draft.config.model_copy(update={"lookback": None}))


def draft_config(
    target: Target, shape: DraftShape, aux_layer_ids: tuple[int, ...], unroll_steps: int
) -> DraftConfig:
    """Its layers have the shape of the target's own."""
    spec = target.spec
    fields: dict[str, Any] = {
        "kind": shape.drafter,
        "target_model_id": target.model_id,
        "target_fingerprint": target.fingerprint,
        "target_layers": len(spec.layers),
        "target_hidden_size": spec.hidden_size,
        "vocab_size": spec.vocab_size,
        "draft_vocab_size": min(shape.draft_vocab_size, spec.vocab_size),
    }
    if shape.drafter == "medusa":
        return validated(fields | {"heads": unroll_steps, "head_layers": shape.layers}, "the draft")
    fields |= {
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "rms_norm_eps": spec.norm_eps,
        "windows": [None] * shape.layers,
        "lookback": shape.lookback,
        "aux_boundaries": aux_layer_ids,
        "rope_theta": _ROPE_THETA,
    }
    if KINDS[shape.drafter].has_anchors:
        fields |= {"block_size": shape.block_size, "mask_token_id": _mask_token_id(target)}
    if shape.drafter in ("dflash", "dspark"):
        return validated(fields | _dflash_fields(shape), "the draft")
    return validated(fields | _eagle_fields(target, shape, unroll_steps), "the draft")


def _mask_token_id(target: Target) -> int:
    """One with a long embedding, since those of unused tokens may be zero."""
    end = target.spec.vocab_size
    first = max(0, end - _MASK_CANDIDATES)
    return first + int(target.read_embeddings()[first:end].float().norm(dim=1).argmax())


def _dflash_fields(shape: DraftShape) -> dict[str, Any]:
    """As the speculators package trains it, so that an export loses nothing."""
    fields: dict[str, Any] = {"query_key_norms": True, "window_from_anchor": True}
    fields["biases"] = ("qkv", "output")  # which let its attention begin by looking just behind
    if shape.drafter == "dspark":
        fields["markov_rank"] = shape.markov_rank
        fields["confidence_inputs"] = "state_and_markov" if shape.markov_rank else "state"
    return fields


def _eagle_fields(target: Target, shape: DraftShape, unroll_steps: int) -> dict[str, Any]:
    spec, is_eagle3 = target.spec, shape.drafter != "eagle1"
    fields = {
        "image_rows": shape.image_rows,
        "mrope_section": spec.layers[0].rotary.sections if shape.mrope else None,
        "mrope_interleaved": shape.mrope and spec.layers[0].rotary.interleaved,
        "fc_norm": is_eagle3 and shape.eagle31_norms,
        "norm_output": is_eagle3 and shape.eagle31_norms,
        "first_norm": is_eagle3,
        "final_norm": is_eagle3,
        "parallel_heads": shape.parallel_heads,
        "passes_before_heads": min(2, unroll_steps),
    }
    return fields if is_eagle3 else fields | {"aux_boundaries": (len(spec.layers),)}
