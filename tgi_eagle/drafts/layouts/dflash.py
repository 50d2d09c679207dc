"""What the dialects of DFlash and DSpark share: Qwen3 layers, and the heads of DSpark."""

from tgi_eagle.drafts.kinds.dspark import CONFIDENCE, MARKOV_TABLE
from tgi_eagle.drafts.layouts import common
from tgi_eagle.drafts.layouts.source import Fields, Settings, Source

_LAYER_TYPES = ("full_attention", "sliding_attention")


def read_backbone(source: Source, layer: Settings) -> Fields:
    """`layer` is the part of the config that describes the decoder layers."""
    count, kinds = common.layer_count(layer), layer.get("layer_types") or []
    if kinds and (len(kinds) != count or any(kind not in _LAYER_TYPES for kind in kinds)):
        raise ValueError(
            f"layer_types must be {' or '.join(_LAYER_TYPES)} for each of its {count} layers"
        )
    fields = common.read_layers(source, layer)
    del fields["scaled_embeddings"], fields["mrope_interleaved"]
    del fields["mrope_section"]  # copied from the target: every trainer counts tokens
    return fields | {"kind": "dflash", "query_key_norms": True}


def read_heads(source: Source, settings: Settings, hidden_size: int) -> Fields:
    """DSpark's. The tensors tell what the confidence head reads, which configs spell variously."""
    source.rename({r"logit_head\.": ""})
    table = source.tensors.get(MARKOV_TABLE)
    rank = table.shape[-1] if table else settings.get("markov_rank") or 0
    fields = {"kind": "dspark", "markov_rank": rank}
    if confidence := source.tensors.get(f"{CONFIDENCE}.weight"):
        is_wider = rank and confidence.shape[-1] != hidden_size
        fields["confidence_inputs"] = "state_and_markov" if is_wider else "state"
    return fields


def aux_boundaries(source: Source, boundaries: list[int], reason: str) -> Fields:
    if len(source.target.layers) in boundaries:
        reason += "; the last is taken before the final norm, as servers do"
    return source.assume("aux_boundaries", boundaries, reason)


def unscaled_embeddings(source: Source) -> Fields:
    if (factor := source.target.embedding_scale) in (None, 1):
        return {}
    return source.assume("embedding_scale", 1.0, f"trainers drop the target's factor of {factor:g}")


def layer_ids(settings: Settings, name: str) -> list[int]:
    ids = settings[name]
    if not isinstance(ids, list) or not ids or any(type(each) is not int for each in ids):
        raise ValueError(f"{name} must be a list of integers, not {ids!r:.40}")
    return ids


def flag(settings: Settings, *names: str) -> bool | None:
    """The first of them that is set."""
    for name in names:
        if isinstance(value := settings.get(name), bool):
            return value
        if value is not None:
            raise ValueError(f"{name} must be true or false, not {value!r:.40}")
    return None
