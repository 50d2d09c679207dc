"""SpecForge, whose drafts SGLang serves."""

from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.layouts import common
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source, has_architecture

ARCHITECTURE = "LlamaForCausalLMEagle3"
RENAMES = {r"layers\.0\.": "midlayer."}
_UNSERVED_TARGETS = ("idefics3", "smolvlm")  # by `model_type`, in SGLang 1.0


def _read(source: Source) -> Fields:
    fields = common.read_eagle3(source, source.settings) | common.image_rows(source)
    # To its trainer, this key means the norm before the head. To servers, it means ours.
    if source.settings.get("norm_output") is False:
        source.drop(r"norm\.weight")
        fields["final_norm"] = False
    elif source.settings.get("norm_output"):
        fields |= source.assume("norm_output", False, "its trainer passes on the unnormed state")
    if fields["mrope_section"]:
        fields |= source.assume("mrope_shifted", True, "its trainer lays out the shifted tokens")
    return fields | common.our_fields(source)


def obstacles(config: EagleConfig) -> dict[str, object]:
    return {
        "several layers": len(config.windows) > 1,
        "a window": any(config.windows),
        "biases": config.biases,
        "query_key_norms": config.query_key_norms,
        "norm_before_fc": config.norm_before_fc,
        "norm_before_residual": config.norm_before_residual,
        "other than three aux states": len(config.aux_boundaries) != 3,
    }


def caveats(config: EagleConfig, model_type: str, sees_images: bool) -> dict[str, object]:
    return {
        f"SGLang cannot use this draft: as of 1.0, it has no {model_type} model with EAGLE-3": (
            model_type in _UNSERVED_TARGETS
        ),
        "its EAGLE 3.1 norms need SGLang 0.5.12 or newer; an older one drops them silently": (
            config.fc_norm or config.norm_output
        ),
        f"for its lookback, start SGLang with --speculative-draft-window-size {config.lookback}": (
            config.lookback
        ),
        "SGLang passes the normed state on, as this draft expects; SpecForge's trainer does not": (
            config.norm_output
        ),
        "SGLang shows a draft the vision tower's embeddings; train with --image-rows vision": (
            sees_images and config.image_rows != "vision"
        ),
    }


def write(config: EagleConfig, architectures: list[str]) -> Settings:
    settings = common.write_layer(config) | {
        "architectures": [ARCHITECTURE],
        "draft_vocab_size": config.draft_vocab_size,
        "target_hidden_size": config.target_hidden_size,
        "fc_norm": config.fc_norm,
    }
    if config.norm_output:  # when it is absent, both readings of the key agree with ours
        settings["norm_output"] = True
    if config.mrope_section:
        settings["rope_scaling"] = {
            "type": "mrope",
            "mrope_section": config.mrope_section,
            "mrope_interleaved": config.mrope_interleaved,
        }
    return settings


LAYOUT = DraftLayout("SpecForge", lambda settings: has_architecture(settings, ARCHITECTURE), _read)
