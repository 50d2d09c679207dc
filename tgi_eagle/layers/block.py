"""One decoder layer."""

from torch import Tensor

from tgi_eagle.backends.base import Attention, AttentionSpec, Backend, Linear, Norm, Rotation
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights, stacked


def load_norm(weights: Weights, name: str, width: int, spec: DecoderSpec) -> Norm:
    return Norm(weights.get(f"{name}.weight", width).float() + spec.norm_offset, spec.norm_eps)


class Block:
    def __init__(self, spec: DecoderSpec, index: int, weights: Weights, backend: Backend) -> None:
        prefix = f"model.layers.{index}"
        hidden, inner = spec.hidden_size, spec.intermediate_size
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def norm(name: str, width: int = hidden) -> Norm:
            return load_norm(weights, f"{prefix}.{name}", width, spec)

        self.rotary = spec.layers[index].rotary
        self._index = index
        self._backend = backend
        self._attention_spec = AttentionSpec(
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            spec.attention_scale,
            window=spec.layers[index].window,
            query_norm=norm("self_attn.q_norm", spec.head_dim) if spec.query_key_norms else None,
            key_norm=norm("self_attn.k_norm", spec.head_dim) if spec.query_key_norms else None,
        )
        qkv = [
            weights.projection(f"{prefix}.self_attn.{name}_proj", outputs, hidden, spec.qkv_bias)
            for name, outputs in (("q", queries), ("k", keys), ("v", keys))
        ]
        self._qkv = backend.linear(stacked(qkv))
        self._output = backend.linear(
            weights.projection(f"{prefix}.self_attn.o_proj", hidden, queries, spec.output_bias)
        )
        self._gate_up = backend.gated_linear(
            weights.projection(f"{prefix}.mlp.gate_proj", inner, hidden, spec.mlp_bias),
            weights.projection(f"{prefix}.mlp.up_proj", inner, hidden, spec.mlp_bias),
            spec.activation,
        )
        self._down = backend.linear(
            weights.projection(f"{prefix}.mlp.down_proj", hidden, inner, spec.mlp_bias)
        )

        self._attention_norm = norm("input_layernorm")
        self._attention_output_norm: Norm | None = None
        self._mlp_output_norm: Norm | None = None
        if spec.sublayer_output_norms:
            self._attention_output_norm = norm("post_attention_layernorm")
            self._mlp_norm = norm("pre_feedforward_layernorm")
            self._mlp_output_norm = norm("post_feedforward_layernorm")
        else:
            self._mlp_norm = norm("post_attention_layernorm")

    def __call__(self, hidden: Tensor, attention: Attention, rotation: Rotation) -> Tensor:
        """Advances the residual stream `[rows, hidden_size]`, leaving its input untouched."""
        qkv = self._qkv(hidden, self._attention_norm)
        attended = attention(qkv, self._index, self._attention_spec, rotation)
        hidden = self._add(hidden, self._output, attended, self._attention_output_norm)
        gated = self._gate_up(hidden, self._mlp_norm)
        return self._add(hidden, self._down, gated, self._mlp_output_norm)

    def _add(self, hidden: Tensor, layer: Linear, rows: Tensor, output_norm: Norm | None) -> Tensor:
        if output_norm is None:
            return layer(rows, None, hidden)
        return self._backend.rms_norm(layer(rows), output_norm, hidden)
