"""Names the variants of block drafts that are not implemented, from the config alone."""

from pathlib import Path
from typing import Any

from tgi_eagle.drafts.layouts.source import Settings

NESTED = "dflash_config"
MASK_EMBEDDING = "mask_embedding.pt"

# By architecture, `speculators_model_type` or `model_type`.
_VARIANTS = {
    "DFlash2DraftModel": "DFlash 2",
    "dflash2": "DFlash 2",
    "xpress": "XPress",
    "mtp": "MTP",
    "muse_glimmer_assistant": "Muse Glimmer's assistant",
    "DominoDraftModel": "Domino",
    "LiLiCorrDraftModel": "LiLiCorr",
    "Gemma4DSparkModel": "DSpark with Gemma 4 layers",
}
_OFF = (False,)  # which equals 0
# For each key, its harmless values beside null, and what the others ask for.
BLOCK_KEYS: dict[str, tuple[tuple[Any, ...], str]] = {
    "projector_type": (("dspark", "dflash"), "this head"),
    "markov_head_type": (("vanilla",), "this Markov head"),
    "conv_kernel_size": (_OFF, "DFlash 2"),
    "conv_group_size": (_OFF, "DFlash 2"),
    "selector_rank": (_OFF, "DFlash 2"),
    "selector_top_k": (_OFF, "DFlash 2"),
    "attention_sink_bias": (_OFF, "an attention sink"),
    "add_swa_attention_sink_bias": (_OFF, "an attention sink"),
    "attention_value_scale": ((1,), "a scale on the values"),
    "attn_logit_softcapping": (_OFF, "a cap on attention scores"),
    "attention_mode": (("gqa", "mha"), "this attention"),
    "kv_lora_rank": (_OFF, "latent attention"),
    "rope_is_neox_style": ((True,), "a rotation of adjacent channels"),
    "is_neox_style": ((True,), "a rotation of adjacent channels"),
    "partial_rotary_factor": ((1,), "partial rotary"),
    "hidden_act": (("silu",), "this activation"),
    "use_aux_hidden_state": ((True,), "a block draft without aux states"),
    "pure_draft_prefix_len": (_OFF, "Domino"),
}


def is_block_draft(settings: Settings) -> bool:
    """Of any variant. Some have the architecture and the model type of a whole model."""
    named = f"{settings.get('architectures')} {settings.get('speculators_model_type')}".lower()
    return NESTED in settings or any(name in named for name in ("dflash", "dspark", "peagle"))


def flattened(settings: Settings) -> Settings:
    """All the settings that are not null. Those of `dflash_config` outrank the rest."""
    parts = (settings.get("transformer_layer_config"), settings, settings.get(NESTED))
    return {
        name: value
        for part in parts
        if isinstance(part, dict)
        for name, value in part.items()
        if value is not None
    }


def refusal(path: Path, settings: Settings) -> str | None:
    """Why the draft with this config.json cannot be served, if it is such a variant."""
    names = [settings.get("speculators_model_type"), settings.get("model_type")]
    for name, variant in _VARIANTS.items():
        if name in names or settings.get("architectures") == [name]:
            return f"{variant} ({name}) is not supported"
    if not is_block_draft(settings):
        if settings.get("ptd_token_id") is not None:
            return "P-EAGLE (ptd_token_id) is supported only in the speculators layout"
        return None
    if not isinstance(settings.get(NESTED) or {}, dict):
        return f"{NESTED} must be an object"
    if path.with_name(MASK_EMBEDDING).exists():
        return f"an embedding of the mask's own ({MASK_EMBEDDING}) is not supported"
    stated = flattened(settings)
    for name, (harmless, feature) in BLOCK_KEYS.items():
        if name in stated and stated[name] not in harmless:
            return f"{name} is {stated[name]!r:.40}, and {feature} is not supported"
    if "transformer_layer_config" in settings and not settings.get("speculators_model_type"):
        return "speculators_model_type is missing"
    return None
