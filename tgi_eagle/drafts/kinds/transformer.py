"""What the drafts that are Llama or Qwen3 layers share: their settings, tensors and loading."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from transformers import LlamaConfig

from tgi_eagle.backends.base import AttentionSpec, Norm
from tgi_eagle.core.errors import one_line
from tgi_eagle.core.kv_cache import KVCacheShape
from tgi_eagle.drafts.config import EMBEDDINGS, HEAD, DraftConfig, Shapes, linear_shapes
from tgi_eagle.drafts.loader import DraftLoader
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.decoder_layer import DecoderLayer
from tgi_eagle.layers.lora import LoraLinear
from tgi_eagle.layers.rotary import Rotary
from tgi_eagle.shims.llama import read_rotary

Window = Annotated[int, Field(ge=1, le=2**30, strict=True)]  # tokens
# From a layer's number and its queries, keys and values to what its query rows attend to.
Attend = Callable[[int, Tensor], Tensor]


class TransformerConfig(DraftConfig):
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

    @property
    def reads_final_state(self) -> bool:
        return False

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        return self.aux_boundaries

    @property
    def cache_shape(self) -> KVCacheShape:
        return KVCacheShape(len(self.windows), self.num_key_value_heads, self.head_dim)

    def rotary(self) -> Rotary:
        raise NotImplementedError

    def optional_shapes(self) -> Shapes:
        return self._borrowable_shapes()

    def _check_layers(self) -> None:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if max(self.aux_boundaries) > self.target_layers:
            raise ValueError(f"aux_boundaries must not exceed the {self.target_layers} layers")
        try:
            self.rotary()
        except Exception as error:  # transformers' validators have no common base class
            raise ValueError(f"rope_scaling: {one_line(error)}") from error

    def _rotary(
        self,
        theta: float,
        scaling: dict[str, Any] | None,
        sections: tuple[int, int, int] | None = None,
        interleaved: bool = False,
    ) -> Rotary:
        rope = {"rope_type": "default", **(scaling or {}), "rope_theta": theta}
        head = LlamaConfig(hidden_size=self.head_dim, num_attention_heads=1, rope_parameters=rope)
        return read_rotary(head, None, sections, interleaved)

    def _borrowable_shapes(self) -> Shapes:
        width = self.hidden_size
        return {HEAD: (self.draft_vocab_size, width), EMBEDDINGS: (self.vocab_size, width)}

    def _layer_shapes(self, layer: int, input_norms: list[str], inputs: int) -> Shapes:
        """`inputs` is the width that its attention reads."""
        hidden, inner, biases = self.hidden_size, self.intermediate_size, self.biases
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        norms = dict.fromkeys(["post_attention_layernorm", *input_norms], hidden)
        norms |= {f"self_attn.{n}_norm": self.head_dim for n in "qk" if self.query_key_norms}
        shapes: Shapes = {f"{name}.weight": (width,) for name, width in norms.items()}
        for name, outputs in (("q", queries), ("k", keys), ("v", keys)):
            shapes |= linear_shapes(f"self_attn.{name}_proj", outputs, inputs, "qkv" in biases)
        shapes |= linear_shapes("self_attn.o_proj", hidden, queries, "output" in biases)
        for name in ("gate", "up"):
            shapes |= linear_shapes(f"mlp.{name}_proj", inner, hidden, "mlp" in biases)
        shapes |= linear_shapes("mlp.down_proj", hidden, inner, "mlp" in biases)
        return {f"layers.{layer}.{name}": shape for name, shape in shapes.items()}


def load_layer(
    loader: DraftLoader, config: TransformerConfig, index: int, input_norm: Norm | None
) -> DecoderLayer:
    name, backend = f"layers.{index}", loader.backend
    attention, mlp = f"{name}.self_attn", f"{name}.mlp"
    qkv = loader.linear(f"{attention}.q_proj", f"{attention}.k_proj", f"{attention}.v_proj")
    gate_up = loader.gated_linear(f"{mlp}.gate_proj", f"{mlp}.up_proj", "silu")
    return DecoderLayer(
        backend=backend,
        input_norm=input_norm,
        qkv=LoraLinear(backend, qkv),
        attention=AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            scale=config.head_dim**-0.5,
            window=config.windows[index] or config.lookback,
            query_norm=loader.norm(f"{attention}.q_norm"),
            key_norm=loader.norm(f"{attention}.k_norm"),
        ),
        output=LoraLinear(backend, loader.linear(f"{attention}.o_proj")),
        mlp_norm=loader.norm(f"{name}.post_attention_layernorm"),
        gate_up=LoraLinear(backend, gate_up),
        down=LoraLinear(backend, loader.linear(f"{mlp}.down_proj")),
    )


class Embeddings:
    """The draft's own if it has them, or else the target's, with its factor if `scaled`."""

    def __init__(self, loader: DraftLoader, target: Decoder, scaled: bool) -> None:
        own = loader.tensors.get(EMBEDDINGS)
        self._own = None if own is None else own.to(loader.backend.device)
        self._backend, self._target, self._scaled = loader.backend, target, scaled

    def __call__(self, tokens: Tensor) -> Tensor:
        """`[rows]` to `[rows, hidden_size]`."""
        if self._own is not None:
            return self._backend.embed(self._own, tokens)
        embeddings = self._target.embed(tokens, self._scaled)
        dtype = self._backend.dtype  # a trainer's is finer than its target's
        return embeddings if self._target.backend.dtype is dtype else embeddings.to(dtype)
