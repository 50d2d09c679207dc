"""The EAGLE authors' drafts, whose config calls them an ordinary model of a layer or two."""

from tgi_eagle.drafts.layouts import common
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source, has_architecture

_ARCHITECTURES = (
    *("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM", "MistralForCausalLM"),
    *("LlamaForCausalLMEagle", "EagleLlamaForCausalLM"),
    *("Eagle3Qwen3ForCausalLM", "Eagle3Qwen2_5vlForCausalLM", "Eagle3Qwen3vlForCausalLM"),  # vLLM's
)


def _is_eagle3(settings: Settings) -> bool:
    return "draft_vocab_size" in settings or "target_vocab_size" in settings


def _claims(settings: Settings) -> bool:
    is_shallow = settings.get("num_hidden_layers") in (1, 2)
    return has_architecture(settings, *_ARCHITECTURES) and (is_shallow or _is_eagle3(settings))


def _read(source: Source) -> Fields:
    is_eagle3 = _is_eagle3(source.settings) or any("hidden_norm" in n for n in source.tensors)
    read = common.read_eagle3 if is_eagle3 else common.read_eagle1
    return read(source, source.settings) | common.image_rows(source)


LAYOUT = DraftLayout("EAGLE", _claims, _read)
