"""DeepSeek's DeepSpec, whose drafts have the config of their Qwen3 target with fewer layers."""

from tgi_eagle.drafts.layouts import common, zlab
from tgi_eagle.drafts.layouts.source import DraftLayout, Fields, Source, has_architecture

_DSPARK = "Qwen3DSparkModel"  # also of its DFlash drafts, which have a `markov_rank` of 0


def _read(source: Source) -> Fields:
    settings = source.settings
    if has_architecture(settings, _DSPARK):
        return zlab.read(source, is_dspark=True)
    if settings["num_hidden_layers"] != 1:  # its later layers read the embeddings again
        raise ValueError("num_hidden_layers must be 1")
    source.settings = settings | {
        common.AUX_KEY: [layer + 1 for layer in settings["target_layer_ids"]]
    }
    return (
        common.read_eagle3(source, settings)
        | common.image_rows(source)
        | {
            "target_model_id": settings.get("target_model_name_or_path") or "",
            "target_layers": settings["num_target_layers"],
        }
    )


LAYOUT = DraftLayout("DeepSpec", lambda s: has_architecture(s, "Qwen3Eagle3Model", _DSPARK), _read)
