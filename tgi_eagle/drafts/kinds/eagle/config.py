"""The settings of an EAGLE draft, and the tensors that follow from them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from transformers import LlamaConfig

from tgi_eagle.core.errors import one_line
from tgi_eagle.core.kv_cache import KVCacheShape
from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.drafts.config import (
    EMBEDDINGS,
    HEAD,
    DraftConfig,
    Few,
    Shapes,
    linear_shapes,
    residual_head_shapes,
)
from tgi_eagle.inputs.prompt import Prompt, linear_layout
from tgi_eagle.layers.rotary import Rotary
from tgi_eagle.shims.llama import read_rotary

Window = Annotated[int, Field(ge=1, le=2**30, strict=True)]  # tokens


class EagleConfig(DraftConfig):
    kind: Literal["eagle3", "eagle1"]
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=2)
    rms_norm_eps: PositiveFloat
    windows: tuple[Window | None, ...] = Field((None,), min_length=1)  # one for each layer
    lookback: Window | None = None  # a window for the other layers
    biases: tuple[Literal["fc", "qkv", "output", "mlp"], ...] = ()
    query_key_norms: bool = False

    aux_boundaries: tuple[NonNegativeInt, ...] = Field(min_length=1)
    image_rows: Literal["placeholder", "vision", "blank"] = "placeholder"
    scaled_embeddings: bool = True  # borrowed ones keep the target's own factor, such as Gemma3's

    rope_theta: PositiveFloat
    rope_scaling: dict[str, Any] | None = None  # as in transformers
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    mrope_interleaved: bool = False
    mrope_shifted: bool = False  # a row takes the position of its token, not of its aux states

    fc_norm: bool = False  # each aux state is normed before `fc`
    norm_before_fc: bool = False  # they are normed together
    first_norm: bool = True  # EAGLE-1 has no norm before its first attention
    extra_input_norm: bool = False  # the state passes `input_layernorm`, then `hidden_norm`
    norm_before_residual: bool = False
    final_norm: bool = True
    norm_output: bool = False  # the next pass gets the normed output
    logit_scale: PositiveFloat = 1.0

    parallel_heads: int = Field(0, ge=0, le=64)
    parallel_head_layers: Few = 1
    parallel_head_bias: bool = True
    passes_before_heads: Few = 2

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.mrope_section and 2 * sum(self.mrope_section) != self.head_dim:
            raise ValueError("mrope_section must add up to half of head_dim")
        if max(self.aux_boundaries) > self.target_layers:
            raise ValueError(f"aux_boundaries must not exceed the {self.target_layers} layers")
        if self.reads_final_state and self.aux_boundaries != (self.target_layers,):
            raise ValueError("aux_boundaries must be the last alone, for EAGLE-1")
        if self.hidden_size != self.target_hidden_size and (
            self.image_rows == "vision" or self.reads_final_state
        ):
            raise ValueError("EAGLE-1 and vision image_rows need the target's hidden_size")
        try:
            self.rotary()
        except Exception as error:  # transformers' validators have no common base class
            raise ValueError(f"rope_scaling: {one_line(error)}") from error
        return self

    @property
    def reads_final_state(self) -> bool:
        return self.kind == "eagle1"

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return self.aux_boundaries

    @property
    def cache_shape(self) -> KVCacheShape:
        return KVCacheShape(len(self.windows), self.num_key_value_heads, self.head_dim)

    def rotary(self) -> Rotary:
        rope = {"rope_type": "default", **(self.rope_scaling or {}), "rope_theta": self.rope_theta}
        head = LlamaConfig(hidden_size=self.head_dim, num_attention_heads=1, rope_parameters=rope)
        return read_rotary(head, None, self.mrope_section, self.mrope_interleaved)

    def rotary_layout(self, prompt: Prompt) -> RotaryLayout:
        """By the logical position of a row's token. Without M-RoPE, there is no rope delta."""
        if self.mrope_section and self.mrope_shifted:
            return prompt.rotary
        layout = prompt.rotary if self.mrope_section else linear_layout
        return lambda position: layout(position - 1)

    def tensor_shapes(self) -> Shapes:
        """The tensors that it must have."""
        hidden, state = self.hidden_size, self.target_hidden_size
        aux_layers = len(self.aux_boundaries)
        norms = {f"fc_norm.{i}": state for i in range(aux_layers if self.fc_norm else 0)}
        norms |= {"input_norm": aux_layers * state} if self.norm_before_fc else {}
        norms |= {"norm": hidden} if self.final_norm else {}
        fc_inputs = 2 * hidden if self.kind == "eagle1" else aux_layers * state
        shapes = linear_shapes("fc", hidden, fc_inputs, "fc" in self.biases)
        shapes |= {f"{name}.weight": (width,) for name, width in norms.items()}
        for layer in range(len(self.windows)):
            shapes |= {f"layers.{layer}.{k}": v for k, v in self._layer_shapes(layer).items()}
        shapes |= residual_head_shapes(
            self.parallel_heads, self.parallel_head_layers, hidden, self.parallel_head_bias
        )
        return shapes if hidden == state else shapes | self._borrowable_shapes()

    def optional_shapes(self) -> Shapes:
        """The tensors that it may borrow."""
        head = (self.draft_vocab_size, self.hidden_size)
        return self._borrowable_shapes() | ({f"heads.{HEAD}": head} if self.parallel_heads else {})

    def _borrowable_shapes(self) -> Shapes:
        width = self.hidden_size
        return {HEAD: (self.draft_vocab_size, width), EMBEDDINGS: (self.vocab_size, width)}

    def _layer_shapes(self, layer: int) -> Shapes:
        hidden, inner, biases = self.hidden_size, self.intermediate_size, self.biases
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        reads_both = layer == 0 and self.kind == "eagle3"
        norms = {"post_attention_layernorm": hidden}
        norms |= {"input_layernorm": hidden} if layer or reads_both or self.first_norm else {}
        norms |= {"hidden_norm": hidden} if reads_both else {}
        norms |= {f"self_attn.{n}_norm": self.head_dim for n in "qk" if self.query_key_norms}
        shapes: Shapes = {f"{name}.weight": (width,) for name, width in norms.items()}
        inputs = 2 * hidden if reads_both else hidden
        for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
            shapes |= linear_shapes(f"self_attn.{name}_proj", outputs, inputs, "qkv" in biases)
        shapes |= linear_shapes("self_attn.o_proj", hidden, queries, "output" in biases)
        for name in ("gate", "up"):
            shapes |= linear_shapes(f"mlp.{name}_proj", inner, hidden, "mlp" in biases)
        return shapes | linear_shapes("mlp.down_proj", hidden, inner, "mlp" in biases)
