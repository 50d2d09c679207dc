"""Linear layers and attention, having checked all that their kernels take on trust."""

from ctypes import addressof
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.backends.base import Activation, AttentionSpec, Norm, Projection, Rotation
from tgi_eagle.backends.cpu import library
from tgi_eagle.backends.cpu.library import address
from tgi_eagle.backends.cpu.packing import WeightArena, pack_in_eight_bits, pack_weights, pair_up
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.int16: 2}
_GATES: dict[Activation | None, int] = {None: 0, "silu": 1, "gelu_tanh": 2}


class PackedLinear:
    def __init__(
        self,
        kernels: library.Kernels,
        arena: WeightArena,
        parts: list[Projection],
        activation: Activation | None,
        quantize: bool,
    ) -> None:
        self._kernels = kernels
        self._outputs, self._inputs = parts[0].weight.shape
        given = ([part.weight for part in parts], kernels.lanes, arena)
        self._scales: Tensor | None = None
        if quantize:
            self._panels, self._scales = pack_in_eight_bits(*given)
        else:
            self._panels = pack_weights(*given)
        self._bias = None
        if any(part.bias is not None for part in parts):
            biases = [torch.zeros(self._outputs) if b is None else b.float() for _, b in parts]
            self._bias = pair_up([bias[:, None] for bias in biases], kernels.lanes)
        self.layer = library.PackedLinear(
            panels=self._panels.data_ptr(),
            bias=None if self._bias is None else self._bias.data_ptr(),
            scales=None if self._scales is None else self._scales.data_ptr(),
            inputs=self._inputs,
            outputs=self._outputs,
            storage=STORAGE[self._panels.dtype],
            gate=_GATES[activation],
        )

    def __call__(
        self, rows: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        count = rows.shape[0]
        out = rows.new_empty(count, self._outputs)
        self._kernels.linear(
            self._kernels.pool,
            addressof(self.layer),
            address(rows, count, self._inputs),
            count,
            None if norm is None else address(norm.weight, self._inputs),
            0.0 if norm is None else norm.eps,
            None if residual is None else address(residual, count, self._outputs),
            out.data_ptr(),
        )
        return out


_attention_layers: WeakKeyDictionary[AttentionSpec, library.AttentionLayer] = WeakKeyDictionary()


def attention_layer(spec: AttentionSpec) -> library.AttentionLayer:
    layer = _attention_layers.get(spec)
    if layer is None:
        layer = _attention_layers[spec] = library.AttentionLayer(
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            window=spec.window or 0,
            scale=spec.scale,
        )
        if norm := spec.query_norm:
            layer.query_norm, layer.query_eps = address(norm.weight, spec.head_dim), norm.eps
        if norm := spec.key_norm:
            layer.key_norm, layer.key_eps = address(norm.weight, spec.head_dim), norm.eps
    return layer


class PagedAttention:
    def __init__(
        self, kernels: library.Kernels, step: Step, cache: KVCache, query_rows: Tensor | None
    ) -> None:
        self._kernels = kernels
        self._referenced = (step, cache, query_rows)  # the plan holds only their addresses
        self._layers, _, kv_heads, cache_slots, head_dim = cache.entries.shape
        self._head_shape = (kv_heads, head_dim)
        self._rows = step.tokens.shape[0]
        self._queries = self._rows if query_rows is None else query_rows.shape[0]
        if cache.dtype != torch.float32:
            raise ValueError("the kernels need a float32 cache")
        if (int(step.page_table.numpy().max()) + 1) * step.page_size > cache_slots:
            raise ValueError("the step names pages that the cache does not have")
        self.plan = library.StepPlan(
            logical_positions=step.logical_positions.data_ptr(),
            slots=step.slots.data_ptr(),
            owners=step.owners.data_ptr(),
            prefix_ends=step.prefix_ends.data_ptr(),
            branch_slots=step.branch_slots.data_ptr(),
            page_table=step.page_table.data_ptr(),
            query_rows=None if query_rows is None else query_rows.data_ptr(),
            cache=cache.entries.data_ptr(),
            rows=self._rows,
            queries=self._queries,
            branch_width=step.branch_slots.shape[1],
            table_width=step.page_table.shape[1],
            page_size=step.page_size,
            prefix_start=step.prefix_start,
            cache_slots=cache_slots,
        )

    def check(self, layer: int, spec: AttentionSpec) -> None:
        if layer >= self._layers or (spec.kv_heads, spec.head_dim) != self._head_shape:
            raise ValueError(f"the cache was not made for layer {layer} of this network")

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        self.check(layer, spec)
        out = qkv.new_empty(self._queries, spec.heads * spec.head_dim)
        self._kernels.attention(
            self._kernels.pool,
            addressof(self.plan),
            addressof(attention_layer(spec)),
            layer,
            address(qkv, self._rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim),
            address(rotation.cos, self._rows, spec.head_dim // 2),
            address(rotation.sin, self._rows, spec.head_dim // 2),
            out.data_ptr(),
        )
        return out
