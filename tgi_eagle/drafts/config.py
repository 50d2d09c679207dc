"""The settings of an EAGLE-3 draft, as its config.json stores them."""

from typing import Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from tgi_eagle.core.cache import CacheShape
from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.shims.prompt import Prompt, linear_layout

FORMAT = "tgi-eagle-draft"
FORMAT_VERSION = 1

ImageRows = Literal["placeholder", "vision"]


def default_boundaries(layers: int) -> tuple[int, ...]:
    """EAGLE-3's usual taps. A very shallow target gets its first, middle and last boundaries."""
    if layers < 7:
        return (0, (layers + 1) // 2, layers)
    return (2, layers // 2, layers - 3)


class DraftConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    target_model_id: str
    target_layers: PositiveInt
    vocab_size: PositiveInt  # the target's
    draft_vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=2)
    rms_norm_eps: PositiveFloat
    rope_theta: PositiveFloat
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None
    aux_boundaries: tuple[NonNegativeInt, ...] = Field(min_length=1)
    image_rows: ImageRows  # what the draft reads where the prompt has an image
    fc_norm: bool  # each aux state is normed before `fc`
    norm_output: bool  # the next step gets the normed output

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.mrope_section and 2 * sum(self.mrope_section) != self.head_dim:
            raise ValueError("mrope_section must add up to half of head_dim")
        if max(self.aux_boundaries) > self.target_layers:
            raise ValueError("aux_boundaries must not exceed target_layers")
        return self

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(1, self.num_key_value_heads, self.head_dim)

    def rotary_layout(self, prompt: Prompt) -> RotaryLayout:
        """An M-RoPE draft takes the target's positions. Any other counts tokens, with no delta."""
        return prompt.rotary if self.mrope_section else linear_layout

    def misfit(self, target: DecoderSpec) -> str | None:
        """The first field that rules out this target, in words."""
        for name, ours, theirs in (
            ("hidden_size", self.hidden_size, target.hidden_size),
            ("vocab_size", self.vocab_size, target.vocab_size),
            ("target_layers", self.target_layers, len(target.layers)),
        ):
            if ours != theirs:
                return f"{name} is {ours}, but the target has {theirs}"
        return None

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The trained tensors. `d2t` and an optional `lm_head.weight` come on top."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        taps = len(self.aux_boundaries)
        shapes: dict[str, tuple[int, ...]] = {
            **{f"fc_norm.{tap}": (hidden,) for tap in range(taps if self.fc_norm else 0)},
            "fc": (hidden, taps * hidden),
            "layers.0.input_layernorm": (hidden,),
            "layers.0.hidden_norm": (hidden,),
            "layers.0.self_attn.q_proj": (queries, 2 * hidden),
            "layers.0.self_attn.k_proj": (keys, 2 * hidden),
            "layers.0.self_attn.v_proj": (keys, 2 * hidden),
            "layers.0.self_attn.o_proj": (hidden, queries),
            "layers.0.post_attention_layernorm": (hidden,),
            "layers.0.mlp.gate_proj": (inner, hidden),
            "layers.0.mlp.up_proj": (inner, hidden),
            "layers.0.mlp.down_proj": (hidden, inner),
            "norm": (hidden,),
        }
        return {f"{name}.weight": shape for name, shape in shapes.items()}
