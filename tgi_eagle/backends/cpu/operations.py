"""Linear layers and paged attention, having checked all that their kernels take on trust."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.backends.base import Activation, AttentionSpec, Norm, Projection, Rotation
from tgi_eagle.backends.cpu import library
from tgi_eagle.backends.cpu.library import Storage, address
from tgi_eagle.backends.cpu.packing import Layout, Packed, WeightArena, pack_dense, pack_integers
from tgi_eagle.backends.cpu.recording import launch, new_rows, operand, sizes
from tgi_eagle.backends.cpu.scaled_packing import pack_scaled
from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight
from tgi_eagle.backends.weight_types import DenseWeight, Int8Weight, Int16Weight, Weight, kernel_for
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

# The kernel table: the types of weight that this backend multiplies by.
PACKERS: dict[type[Weight], Callable[[Any, Layout], Packed]] = {
    DenseWeight: pack_dense,
    Int16Weight: partial(pack_integers, Storage.INT16),
    Int8Weight: partial(pack_integers, Storage.INT8),
    Int4Weight: partial(pack_scaled, Storage.INT4),
    ScaledInt8Weight: partial(pack_scaled, Storage.SCALED_INT8),
    Fp8Weight: partial(pack_scaled, Storage.FP8),
}


class PackedLinear:
    def __init__(
        self,
        kernels: library.Kernels,
        arena: WeightArena,
        projection: Projection,
        activation: Activation | None,
        is_gated: bool,
        rounds_rows: bool,
    ) -> None:
        weight, bias, lora_up = projection
        layout = Layout(kernels, arena, is_gated)
        packed = kernel_for(weight, PACKERS, "cpu")(weight, layout)
        outputs, self._inputs = weight.shape
        self._outputs = outputs // 2 if layout.is_gated else outputs
        self._lora_rank = 0 if lora_up is None else lora_up.shape[1]
        self._kernels = kernels
        self._layer = library.PackedLinear(
            inputs=self._inputs,
            outputs=self._outputs,
            lora_rank=self._lora_rank,
            storage=packed.storage,
            group_size=packed.group_size,
            activation=library.ACTIVATIONS.index(activation),
            is_gated=is_gated,
            columns=packed.columns,
            scale_storage=packed.scale_storage,
            has_zeros=packed.has_zeros,
            rounds_rows=rounds_rows,
        )
        self._layer.point("panels", packed.panels)
        if packed.scales is not None:
            self._layer.point("scales", packed.scales)
        if packed.input_ids is not None:
            self._layer.point("input_ids", packed.input_ids)
        if bias is not None:
            self._layer.point("bias", layout.panels(bias.float()[:, None]))
        if lora_up is not None:
            self._layer.point(
                "lora_panels", pack_dense(DenseWeight(lora_up.float()), layout).panels
            )

    def __call__(
        self,
        rows: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        lora_rows: Tensor | None = None,
    ) -> Tensor:
        count = sizes(rows)[0]
        return launch(
            self._kernels,
            "linear",
            self._layer,
            operand(rows, count, self._inputs),
            count,
            None if norm is None else operand(norm.weight, self._inputs),
            None if norm is None else operand(norm.bias, self._inputs),
            0.0 if norm is None else norm.eps,
            operand(lora_rows, count, self._lora_rank),
            operand(residual, count, self._outputs),
            new_rows(count, self._outputs),
            reuses=residual,
        )


class ScaledLinear(PackedLinear):
    """Of a scaled weight, and without a gate."""

    def weights_of(self, outputs: Tensor) -> Tensor:
        """Those rows of `dequantize()`, so that a tied head also serves as the embeddings."""
        count = sizes(outputs)[0]
        operand(outputs, count, dtype=torch.int64)
        out = new_rows(count, self._inputs)
        return launch(self._kernels, "take_scaled", self._layer, outputs, count, out)


def plan_step(step: Step, cache: KVCache, query_rows: Tensor | None = None) -> library.StepPlan:
    if cache.dtype is not torch.float32:
        raise ValueError("the kernels need a float32 KV cache")
    plan = library.StepPlan()
    plan.referenced = (step, cache, query_rows)
    plan.logical_positions = step.logical_positions.data_ptr()
    plan.slots = step.slots.data_ptr()
    plan.owners = step.owners.data_ptr()
    plan.prefix_ends = step.prefix_ends.data_ptr()
    plan.branch_slots = step.branch_slots.data_ptr()
    plan.page_table = step.page_table.data_ptr()
    plan.cache = cache.entries.data_ptr()
    plan.rows, plan.branch_width = step.branch_slots.shape
    plan.sequences, plan.table_width = step.page_table.shape
    plan.page_size, plan.prefix_start = step.page_size, step.prefix_start
    plan.layers, _, plan.kv_heads, plan.cache_slots, plan.head_dim = cache.entries.shape
    if query_rows is None:
        plan.queries = plan.rows
    else:
        plan.queries = query_rows.shape[0]
        plan.query_rows = address(query_rows, plan.queries, dtype=torch.int64)
    return plan


class PagedAttention:
    def __init__(
        self, kernels: library.Kernels, plan: library.StepPlan, query_rows: Tensor | None
    ) -> None:
        self._kernels, self._plan, self._query_rows = kernels, plan, query_rows
        launch(kernels, "check_pages", plan)

    def __call__(self, qkv: Tensor, layer: int, spec: AttentionSpec, rotation: Rotation) -> Tensor:
        settings = library.AttentionLayer(
            index=layer,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            window=spec.window or 0,
            scale=spec.scale,
        )
        if norm := spec.query_norm:
            settings.point("query_norm", operand(norm.weight, spec.head_dim))
            settings.query_eps = norm.eps
        if norm := spec.key_norm:
            settings.point("key_norm", operand(norm.weight, spec.head_dim))
            settings.key_eps = norm.eps
        rows = sizes(qkv)[0]
        queries = rows if self._query_rows is None else sizes(self._query_rows)[0]
        return launch(
            self._kernels,
            "paged_attention",
            self._plan,
            settings,
            operand(qkv, rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim),
            operand(rotation.cos, rows, spec.head_dim // 2),
            operand(rotation.sin, rows, spec.head_dim // 2),
            rows,
            queries,
            new_rows(queries, spec.heads * spec.head_dim),
        )
