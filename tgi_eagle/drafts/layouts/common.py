"""What the dialects spell alike: a Llama config, and nearly the same tensors.

Where they could disagree, the tensors outrank the config.
"""

from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError
from torch.nn import functional

from tgi_eagle.drafts.config import EMBEDDINGS, HEAD
from tgi_eagle.drafts.kinds.dspark import MARKOV_OUTPUT, MARKOV_TABLE
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.drafts.layouts.source import Fields, Settings, Source
from tgi_eagle.drafts.overrides import READINGS
from tgi_eagle.layers.weights import StoredTensor

AUX_KEY = "eagle_aux_hidden_state_layer_ids"
OUR_KEY = "tgi_eagle"  # our exports keep there what their layout has no words for
OUR_FIELDS = ("target_model_id", "target_fingerprint", "windows", *READINGS)
DEFAULT_ROPE_THETA = 10_000.0

_VOCABULARY_PADDING = 0.01  # sizes this close belong to one tokenizer
_BIASES = {
    "fc": "fc.bias",
    "qkv": "layers.0.self_attn.q_proj.bias",
    "output": "layers.0.self_attn.o_proj.bias",
    "mlp": "layers.0.mlp.up_proj.bias",
}


def read_eagle3(source: Source, layer: Settings) -> Fields:
    """`layer` is the part of the config that describes the decoder layer."""
    nested = source.settings.get("eagle_config") or {}
    flags = {
        name: source.settings.get(name) or nested.get(name)
        for name in ("fc_norm", "norm_before_fc", "norm_before_residual")
    }
    flags["fc_norm"] = flags["fc_norm"] or source.settings.get("use_aux_norm")
    return (
        read_layers(source, layer)
        | _aux_boundaries(source)
        | {name: bool(value) for name, value in flags.items()}
        | {"kind": "eagle3"}
    )


def read_eagle1(source: Source, layer: Settings) -> Fields:
    return read_layers(source, layer) | {
        "kind": "eagle1",
        "aux_boundaries": (len(source.target.layers),),
        "first_norm": "layers.0.input_layernorm.weight" in source.tensors,
        "final_norm": "norm.weight" in source.tensors,
    }


def image_rows(source: Source, mode: str = "placeholder") -> Fields:
    return source.assume("image_rows", mode, "that is what its trainer uses")


def our_fields(source: Source) -> Fields:
    fields = {k: v for k, v in (source.settings.get(OUR_KEY) or {}).items() if k in OUR_FIELDS}
    source.assumptions = [(name, text) for name, text in source.assumptions if name not in fields]
    return fields


def write_layer(config: TransformerConfig) -> Settings:
    """With the rotary settings in the spelling that transformers 4 and 5 both read."""
    return {
        **config.model_dump(include={"rope_theta", "rope_scaling"}),
        "model_type": "qwen3" if config.query_key_norms else "llama",
        "hidden_act": "silu",
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": len(config.windows),
        "num_attention_heads": config.num_attention_heads,
        "num_key_value_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "rms_norm_eps": config.rms_norm_eps,
        "attention_bias": "qkv" in config.biases,
        "mlp_bias": "mlp" in config.biases,
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": False,
    }


def write_aux_boundaries(config: EagleConfig) -> Settings:
    """vLLM reads the first key, as boundaries. SGLang reads the second, as layers' outputs."""
    outputs = [boundary - 1 for boundary in config.aux_boundaries]
    return {
        AUX_KEY: list(config.aux_boundaries),
        "eagle_config": {AUX_KEY: outputs, "use_aux_hidden_state": True},
    }


