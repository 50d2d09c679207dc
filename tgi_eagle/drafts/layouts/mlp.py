"""The MLP speculator, as TGI reads it."""

from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Source


def _read(source: Source) -> Fields:
    settings = source.settings
    source.rename({r"speculator\.": ""})
    if tied := bool(settings.get("tie_weights")):
        source.drop(r"((emb|head|ln)\.[1-9]|proj\.[2-9])\.(weight|bias)")  # copies
    return source.target_fields(settings.get("base_model_name_or_path")) | {
        "kind": "mlp",
        "stages": settings["n_predict"],
        "inner_size": settings.get("inner_dim") or source.target.hidden_size,
        "tied": tied,
        "scale_input": bool(settings.get("scale_input")),
    }


LAYOUT = DraftLayout("MLP speculator", lambda s: s.get("model_type") == "mlp_speculator", _read)
