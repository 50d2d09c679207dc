"""The settings of an EAGLE draft, and the tensors that follow from them."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator

from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.drafts.config import HEAD, Few, Shapes, linear_shapes, residual_head_shapes
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.inputs.prompt import Prompt, linear_layout
from tgi_eagle.layers.rotary import Rotary


class EagleConfig(TransformerConfig):
    kind: Literal["eagle3", "eagle1", "peagle"]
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
        if self.mrope_section and 2 * sum(self.mrope_section) != self.head_dim:
            raise ValueError("mrope_section must add up to half of head_dim")
        self._check_layers()
        if self.reads_final_state and self.aux_boundaries != (self.target_layers,):
            raise ValueError("aux_boundaries must be the last alone, for EAGLE-1")
        if self.hidden_size != self.target_hidden_size and (
            self.image_rows == "vision" or self.reads_final_state
        ):
            raise ValueError("EAGLE-1 and vision image_rows need the target's hidden_size")
        return self

    @property
    def reads_final_state(self) -> bool:
        return self.kind == "eagle1"

    def rotary(self) -> Rotary:
        return self._rotary(
            self.rope_theta, self.rope_scaling, self.mrope_section, self.mrope_interleaved
        )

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
            if layer == 0 and self.kind != "eagle1":
                shapes |= self._layer_shapes(0, ["input_layernorm", "hidden_norm"], 2 * hidden)
            else:
                input_norms = ["input_layernorm"] if layer or self.first_norm else []
                shapes |= self._layer_shapes(layer, input_norms, hidden)
        shapes |= residual_head_shapes(
            self.parallel_heads, self.parallel_head_layers, hidden, self.parallel_head_bias
        )
        return shapes if hidden == state else shapes | self._borrowable_shapes()

    def optional_shapes(self) -> Shapes:
        """The tensors that it may borrow."""
        head = (self.draft_vocab_size, self.hidden_size)
        return self._borrowable_shapes() | ({f"heads.{HEAD}": head} if self.parallel_heads else {})
