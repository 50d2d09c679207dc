"""Medusa heads: in a file of their own, as TGI reads them, or inside a model, from ModelOpt."""

from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Source


def _read(source: Source) -> Fields:
    settings = source.settings
    if "medusa" in settings:
        layers = settings["medusa"]["num_medusa_layers"]
        source.drop(r"(?!medusa_heads\.).*")  # the rest is the target itself
    else:
        layers = settings["medusa_num_layers"]
    source.rename(
        {
            r"(medusa_heads?\.)?(\d+)\.(medusa_layers\.)?": r"heads.\2.",
            r"(heads\.\d+\.\d+)\.linear": r"\1",
            rf"(heads\.\d+)\.{int(layers)}\.": r"\1.lm_head.",
        }
    )
    # Some published configs count fewer heads than their file holds.
    stated = settings.get("medusa_num_heads") or settings["medusa"]["num_medusa_heads"]
    return source.target_fields(settings.get("base_model_name_or_path")) | {
        "kind": "medusa",
        "heads": max(stated, source.count(r"heads\.(\d+)\.")),
        "head_layers": layers,
    }


LAYOUT = DraftLayout("Medusa", lambda s: "medusa_num_heads" in s or "medusa" in s, _read)
