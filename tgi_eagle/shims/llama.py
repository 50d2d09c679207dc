"""Llama, whose decoder the other families vary."""

from collections.abc import Sequence
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tgi_eagle.backends.base import Activation
from tgi_eagle.core.errors import SetupError
from tgi_eagle.layers.rotary import Rotary, plain_frequencies
from tgi_eagle.layers.spec import DecoderSpec, LayerSpec
from tgi_eagle.shims.base import Shim

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
# The other kinds change their frequencies as a sequence grows, which would void cached keys.
_FIXED_ROPE_SCALINGS = ("linear", "llama3", "yarn")


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def read_rotary(
    config: Any,
    layer_type: str | None = None,
    sections: Sequence[int] | None = None,
    interleaved: bool = False,
) -> Rotary:
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if parameters.get("partial_rotary_factor", 1) != 1:
        raise SetupError("partial_rotary_factor is not supported")
    if sections is not None and (len(sections), 2 * sum(sections)) != (3, head_dim(config)):
        raise SetupError("mrope_section must be three numbers that add up to half of head_dim")
    if kind == "default":
        frequencies, scale = plain_frequencies(parameters["rope_theta"], head_dim(config)), 1.0
    elif kind in _FIXED_ROPE_SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    else:
        raise SetupError(f"rope_type {kind!r} is not supported")
    return Rotary(frequencies, sections, scale, interleaved)


def read_layers(config: Any, rotary: Rotary) -> list[LayerSpec]:
    """For a config whose `layer_types` say which layers have its `sliding_window`."""
    kinds = {"full_attention": LayerSpec(rotary)}
    if config.sliding_window is not None:
        kinds["sliding_attention"] = LayerSpec(rotary, config.sliding_window)
    if unknown := set(config.layer_types) - kinds.keys():
        raise SetupError(f"layer_types: {min(unknown)!r} is not supported, or lacks its settings")
    return [kinds[kind] for kind in config.layer_types]


def common_spec(config: Any, layers: list[LayerSpec], activation: str) -> DecoderSpec:
    """The settings that all families spell alike."""
    if activation not in _ACTIVATIONS:
        raise SetupError(f"the activation {activation!r} is not supported")
    if config.num_attention_heads % config.num_key_value_heads:
        raise SetupError("num_attention_heads must be a multiple of num_key_value_heads")
    return DecoderSpec(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim(config),
        layers=tuple(layers),
        max_positions=_context(config),
        norm_eps=config.rms_norm_eps,
        activation=_ACTIVATIONS[activation],
        attention_scale=head_dim(config) ** -0.5,
        tied_head=getattr(config, "tie_word_embeddings", False),
        qkv_bias=getattr(config, "attention_bias", False),
        output_bias=getattr(config, "attention_bias", False),
        mlp_bias=getattr(config, "mlp_bias", False),
    )


def _context(config: Any) -> int:
    """Qwen's model cards have users add YaRN, and leave `max_position_embeddings` as it was."""
    rope, context = config.rope_parameters, config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        context = max(context, rope["factor"] * rope["original_max_position_embeddings"])
    return int(context)


def decoder_spec(config: Any) -> DecoderSpec:
    layers = [LayerSpec(read_rotary(config))] * config.num_hidden_layers
    return common_spec(config, layers, config.hidden_act)


SHIM = Shim(decoder_spec, renames={})
