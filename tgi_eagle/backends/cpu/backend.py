"""Passes tensors to the kernels, having checked all that the kernels take on trust."""

from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import addressof
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.backends.base import (
    Activation,
    Attention,
    AttentionSpec,
    Backend,
    Linear,
    Norm,
    Projection,
    Rotation,
)
from tgi_eagle.backends.cpu import library
from tgi_eagle.backends.cpu.packing import WeightArena, pack_weights, pair_up
from tgi_eagle.core.cache import KVCache
from tgi_eagle.core.step import Step

_GATES: dict[Activation | None, int] = {None: 0, "silu": 1, "gelu_tanh": 2}


class CpuBackend(Backend):
    name = "cpu"
    is_exact = True

    def __init__(self, instruction_set: str | None = None, threads: int | None = None) -> None:
        self.threads = threads or torch.get_num_threads()
        self._kernels = library.load_kernels(
            instruction_set or library.instruction_sets()[0], self.threads
        )
        self._arena = WeightArena()

    def linear(self, projection: Projection) -> Linear:
        return _PackedLinear(self._kernels, self._arena, [projection], None)

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        return _PackedLinear(self._kernels, self._arena, [gate, up], activation)

    def rms_norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        count, width = rows.shape
        out = rows.new_empty(count, width)
        self._kernels.rms_norm(
            self._kernels.pool,
            _floats(rows, count, width),
            count,
            width,
            _floats(norm.weight, width),
            norm.eps,
            None if residual is None else _floats(residual, count, width),
            out.data_ptr(),
        )
        return out

    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        return _PagedAttention(self._kernels, step, cache, query_rows)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        # PyTorch's threads spin long after their last task, on the cores that ours need.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _floats(tensor: Tensor, *shape: int) -> int:
    """The address of a dense float32 tensor that has this shape."""
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(
            f"the kernels need contiguous float32 {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()


class _PackedLinear:
    def __init__(
        self,
        kernels: library.Kernels,
        arena: WeightArena,
        parts: list[Projection],
        activation: Activation | None,
    ) -> None:
        self._kernels = kernels
        self._outputs, self._inputs = parts[0].weight.shape
        self._panels = pack_weights([part.weight for part in parts], kernels.lanes, arena)
        self._bias = None
        if any(part.bias is not None for part in parts):
            biases = [torch.zeros(self._outputs) if b is None else b.float() for _, b in parts]
            self._bias = pair_up([bias[:, None] for bias in biases], kernels.lanes)
        self._layer = library.PackedLinear(
            panels=self._panels.data_ptr(),
            bias=None if self._bias is None else self._bias.data_ptr(),
            inputs=self._inputs,
            outputs=self._outputs,
            is_bfloat16=self._panels.dtype == torch.bfloat16,
            gate=_GATES[activation],
        )

    def __call__(
        self, rows: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        count = rows.shape[0]
        out = rows.new_empty(count, self._outputs)
        self._kernels.linear(
            self._kernels.pool,
            addressof(self._layer),
            _floats(rows, count, self._inputs),
            count,
            None if norm is None else _floats(norm.weight, self._inputs),
            0.0 if norm is None else norm.eps,
            None if residual is None else _floats(residual, count, self._outputs),
            out.data_ptr(),
        )
        return out


_attention_layers: WeakKeyDictionary[AttentionSpec, library.AttentionLayer] = WeakKeyDictionary()


def _attention_layer(spec: AttentionSpec) -> library.AttentionLayer:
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
            layer.query_norm, layer.query_eps = _floats(norm.weight, spec.head_dim), norm.eps
        if norm := spec.key_norm:
            layer.key_norm, layer.key_eps = _floats(norm.weight, spec.head_dim), norm.eps
    return layer


class _PagedAttention:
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
        if (int(step.page_table.max()) + 1) * step.page_size > cache_slots:
            raise ValueError("the step names pages that the cache does not have")
        self._plan = library.StepPlan(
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

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        if layer >= self._layers or (spec.kv_heads, spec.head_dim) != self._head_shape:
            raise ValueError(f"the cache was not made for layer {layer} of this network")
        out = qkv.new_empty(self._queries, spec.heads * spec.head_dim)
        self._kernels.attention(
            self._kernels.pool,
            addressof(self._plan),
            addressof(_attention_layer(spec)),
            layer,
            _floats(qkv, self._rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim),
            _floats(rotation.cos, self._rows, spec.head_dim // 2),
            _floats(rotation.sin, self._rows, spec.head_dim // 2),
            out.data_ptr(),
        )
        return out