def read_layers(source: Source, layer: Settings) -> Fields:
    layer = {name: value for name, value in layer.items() if value is not None}
    if layer.get("hidden_act", "silu") != "silu":
        raise ValueError(f"hidden_act {layer['hidden_act']!r} is not supported")
    for name in ("hidden_size", "num_attention_heads", "vocab_size", "target_vocab_size"):
        if not isinstance(layer.get(name, 0), int | float):
            raise ValueError(f"{name} must be a number, not {layer[name]!r}")
    _rename(source)
    hidden, heads = layer["hidden_size"], layer["num_attention_heads"]
    fields = (
        source.target_fields()
        | _vocabulary(source, layer)
        | _rotary(source, layer)
        | {
            "target_hidden_size": source.settings.get("target_hidden_size") or hidden,
            "hidden_size": hidden,
            "intermediate_size": layer["intermediate_size"],
            "num_attention_heads": heads,
            "num_key_value_heads": layer.get("num_key_value_heads", heads),
            "head_dim": layer.get("head_dim", hidden // heads),
            "rms_norm_eps": layer.get("rms_norm_eps", 1e-6),
            "windows": _windows(layer),
            "biases": [group for group, name in _BIASES.items() if name in source.tensors],
            "query_key_norms": "layers.0.self_attn.q_norm.weight" in source.tensors,
            "logit_scale": source.settings.get("logit_scale") or 1.0,
            "scaled_embeddings": False,
        }
    )
    return fields | _lookback(source, layer, fields)


def _lookback(source: Source, layer: Settings, fields: Fields) -> Fields:
    """A draft guesses badly over distances that it never met in training.

    A context shorter than the target's is the trainer's own. Others were copied from the target.
    """
    if (given := layer.get("max_position_embeddings")) is None:
        return {}
    try:
        context = TypeAdapter(PositiveInt).validate_python(str(given))  # also 2048.0 and "2048"
    except ValidationError:
        return source.assume(
            "lookback", None, f"max_position_embeddings is {given!r:.40}, no length"
        )
    is_shorter = context < source.target.max_positions
    is_stretched = (fields.get("rope_scaling") or {}).get("rope_type") in ("yarn", "linear")
    if not is_shorter or is_stretched or all(fields["windows"]):
        return {}
    return source.assume("lookback", context, "max_position_embeddings says it learnt on no more")


def _rename(source: Source) -> None:
    source.rename(
        {
            r"model\.": "",
            r"midlayer\.(?=\d)": "layers.",
            r"midlayer\.": "layers.0.",
            **{f"aux_norm_{name}": f"fc_norm.{i}" for i, name in enumerate(("low", "mid", "high"))},
        }
    )
    source.drop(r"t2d|.*rotary_emb\.inv_freq|verifier_(norm|lm_head)\.weight")
    for layer in range(1, source.count(r"layers\.(\d+)\.")):
        if f"layers.{layer}.input_layernorm.weight" not in source.tensors:
            source.rename({rf"layers\.{layer}\.hidden_norm": f"layers.{layer}.input_layernorm"})


def layer_count(layer: Settings) -> int:
    count = layer.get("num_hidden_layers", 1)
    if not isinstance(count, int) or not 1 <= count <= 64:
        raise ValueError(f"num_hidden_layers must be an integer from 1 to 64, not {count!r}")
    return count


def _windows(layer: Settings) -> list[Any]:
    """Servers and trainers alike pass over a `sliding_window` that no layer type asks for."""
    count = layer_count(layer)
    kinds = layer.get("layer_types") or [None] * count
    return [
        layer["sliding_window"] if kinds[i] == "sliding_attention" else None for i in range(count)
    ]


def _vocabulary(source: Source, layer: Settings) -> Fields:
    ours, theirs = source.target.vocab_size, layer.get("target_vocab_size") or layer["vocab_size"]
    if abs(theirs - ours) > _VOCABULARY_PADDING * ours:
        return {"vocab_size": theirs}
    by_token = [EMBEDDINGS, MARKOV_TABLE]
    if "d2t" not in source.tensors and HEAD not in source.tensors:  # it borrows the whole head
        by_token.append(f"{MARKOV_OUTPUT}.weight")
    for name, table in source.tensors.items():
        if name.endswith(tuple(by_token)) and table.shape[0] == theirs != ours:
            source.tensors[name] = _with_rows(table, ours)
    sizes = (source.tensors[name].shape[0] for name in ("d2t", HEAD) if name in source.tensors)
    stated = source.settings.get("draft_vocab_size")
    return {"draft_vocab_size": next(sizes, ours if stated in (None, theirs) else stated)}


def _with_rows(table: StoredTensor, rows: int) -> StoredTensor:
    padding = (0, 0, 0, rows - table.shape[0])
    return StoredTensor(
        (rows, *table.shape[1:]), lambda part: functional.pad(table.read(()), padding)[part]
    )


def _rotary(source: Source, layer: Settings) -> Fields:
    rope = {**layer.get("rope_scaling", {}), **layer.get("rope_parameters", {})}
    if rope.pop("partial_rotary_factor", layer.get("partial_rotary_factor")) not in (1, None):
        raise ValueError("partial_rotary_factor is not supported")
    if rope.pop("rope_dim", None) not in (layer.get("head_dim"), None):
        raise ValueError("a rope_dim unlike head_dim is not supported")
    if "full_attention" in rope or "sliding_attention" in rope:
        raise ValueError("rope_parameters for each type of layer are not supported")
    fields = {
        "rope_theta": rope.pop("rope_theta", None) or layer.get("rope_theta"),
        "mrope_section": rope.pop("mrope_section", None),
        "mrope_interleaved": bool(rope.pop("mrope_interleaved", False)),
    }
    if fields["rope_theta"] is None:
        fields |= source.assume("rope_theta", DEFAULT_ROPE_THETA, "the config names none")
    kind = rope.pop("rope_type", None) or rope.get("type")
    rope.pop("type", None)
    if kind == "dynamic":
        fields |= source.assume("rope_scaling", None, "dynamic scaling would void cached keys")
    elif kind not in (None, "default", "mrope"):
        if kind == "yarn":
            context = layer.get("max_position_embeddings", 2048)
            rope.setdefault("original_max_position_embeddings", context)
        fields["rope_scaling"] = {"rope_type": kind, **rope}
    return fields


def _aux_boundaries(source: Source) -> Fields:
    settings, layers = source.settings, len(source.target.layers)
    usual, nested = [2, layers // 2, layers - 3], settings.get("eagle_config") or {}
    if ids := settings.get(AUX_KEY) or nested.get("layer_ids"):
        return {"aux_boundaries": ids}
    if not (ids := nested.get(AUX_KEY) or settings.get("aux_hidden_states_layer_ids")):
        return source.assume("aux_boundaries", usual, "the config lists no layers")
    if layers in ids or ids == usual:
        return source.assume("aux_boundaries", ids, "the listed layers look like boundaries")
    boundaries = [layer + 1 for layer in ids]
    return source.assume("aux_boundaries", boundaries, f"its trainer's {ids} are layers' outputs")
