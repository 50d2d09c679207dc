"""The base class of a draft's settings, as our config.json stores them."""

from typing import Annotated

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
)

from tgi_eagle.layers.spec import DecoderSpec

FORMAT = "tgi-eagle-draft"
FORMAT_VERSION = 1

HEAD = "lm_head.weight"
EMBEDDINGS = "embed_tokens.weight"

Shapes = dict[str, tuple[int, ...]]
Few = Annotated[int, Field(ge=1, le=64)]


class DraftConfig(BaseModel):
    """The order of the fields is part of the hash that names a warm start's checkpoint."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    target_model_id: str  # empty if the files do not say
    target_fingerprint: str | None = None
    target_layers: PositiveInt
    target_hidden_size: PositiveInt
    vocab_size: PositiveInt  # the target's
    draft_vocab_size: PositiveInt
    kind: str

    @property
    def reads_final_state(self) -> bool:
        """Whether its input is the target's last state, after the final norm."""
        return True

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return (self.target_layers,)

    def tensor_shapes(self) -> Shapes:
        """The tensors that it must have."""
        return {}

    def optional_shapes(self) -> Shapes:
        """The tensors that it may borrow from the target."""
        return {}

    def misfit(self, target: DecoderSpec) -> str | None:
        """The first field that rules out this target, in words."""
        for name, theirs in (
            ("target_hidden_size", target.hidden_size),
            ("vocab_size", target.vocab_size),
            ("target_layers", len(target.layers)),
        ):
            if getattr(self, name) != theirs:
                return f"{name} is {getattr(self, name)}, but the target has {theirs}"
        return None


def linear_shapes(name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (outputs, inputs)}
    if bias:
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def residual_head_shapes(heads: int, layers: int, width: int, bias: bool) -> Shapes:
    """Of Medusa's heads, which EAGLE's parallel heads share."""
    shapes: Shapes = {}
    for head in range(heads):
        for layer in range(layers):
            shapes |= linear_shapes(f"heads.{head}.{layer}", width, width, bias)
    return shapes
