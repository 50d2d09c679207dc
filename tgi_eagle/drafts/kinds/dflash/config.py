"""The settings of a DFlash draft, and the tensors that follow from them."""

from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, model_validator

from tgi_eagle.drafts.config import Few, Shapes, linear_shapes
from tgi_eagle.drafts.kinds.transformer import TransformerConfig
from tgi_eagle.layers.rotary import Rotary


class DFlashConfig(TransformerConfig):
    kind: Literal["dflash", "dspark"]
    rope_theta: PositiveFloat
    rope_scaling: dict[str, Any] | None = None  # as in transformers

    block_size: Few  # the newest token, which is the anchor, and then masks
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool = False  # each row guesses the token after its place, not its own
    # Which layers hide a block's later rows from its earlier ones.
    causal_layers: Literal["none", "sliding", "all"] = "none"
    window_from_anchor: bool = False  # all rows of a block have the window of its anchor

    embedding_scale: PositiveFloat = 1.0  # of the raw rows, without the target's own factor
    logit_scale: PositiveFloat = 1.0
    logit_softcap: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        self._check_layers()
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(f"mask_token_id must be below the vocabulary's {self.vocab_size}")
        if not self.guesses:
            raise ValueError("block_size must be 2 or more, unless sample_from_anchor is set")
        windows = (window or self.lookback or self.block_size for window in self.windows)
        if min(windows) < self.block_size and not self.window_from_anchor:
            raise ValueError(f"a window must not be shorter than the block of {self.block_size}")
        return self

    @property
    def first_guess(self) -> int:
        """The row of a block that guesses the token after the anchor."""
        return 0 if self.sample_from_anchor else 1

    @property
    def guesses(self) -> int:
        return self.block_size - self.first_guess

    def is_causal(self, layer: int) -> bool:
        is_sliding = self.windows[layer] is not None
        return self.causal_layers == "all" or (self.causal_layers == "sliding" and is_sliding)

    def rotary(self) -> Rotary:
        """Of logical positions, also where the target has M-RoPE."""
        return self._rotary(self.rope_theta, self.rope_scaling)

    def tensor_shapes(self) -> Shapes:
        hidden, states = self.hidden_size, len(self.aux_boundaries) * self.target_hidden_size
        shapes = linear_shapes("fc", hidden, states, "fc" in self.biases)
        shapes |= {"hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
        for layer in range(len(self.windows)):
            shapes |= self._layer_shapes(layer, ["input_layernorm"], hidden)
        return shapes if hidden == self.target_hidden_size else shapes | self._borrowable_shapes()
