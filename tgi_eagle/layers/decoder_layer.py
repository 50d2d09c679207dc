"""One decoder layer, or this rank's slice of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from tgi_eagle.backends.base import (
    Attention,
    AttentionSpec,
    Backend,
    BlockParts,
    Linear,
    Norm,
    Projection,
    Rotation,
)
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.layers.lora import Adapter, LoraLinear, WeightShard
from tgi_eagle.layers.partition import TpPartition, channels
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights

_ALL = slice(None)


@dataclass(frozen=True)
class LayerLoader:
    """What a rank builds its slice of the decoder from."""

    spec: DecoderSpec
    weights: Weights
    backend: Backend
    group: ProcessGroup
    adapters: Sequence[Adapter] = ()

    @property
    def partition(self) -> TpPartition:
        return TpPartition.of(self.spec, self.group.rank, self.group.size)

    def norm(self, name: str, width: int) -> Norm:
        weight = self.weights.get(f"{name}.weight", width).float() + self.spec.norm_offset
        return Norm(weight.to(self.backend.device), self.spec.norm_eps)

    def column_parallel(self, name: str, outputs: int, own: slice, bias: bool) -> WeightShard:
        weight = self.weights.get(f"{name}.weight", outputs, self.spec.hidden_size, part=(own,))
        offsets = self.weights.get(f"{name}.bias", outputs, part=(own,)) if bias else None
        return WeightShard(name, (own, _ALL), Projection(weight, offsets))

    def row_parallel(self, name: str, inputs: int, own: slice, bias: bool) -> WeightShard:
        """The ranks' results are added up, so only the first has the bias."""
        outputs = self.spec.hidden_size
        weight = self.weights.get(f"{name}.weight", outputs, inputs, part=(_ALL, own))
        offsets = (
            self.weights.get(f"{name}.bias", outputs) if bias and not self.group.rank else None
        )
        return WeightShard(name, (_ALL, own), Projection(weight, offsets))

    def dense(self, *shards: WeightShard, gated: bool = False) -> LoraLinear:
        def prepare(parts: list[Projection]) -> Linear:
            if gated:
                return self.backend.gated_linear(parts[0], parts[1], self.spec.activation)
            return self.backend.linear(Projection.stacked(parts))

        return LoraLinear(shards, self.adapters, self.backend, prepare)


class DecoderLayer:
    def __init__(self, loader: LayerLoader, index: int) -> None:
        spec, own, name = loader.spec, loader.partition, f"model.layers.{index}"

        def norm(part: str, width: int = spec.hidden_size) -> Norm:
            return loader.norm(f"{name}.{part}", width)

        self.rotary = spec.layers[index].rotary
        self._index = index
        self._backend, self._group = loader.backend, loader.group
        self._attention_spec = AttentionSpec(
            len(own.heads),
            len(own.kv_heads),
            spec.head_dim,
            spec.attention_scale,
            window=spec.layers[index].window,
            query_norm=norm("self_attn.q_norm", spec.head_dim) if spec.query_key_norms else None,
            key_norm=norm("self_attn.k_norm", spec.head_dim) if spec.query_key_norms else None,
        )
        queries = (spec.heads * spec.head_dim, channels(own.heads, spec.head_dim))
        keys = (spec.kv_heads * spec.head_dim, channels(own.kv_heads, spec.head_dim))
        inner = (spec.intermediate_size, channels(own.inner))
        dense, outputs, inputs = loader.dense, loader.column_parallel, loader.row_parallel
        self._qkv = dense(
            *(
                outputs(f"{name}.self_attn.{part}_proj", *size, spec.qkv_bias)
                for part, size in (("q", queries), ("k", keys), ("v", keys))
            )
        )
        self._output = dense(inputs(f"{name}.self_attn.o_proj", *queries, spec.output_bias))
        self._gate_up = dense(
            *(outputs(f"{name}.mlp.{part}_proj", *inner, spec.mlp_bias) for part in ("gate", "up")),
            gated=True,
        )
        self._down = dense(inputs(f"{name}.mlp.down_proj", *inner, spec.mlp_bias))

        self._attention_norm = norm("input_layernorm")
        self._attention_output_norm: Norm | None = None
        self._mlp_output_norm: Norm | None = None
        if spec.sublayer_output_norms:
            self._attention_output_norm = norm("post_attention_layernorm")
            self._mlp_norm = norm("pre_feedforward_layernorm")
            self._mlp_output_norm = norm("post_feedforward_layernorm")
        else:
            self._mlp_norm = norm("post_attention_layernorm")

    @property
    def parts(self) -> BlockParts:
        """All that there is to it, on one rank and without adapters."""
        return BlockParts(
            *(self._attention_norm, self._qkv.linear, self._attention_spec, self._output.linear),
            *(self._attention_output_norm, self._mlp_norm, self._gate_up.linear, self._down.linear),
            self._mlp_output_norm,
        )

    def __call__(
        self, hidden: Tensor, attention: Attention, rotation: Rotation, adapters: Tensor | None
    ) -> Tensor:
        """Advances the residual stream `[rows, hidden_size]`, leaving its input untouched."""
        qkv = self._qkv(hidden, adapters, self._attention_norm)
        attended = attention(qkv, self._index, self._attention_spec, rotation)
        hidden = self._add(hidden, self._output, attended, adapters, self._attention_output_norm)
        gated = self._gate_up(hidden, adapters, self._mlp_norm)
        return self._add(hidden, self._down, gated, adapters, self._mlp_output_norm)

    def _add(
        self,
        hidden: Tensor,
        layer: LoraLinear,
        rows: Tensor,
        adapters: Tensor | None,
        norm: Norm | None,
    ) -> Tensor:
        if norm is None and self._group.size == 1:
            return layer(rows, adapters, None, hidden)
        result = layer(rows, adapters)
        if self._backend.batch_invariant:  # an all-reduce adds in an order that depends on the row
            result = reduce(torch.add, self._group.all_gather(result))
        else:
            result = self._group.all_reduce(result)
        return hidden + result if norm is None else self._backend.rms_norm(result, norm, hidden)
