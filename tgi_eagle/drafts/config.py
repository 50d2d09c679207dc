"""The settings of each kind of draft, as our config.json stores them."""

from typing import TYPE_CHECKING, Annotated, Literal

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

    def _linear(self, name: str, outputs: int, inputs: int, bias: bool) -> Shapes:
        return {f"{name}.weight": (outputs, inputs)} | (
            {f"{name}.bias": (outputs,)} if bias else {}
        )

    def _residual_heads(self, heads: int, layers: int, width: int, bias: bool) -> Shapes:
        names = (f"heads.{head}.{layer}" for head in range(heads) for layer in range(layers))
        return {k: v for name in names for k, v in self._linear(name, width, width, bias).items()}


class MedusaConfig(DraftConfig):
    kind: Literal["medusa"]
    heads: Few
    head_layers: Few

    def tensor_shapes(self) -> Shapes:
        return self._residual_heads(self.heads, self.head_layers, self.target_hidden_size, True)

    def optional_shapes(self) -> Shapes:
        names = [HEAD, *(f"heads.{head}.{HEAD}" for head in range(self.heads))]
        return dict.fromkeys(names, (self.draft_vocab_size, self.target_hidden_size))


class MlpConfig(DraftConfig):
    kind: Literal["mlp"]
    stages: Few
    inner_size: PositiveInt
    tied: bool  # the stages share their weights, but for the first one's projection
    scale_input: bool

    def tensor_shapes(self) -> Shapes:
        inner = self.inner_size
        shapes: Shapes = {"proj.0.weight": (inner, self.target_hidden_size)}
        for stage in range(1, min(2, self.stages) if self.tied else self.stages):
            shapes[f"proj.{stage}.weight"] = (inner, inner)
        for stage in range(1 if self.tied else self.stages):
            shapes[f"emb.{stage}.weight"] = (self.vocab_size, inner)
            shapes[f"head.{stage}.weight"] = (self.draft_vocab_size, inner)
            shapes[f"ln.{stage}.weight"] = shapes[f"ln.{stage}.bias"] = (inner,)
        return shapes

    def optional_shapes(self) -> Shapes:
        return {}


if TYPE_CHECKING:
    from tgi_eagle.drafts.kinds.eagle.config import EagleConfig as EagleConfig
else:

    def __getattr__(name):
        if name != "EagleConfig":
            raise AttributeError(name)
        from tgi_eagle.drafts.kinds.eagle.config import EagleConfig

        return EagleConfig
