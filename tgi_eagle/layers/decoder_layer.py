"""The decoder layer, for the target and for drafts, and how a target's is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec, Backend, Norm, Projection
from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.layers.lora import Adapter, LoraLinear, WeightShard
from tgi_eagle.layers.partition import TpPartition, channels
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.weights import Weights

_ALL = slice(None)


class LayerInput(NamedTuple):
    """What passes from one half of a layer to the next."""

    residual: Tensor  # [queries, hidden_size], the residual stream
    rows: Tensor  # [rows, inputs], what the next linear layer reads
    norm: Norm | None  # of `rows`, unless that is done


@dataclass(frozen=True, kw_only=True)
class DecoderLayer:
    """A Llama layer, or one tensor parallel rank's slice of it. Its parts, in order of use."""

    backend: Backend
    group: ProcessGroup = SINGLE_PROCESS
    input_norm: Norm | None
    qkv: LoraLinear
    attention: AttentionSpec
    output: LoraLinear
    attention_output_norm: Norm | None = None
    mlp_norm: Norm | None
    gate_up: LoraLinear
    down: LoraLinear
    mlp_output_norm: Norm | None = None

    def __call__(
        self,
        given: LayerInput,
        attend: Callable[[Tensor], Tensor],  # from qkv to [queries, heads * head_dim]
        next_norm: Norm | None,  # the input norm of whatever follows
        adapters: Tensor | None = None,  # [rows], each row's LoRA adapter
    ) -> LayerInput:
        attended = attend(self.qkv(given.rows, adapters, given.norm))
        residual, rows, norm = self._add(
            given.residual,
            self.output,
            attended,
            adapters,
            self.attention_output_norm,
            self.mlp_norm,
        )
        gated = self.gate_up(rows, adapters, norm)
        return self._add(residual, self.down, gated, adapters, self.mlp_output_norm, next_norm)

    def _add(
        self,
        residual: Tensor,
        linear: LoraLinear,
        rows: Tensor,
        adapters: Tensor | None,
        output_norm: Norm | None,
        next_norm: Norm | None,
    ) -> LayerInput:
        """`residual + output_norm(linear(rows))`, for a row-parallel layer."""
        backend = self.backend
        if output_norm is None and self.group.size == 1 and not backend.fuses_add_norm:
            residual = linear(rows, adapters, residual=residual)
            return LayerInput(residual, residual, next_norm)
        result = linear(rows, adapters)
        if self.group.size > 1:
            result = backend.all_reduce(result, self.group)
        if backend.fuses_add_norm and next_norm is not None:
            residual, normed = backend.add_norm(result, residual, output_norm, next_norm)
            return LayerInput(residual, normed, None)
        if output_norm is None:
            residual = backend.add(residual, result)
        else:
            residual = backend.norm(result, output_norm, residual)
        return LayerInput(residual, residual, next_norm)


@dataclass(frozen=True)
class LayerLoader:
    """Builds this rank's slice of the target's layers."""

    spec: DecoderSpec
    weights: Weights
    backend: Backend
    group: ProcessGroup
    adapters: Sequence[Adapter] = ()

    @property
    def partition(self) -> TpPartition:
        return TpPartition.of(self.spec, self.group.rank, self.group.size)

    def norm(self, name: str, width: int | None = None) -> Norm:
        weight = self.weights.get(f"{name}.weight", width or self.spec.hidden_size)
        weight = weight.float() + self.spec.norm_offset
        return Norm(weight.to(self.backend.device), self.spec.norm_eps)

    def layer(self, index: int) -> DecoderLayer:
        spec, own, name = self.spec, self.partition, f"model.layers.{index}"
        queries, own_queries = spec.heads * spec.head_dim, channels(own.heads, spec.head_dim)
        keys, own_keys = spec.kv_heads * spec.head_dim, channels(own.kv_heads, spec.head_dim)
        inner, own_inner = spec.intermediate_size, channels(own.inner)
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        q = self._column_parallel(f"{attention}.q_proj", queries, own_queries, spec.qkv_bias)
        k = self._column_parallel(f"{attention}.k_proj", keys, own_keys, spec.qkv_bias)
        v = self._column_parallel(f"{attention}.v_proj", keys, own_keys, spec.qkv_bias)
        output = self._row_parallel(f"{attention}.o_proj", queries, own_queries, spec.output_bias)
        gate = self._column_parallel(f"{mlp}.gate_proj", inner, own_inner, spec.mlp_bias)
        up = self._column_parallel(f"{mlp}.up_proj", inner, own_inner, spec.mlp_bias)
        down = self._row_parallel(f"{mlp}.down_proj", inner, own_inner, spec.mlp_bias)

        query_norm = key_norm = attention_output_norm = mlp_output_norm = None
        if spec.query_key_norms:
            query_norm = self.norm(f"{attention}.q_norm", spec.head_dim)
            key_norm = self.norm(f"{attention}.k_norm", spec.head_dim)
        if spec.sublayer_output_norms:
            attention_output_norm = self.norm(f"{name}.post_attention_layernorm")
            mlp_norm = self.norm(f"{name}.pre_feedforward_layernorm")
            mlp_output_norm = self.norm(f"{name}.post_feedforward_layernorm")
        else:
            mlp_norm = self.norm(f"{name}.post_attention_layernorm")
        return DecoderLayer(
            backend=self.backend,
            group=self.group,
            input_norm=self.norm(f"{name}.input_layernorm"),
            qkv=LoraLinear.load([q, k, v], self.adapters, self.backend),
            attention=AttentionSpec(
                heads=len(own.heads),
                kv_heads=len(own.kv_heads),
                head_dim=spec.head_dim,
                scale=spec.attention_scale,
                window=spec.layers[index].window,
                query_norm=query_norm,
                key_norm=key_norm,
            ),
            output=LoraLinear.load([output], self.adapters, self.backend),
            attention_output_norm=attention_output_norm,
            mlp_norm=mlp_norm,
            gate_up=LoraLinear.load([gate, up], self.adapters, self.backend, spec.activation),
            down=LoraLinear.load([down], self.adapters, self.backend),
            mlp_output_norm=mlp_output_norm,
        )

    def _column_parallel(self, name: str, outputs: int, own: slice, has_bias: bool) -> WeightShard:
        weight = self.weights.linear(name, outputs, self.spec.hidden_size, part=(own, _ALL))
        bias = self.weights.get(f"{name}.bias", outputs, part=(own,)) if has_bias else None
        return WeightShard(name, own, _ALL, Projection(weight, bias))

    def _row_parallel(self, name: str, inputs: int, own: slice, has_bias: bool) -> WeightShard:
        weight = self.weights.linear(name, self.spec.hidden_size, inputs, part=(_ALL, own))
        bias = None
        if has_bias and self.group.rank == 0:  # the ranks' results are added up
            bias = self.weights.get(f"{name}.bias", self.spec.hidden_size)
        return WeightShard(name, _ALL, own, Projection(weight, bias))
