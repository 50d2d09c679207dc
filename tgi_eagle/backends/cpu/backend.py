"""Passes tensors to the kernels, having checked all that the kernels take on trust."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_void_p
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tgi_eagle.backends.base import (
    Activation,
    Attention,
    AttentionSpec,
    Backend,
    BlockParts,
    Fused,
    Linear,
    Norm,
    Projection,
    Rotation,
)
from tgi_eagle.backends.cpu import library
from tgi_eagle.backends.cpu.packing import WeightArena, pack_in_eight_bits, pack_weights, pair_up
from tgi_eagle.core.cache import KVCache
from tgi_eagle.core.step import Step

_STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.int16: 2}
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
        self._is_coarse = False

    def for_drafts(self) -> Backend:
        coarse = copy.copy(self)
        coarse._is_coarse = True
        return coarse

    def linear(self, projection: Projection) -> Linear:
        return _PackedLinear(self._kernels, self._arena, [projection], None, self._is_coarse)

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        return _PackedLinear(self._kernels, self._arena, [gate, up], activation, self._is_coarse)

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

    def fuse(self, blocks: Sequence[BlockParts]) -> Fused:
        return _FusedBlocks(self._kernels, blocks)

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
        is_coarse: bool,
    ) -> None:
        self._kernels = kernels
        self._outputs, self._inputs = parts[0].weight.shape
        given = ([part.weight for part in parts], kernels.lanes, arena)
        self._scales: Tensor | None = None
        if is_coarse:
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
            storage=_STORAGE[self._panels.dtype],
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
            addressof(_attention_layer(spec)),
            layer,
            _floats(qkv, self._rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim),
            _floats(rotation.cos, self._rows, spec.head_dim // 2),
            _floats(rotation.sin, self._rows, spec.head_dim // 2),
            out.data_ptr(),
        )
        return out


class _FusedBlocks:
    def __init__(self, kernels: library.Kernels, blocks: Sequence[BlockParts]) -> None:
        self._kernels = kernels
        self._parts = blocks  # the structures hold only their addresses
        self._width = width = len(blocks[0].mlp_norm.weight)
        self._blocks = (library.Block * len(blocks))()
        for block, parts in zip(self._blocks, blocks, strict=True):
            block.attention, block.eps = (
                addressof(_attention_layer(parts.attention)),
                parts.mlp_norm.eps,
            )
            for name, part in parts._asdict().items():
                if isinstance(part, _PackedLinear):
                    setattr(block, name, addressof(part.layer))
                elif isinstance(part, Norm):
                    setattr(block, name, _floats(part.weight, width))

    def __call__(
        self, hidden: Tensor, attention: Attention, rotations: Sequence[Rotation], layers: range
    ) -> Tensor:
        assert isinstance(attention, _PagedAttention) and not attention.plan.query_rows
        spec, rows = self._parts[0].attention, attention.plan.rows
        attention.check(layers[-1], spec)
        tables = {id(each): each for each in rotations}
        places = {
            k: [_floats(t, rows, spec.head_dim // 2) for t in each] for k, each in tables.items()
        }
        angles = (c_void_p * (2 * len(self._parts)))(
            *(p for each in rotations for p in places[id(each)])
        )
        hidden = hidden.clone()
        self._kernels.blocks(
            self._kernels.pool,
            addressof(attention.plan),
            addressof(self._blocks),
            layers.start,
            layers.stop,
            addressof(angles),
            _floats(hidden, rows, self._width),
        )
        return hidden
