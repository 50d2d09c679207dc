"""The speculators package, whose drafts vLLM serves: EAGLE-3, P-EAGLE, and what all share."""

from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.peagle import PEagleConfig
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.drafts.layouts import common
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source

RENAMES: dict[str, str] = {}
_SPECULATIVE_TOKENS = 3
_USUAL_DEPTHS = 8  # of P-EAGLE
# By `model_type`. In vLLM 0.35 their classes lack `SupportsEagle3`, which gives the aux states.
_TARGETS_WITHOUT_EAGLE3 = ("gemma3", "gemma3_text", "idefics3", "smolvlm")


def _read(source: Source) -> Fields:
    settings = source.settings
    is_parallel = settings["speculators_model_type"] == "peagle"
    fields = common.read_eagle3(source, layer_settings(settings))
    fields["target_model_id"] = verifier_name(settings)
    fields["norm_output"] = bool(settings.get("norm_output"))
    if "norm_before_residual" not in settings:
        reason = "the config is silent, as for vLLM"
        fields |= source.assume("norm_before_residual", not is_parallel, reason)
    if fields["mrope_section"]:
        fields |= source.assume("mrope_section", None, "its trainer counts tokens")
    if is_parallel:
        fields |= {"kind": "peagle", "mask_token_id": settings.get("mask_token_id")}
        fields |= _block_size(source)
    return fields | common.image_rows(source) | common.our_fields(source)


def _block_size(source: Source) -> Fields:
    match source.settings:
        case {"speculators_config": {"proposal_methods": [{"speculative_tokens": depths}, *_]}}:
            return source.assume("block_size", depths, "speculative_tokens says so")
    return source.assume("block_size", _USUAL_DEPTHS, "the config names no speculative_tokens")


def layer_settings(settings: Settings) -> Settings:
    """Of a rotation for each type of layer, its trainer gives the sliding layers' to all."""
    layer = settings["transformer_layer_config"]
    if not isinstance(layer, dict):
        raise ValueError("transformer_layer_config must be an object")
    rope = layer.get("rope_parameters") or {}
    return layer | {"rope_parameters": rope.get("sliding_attention", rope)}


def verifier_name(settings: Settings) -> str:
    verifier = (settings.get("speculators_config") or {}).get("verifier") or {}
    return verifier.get("name_or_path") or ""


def layer_obstacles(config: TransformerConfig) -> dict[str, object]:
    return {
        "a hidden size unlike the target's": config.hidden_size != config.target_hidden_size,
        "windows of several sizes": len(set(config.windows) - {None}) > 1,
        "these biases": "fc" in config.biases
        or ("qkv" in config.biases) != ("output" in config.biases),
    }


def obstacles(config: EagleConfig) -> dict[str, object]:
    both_norms = config.fc_norm and config.norm_before_fc
    return {"fc_norm beside norm_before_fc": both_norms} | layer_obstacles(config)


def layer_caveats(config: TransformerConfig, model_type: str) -> dict[str, object]:
    return {
        f"vLLM cannot use this draft: as of 0.35, its {model_type} model has no EAGLE-3 states": (
            model_type in _TARGETS_WITHOUT_EAGLE3
        ),
        "vLLM takes windows of one size, so it will attend past this draft's lookback": (
            config.lookback and None in windows(config)
        ),
    }


def caveats(config: EagleConfig, model_type: str, sees_images: bool) -> dict[str, object]:
    is_parallel = config.kind == "peagle"
    return layer_caveats(config, model_type) | {
        "its EAGLE 3.1 norms need vLLM 0.25 or newer": (
            not is_parallel and (config.fc_norm or config.norm_output)
        ),
        "vLLM does not read the fc_norm of P-EAGLE; train with --no-eagle31-norms": (
            is_parallel and config.fc_norm
        ),
        "vLLM gives a draft no M-RoPE positions; train with --no-mrope": config.mrope_section,
        "vLLM shows a draft placeholders; train with --image-rows placeholder": (
            sees_images and config.image_rows != "placeholder"
        ),
    }


def write(config: EagleConfig, architectures: list[str]) -> Settings:
    flags = {"fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"}
    settings = config.model_dump(include=flags | {"draft_vocab_size", "mask_token_id"})
    architecture, guesses = "Eagle3Speculator", _SPECULATIVE_TOKENS
    if isinstance(config, PEagleConfig):
        architecture, guesses = "PEagleSpeculator", config.block_size
    settings["architectures"] = [architecture]
    return settings | write_shared(config, windows(config), guesses, architectures)


def write_shared(
    config: TransformerConfig, sizes: tuple[int | None, ...], guesses: int, architectures: list[str]
) -> Settings:
    """`sizes` are those of its windows, and `architectures` the target's."""
    layer = common.write_layer(config)
    if window := max(filter(None, sizes), default=None):
        kinds = ["sliding_attention" if size else "full_attention" for size in sizes]
        layer |= {"sliding_window": window, "use_sliding_window": True, "layer_types": kinds}
    return {
        "speculators_model_type": config.kind,
        "speculators_config": {
            "algorithm": config.kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": guesses}],
            "verifier": {"name_or_path": config.target_model_id, "architectures": architectures},
        },
        "transformer_layer_config": layer,
    }


def windows(config: TransformerConfig) -> tuple[int | None, ...]:
    """With the lookback as a sliding window, unless that would make two sizes."""
    sizes = tuple(size or config.lookback for size in config.windows)
    return sizes if len(set(sizes)) == 1 else config.windows


LAYOUT = DraftLayout(
    "speculators", lambda s: s.get("speculators_model_type") in ("eagle3", "peagle"), _read
)
