"""The speculators package, whose drafts vLLM serves."""

from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.layouts import common
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source

RENAMES: dict[str, str] = {}
_SPECULATIVE_TOKENS = 3
# By `model_type`. In vLLM 0.35 their classes lack `SupportsEagle3`.
_TARGETS_WITHOUT_EAGLE3 = ("gemma3", "gemma3_text", "idefics3", "smolvlm")


def _read(source: Source) -> Fields:
    settings = source.settings
    fields = common.read_eagle3(source, settings["transformer_layer_config"])
    verifier = (settings.get("speculators_config") or {}).get("verifier") or {}
    fields["target_model_id"] = verifier.get("name_or_path") or ""
    fields["norm_output"] = bool(settings.get("norm_output"))
    if "norm_before_residual" not in settings:
        fields |= source.assume("norm_before_residual", True, "the config is silent, as for vLLM")
    if fields["mrope_section"]:
        fields |= source.assume("mrope_section", None, "its trainer counts tokens")
    return fields | common.image_rows(source) | common.our_fields(source)


def obstacles(config: EagleConfig) -> dict[str, object]:
    return {
        "fc_norm beside norm_before_fc": config.fc_norm and config.norm_before_fc,
        "a hidden size unlike the target's": config.hidden_size != config.target_hidden_size,
        "windows of several sizes": len(set(config.windows) - {None}) > 1,
        "these biases": "fc" in config.biases
        or ("qkv" in config.biases) != ("output" in config.biases),
    }


def caveats(config: EagleConfig, model_type: str, sees_images: bool) -> dict[str, object]:
    return {
        f"vLLM cannot use this draft: as of 0.35, its {model_type} model has no EAGLE-3": (
            model_type in _TARGETS_WITHOUT_EAGLE3
        ),
        "its EAGLE 3.1 norms need vLLM 0.25 or newer": config.fc_norm or config.norm_output,
        "vLLM takes windows of one size, so it will attend past this draft's lookback": (
            config.lookback and None in _windows(config)
        ),
        "vLLM gives a draft no M-RoPE positions; train with --no-mrope": config.mrope_section,
        "vLLM shows a draft placeholders; train with --image-rows placeholder": (
            sees_images and config.image_rows != "placeholder"
        ),
    }


def write(config: EagleConfig, architectures: list[str]) -> Settings:
    layer = common.write_layer(config)
    windows = _windows(config)
    if window := max(filter(None, windows), default=None):
        kinds = ["sliding_attention" if size else "full_attention" for size in windows]
        layer |= {"sliding_window": window, "use_sliding_window": True, "layer_types": kinds}
    greedy = {"proposal_type": "greedy", "speculative_tokens": _SPECULATIVE_TOKENS}
    flags = {"fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"}
    return config.model_dump(include=flags | {"draft_vocab_size"}) | {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [greedy],
            "verifier": {"name_or_path": config.target_model_id, "architectures": architectures},
        },
        "transformer_layer_config": layer,
    }


def _windows(config: EagleConfig) -> tuple[int | None, ...]:
    """With the lookback as a sliding window, unless that would make two sizes."""
    windows = tuple(size or config.lookback for size in config.windows)
    return windows if len(set(windows)) == 1 else config.windows


LAYOUT = DraftLayout("speculators", lambda s: s.get("speculators_model_type") == "eagle3", _read)
