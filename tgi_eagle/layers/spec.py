"""The description of a decoder, which a shim derives from its family's config."""

from dataclasses import dataclass

from tgi_eagle.backends.base import Activation
from tgi_eagle.layers.rotary import Rotary


@dataclass(frozen=True)
class LayerSpec:
    rotary: Rotary
    window: int | None = None


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    activation: Activation
    attention_scale: float
    tied_head: bool
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    norm_offset: float = 0.0  # added to every stored norm weight
    query_key_norms: bool = False
    sublayer_output_norms: bool = False
    embedding_scale: float | None = None
    logit_softcap: float | None = None
    # DeepStack: after each of this many first layers, an image's rows get one more vector added.
    deepstack_layers: int = 0

    @property
    def layer_parameters(self) -> int:
        """Of one layer's matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.hidden_size * (attention + 3 * self.intermediate_size)
