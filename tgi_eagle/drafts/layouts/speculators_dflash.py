"""DFlash and DSpark in the speculators package.

Its window counts the tokens before the anchor. Ours also counts the anchor.
"""

from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.dspark import DSparkConfig
from tgi_eagle.drafts.layouts import common, dflash, speculators
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source

_ARCHITECTURES = {"dflash": "DFlashSpeculator", "dspark": "DSparkSpeculator"}
_AUX_KEY = "aux_hidden_state_layer_ids"
_NON_CAUSAL = "sliding_window_non_causal"
_USUAL_BLOCK_SIZE = 8


def _read(source: Source) -> Fields:
    settings = {name: value for name, value in source.settings.items() if value is not None}
    is_dspark = settings["speculators_model_type"] == "dspark"
    fields = dflash.read_backbone(source, speculators.layer_settings(settings))
    if is_dspark:
        fields |= dflash.read_heads(source, settings, fields["hidden_size"])
    ids = dflash.layer_ids(settings, _AUX_KEY)
    fields |= dflash.aux_boundaries(source, ids, "its trainer counts boundaries")
    fields |= dflash.unscaled_embeddings(source) | {
        "target_model_id": speculators.verifier_name(settings),
        "mask_token_id": settings.get("mask_token_id"),
        "block_size": settings.get("block_size"),
        "sample_from_anchor": dflash.flag(settings, "sample_from_anchor"),
        "windows": [size + 1 if type(size) is int else size for size in fields["windows"]],
        "window_from_anchor": True,
    }
    for name, usual in (("block_size", _USUAL_BLOCK_SIZE), ("sample_from_anchor", is_dspark)):
        if fields[name] is None:
            fields |= source.assume(name, usual, "the config is silent, as for its trainer")
    if any(fields["windows"]):
        source.assume("window_from_anchor", True, "its trainer measures so, though vLLM does not")
    if not dflash.flag(settings, _NON_CAUSAL):
        fields["causal_layers"] = "sliding"
        if not all(fields["windows"]):
            source.assume("causal_layers", "sliding", "its trainer's full layers are two-way")
    return fields | common.our_fields(source)


def obstacles(config: DFlashConfig) -> dict[str, object]:
    return speculators.layer_obstacles(config) | {
        "attention without query_key_norms": not config.query_key_norms,
        "biases in the MLP": "mlp" in config.biases,
        "an embedding_scale": config.embedding_scale != 1,
        "a logit_softcap": config.logit_softcap,
        "a window of the anchor alone": 0 in _windows(config),
    }


def caveats(config: DFlashConfig, model_type: str, has_own_rows: bool) -> dict[str, object]:
    """`has_own_rows`: its embeddings, or a head of the whole vocabulary, are not the target's."""
    slides = [size is not None for size in _windows(config)]
    causal = _causal(config)
    return speculators.layer_caveats(config, model_type) | {
        "vLLM will make every layer causal, though only the sliding ones are": (
            any(causal) and not all(causal)
        ),
        "vLLM measures a window from each row, and this draft's from the anchor": (
            any(slides) and config.window_from_anchor
        ),
        "for sliding layers beside full ones, start vLLM with VLLM_USE_V2_MODEL_RUNNER=1": (
            any(slides) and not all(slides)
        ),
        "the speculators trainer makes just the sliding layers causal, unlike this draft": (
            any(causal) and causal != slides
        ),
        "the speculators trainer measures a window from the anchor, unlike this draft": (
            any(slides) and not config.window_from_anchor
        ),
        "the speculators trainer puts the target's embeddings and whole head in place of its own": (
            has_own_rows
        ),
    }


def write(config: DFlashConfig, architectures: list[str]) -> Settings:
    shared = {"draft_vocab_size", "block_size", "mask_token_id", "sample_from_anchor"}
    settings = config.model_dump(include=shared) | {
        "architectures": [_ARCHITECTURES[config.kind]],
        **speculators.write_shared(config, _windows(config), config.guesses, architectures),
        _AUX_KEY: list(config.aux_boundaries),
        _NON_CAUSAL: not any(_causal(config)),
    }
    if isinstance(config, DSparkConfig):
        settings |= {
            "markov_rank": config.markov_rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": config.confidence_inputs is not None,
            "confidence_head_with_markov": config.confidence_inputs == "state_and_markov",
        }
    return settings


def _causal(config: DFlashConfig) -> list[bool]:
    return [config.is_causal(layer) for layer in range(len(config.windows))]


def _windows(config: DFlashConfig) -> tuple[int | None, ...]:
    """One that is measured from each row keeps its size, which is how vLLM will read it."""
    windows = speculators.windows(config)
    if not config.window_from_anchor:
        return windows
    return tuple(None if size is None else size - 1 for size in windows)


LAYOUT = DraftLayout(
    "speculators", lambda s: s.get("speculators_model_type") in list(_ARCHITECTURES), _read
)
