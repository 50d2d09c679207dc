"""z-lab's DFlash: a Qwen3 config, with more settings in `dflash_config` or beside it.

SpecForge and ModelOpt write it too, also for DSpark.
"""

from tgi_eagle.drafts.layouts import common, dflash
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source, has_architecture
from tgi_eagle.drafts.layouts.unsupported import BLOCK_KEYS, NESTED, flattened

_DSPARK = "DSparkDraftModel"
_SPECULATORS = "speculators_model_type"  # whose classes have the same names
_USUAL_BLOCK_SIZE = 16
_QWEN3_FULL_LAYERS = 28  # transformers' default for `max_window_layers`
# The keys of `dflash_config` that are read, or that no logit depends on.
_KNOWN = {
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers"),
    *("is_causal", "causal", "use_swa", "swa_window_size"),
    *("sample_from_anchor", "shift_label", "dspark_bonus_anchor"),
    *("input_embedding_scale", "output_multiplier", "logit_scale", "final_logit_softcapping"),
    *("markov_rank", "enable_confidence_head", "use_confidence_head"),
    *("confidence_head_with_markov", "confidence_head_alpha"),
    *BLOCK_KEYS,
}


def read(source: Source, is_dspark: bool) -> Fields:
    settings = flattened(source.settings)
    fields = dflash.read_backbone(source, settings | _windows(source, settings))
    if is_dspark:
        fields |= dflash.read_heads(source, settings, fields["hidden_size"])
    depth = settings.get("num_target_layers", len(source.target.layers))
    if type(depth) is not int:
        raise ValueError(f"num_target_layers must be an integer, not {depth!r:.40}")
    fields |= {
        "target_model_id": settings.get("target_model_name_or_path", ""),
        "target_layers": depth,
        "mask_token_id": settings.get("mask_token_id"),
        "block_size": settings.get("block_size"),
        "embedding_scale": settings.get("input_embedding_scale", 1.0),
        "logit_scale": settings.get("output_multiplier", fields["logit_scale"]),
        "logit_softcap": settings.get("final_logit_softcapping") or None,
    }
    if "block_size" not in settings:
        fields |= source.assume("block_size", _USUAL_BLOCK_SIZE, "the config names none")
    if "input_embedding_scale" not in settings:
        fields |= dflash.unscaled_embeddings(source)
    for name in sorted((source.settings.get(NESTED) or {}).keys() - _KNOWN):
        source.assume(f"{NESTED}.{name}", "ignored", "its meaning is unknown")
    return (
        fields
        | _aux_boundaries(source, settings, depth)
        | _sample_from_anchor(source, settings, is_dspark)
        | _causal_layers(source, settings, any(fields["windows"]))
    )


def _layer_types(settings: Settings) -> list[str]:
    """Without a list, those that transformers derives."""
    first = settings.get("max_window_layers", _QWEN3_FULL_LAYERS)
    slides = settings.get("use_sliding_window") and settings.get("sliding_window")
    return settings.get("layer_types") or [
        "sliding_attention" if slides and layer >= first else "full_attention"
        for layer in range(common.layer_count(settings))
    ]


def _windows(source: Source, settings: Settings) -> Settings:
    kinds = _layer_types(settings)
    window = settings.get("swa_window_size", settings.get("sliding_window"))
    if "sliding_attention" not in kinds:
        if dflash.flag(settings, "use_swa"):
            kinds = ["sliding_attention"] * len(kinds)
    elif not settings.get("use_sliding_window") and "swa_window_size" not in settings:
        source.assume("sliding_window", window, "layer_types outranks use_sliding_window")
    return {"layer_types": kinds, "sliding_window": window}


def _aux_boundaries(source: Source, settings: Settings, depth: int) -> Fields:
    if "target_layer_ids" in settings:
        ids = dflash.layer_ids(settings, "target_layer_ids")
        reason = f"its trainer's {ids} are layers' outputs"
    else:
        gaps = common.layer_count(settings) - 1
        ids = [round(1 + (depth - 4) * i / gaps) for i in range(gaps + 1)] if gaps else [depth // 2]
        reason = "the config lists no layers"
    return dflash.aux_boundaries(source, [layer + 1 for layer in ids], reason)


def _sample_from_anchor(source: Source, settings: Settings, is_dspark: bool) -> Fields:
    if (stated := dflash.flag(settings, "sample_from_anchor", "shift_label")) is not None:
        return {"sample_from_anchor": stated}
    if (is_bonus := dflash.flag(settings, "dspark_bonus_anchor")) is not None:
        return {"sample_from_anchor": not is_bonus}
    return source.assume("sample_from_anchor", is_dspark, "that is what its trainer does")


def _causal_layers(source: Source, settings: Settings, has_windows: bool) -> Fields:
    fields: Fields = {}
    if has_windows:
        fields |= source.assume("window_from_anchor", False, "its trainer measures from each row")
    if (is_causal := dflash.flag(settings, "is_causal", "causal")) is not None:
        return fields | {"causal_layers": "all" if is_causal else "none"}
    if "sliding_attention" in _layer_types(settings):  # those of `use_swa` stay two-way
        fields |= source.assume("causal_layers", "sliding", "the config is silent, as for vLLM")
    return fields


def _claims(settings: Settings) -> bool:
    is_plain = not settings.get("architectures") or has_architecture(settings, "Qwen3ForCausalLM")
    is_named = has_architecture(settings, "DFlashDraftModel", _DSPARK)
    return (is_named or (is_plain and NESTED in settings)) and _SPECULATORS not in settings


def _read(source: Source) -> Fields:
    is_named = has_architecture(source.settings, _DSPARK)
    return read(source, is_named or flattened(source.settings).get("projector_type") == "dspark")


LAYOUT = DraftLayout("z-lab", _claims, _read)
