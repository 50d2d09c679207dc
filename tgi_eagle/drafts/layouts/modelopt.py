"""The EAGLE exports of NVIDIA's Model Optimizer, with or without parallel heads."""

from tgi_eagle.drafts.layouts import common, specforge
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Settings, Source, has_architecture


def _claims(settings: Settings) -> bool:
    nested = settings.get("eagle_config")
    is_theirs = isinstance(nested, dict) and "use_last_layernorm" in nested
    return is_theirs and has_architecture(settings, specforge.ARCHITECTURE, "LlamaForCausalLM")


def _read(source: Source) -> Fields:
    nested = source.settings["eagle_config"]
    if nested.get("use_mtp_layernorm"):
        raise ValueError("use_mtp_layernorm is not supported")
    source.rename(
        {
            r"parallel_draft_heads\.(medusa_heads\.)?": "heads.",
            r"(heads\.\d+)\.(medusa_layers\.)?(\d+)\.linear": r"\1.\3",
        }
    )
    heads = (nested.get("parallel_draft_step") or 1) - 1
    if heads and not source.count(r"heads\.(\d+)\."):
        raise ValueError("parallel drafting by mask tokens is not supported")
    read = common.read_eagle1 if nested.get("use_aux_hidden_state") is False else common.read_eagle3
    fields = read(source, source.settings)
    if scaling := fields.get("rope_scaling"):
        source.assume("rope_scaling", scaling, "its exporter adds that, though it trains without")
    return (
        fields
        | common.image_rows(
            source,
            "vision" if fields["target_hidden_size"] == fields["hidden_size"] else "placeholder",
        )
        | {
            "final_norm": bool(nested["use_last_layernorm"]),
            "scaled_embeddings": True,
            "mrope_section": None,
            "parallel_heads": heads,
            "parallel_head_layers": nested.get("parallel_draft_heads_num_layers") or 1,
            "parallel_head_bias": "heads.0.0.bias" in source.tensors,
        }
    )


LAYOUT = DraftLayout("ModelOpt", _claims, _read)
