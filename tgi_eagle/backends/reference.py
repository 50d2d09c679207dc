"""The backend in plain PyTorch: the oracle for the others, and differentiable for the trainer."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import (
    Activation,
    Attention,
    AttentionSpec,
    Backend,
    EncoderAttention,
    Linear,
    Norm,
    Projection,
    Rotation,
)
from tgi_eagle.backends.sdpa import SdpaAttention, rotated
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

Product = Callable[[Tensor, Tensor | None], Tensor]  # of rows, and of their LoRA rows

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
}


class ReferenceBackend(Backend):
    name = "reference"

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.threads = torch.get_num_threads()

    def linear(self, projection: Projection, activation: Activation | None = None) -> Linear:
        product = affine(projection.weight.dequantize(), projection)
        return with_norm_and_residual(activated(product, activation))

    def gated_linear(self, gate_up: Projection, activation: Activation) -> Linear:
        both = affine(gate_up.weight.dequantize(), gate_up)
        return with_norm_and_residual(gated(both, activation))

    def norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return _normed(rows, norm) if residual is None else residual + _normed(rows, norm)

    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        if query_rows is None:
            query_rows = torch.arange(len(step.tokens))
        return partial(_attend, step, cache, query_rows)

    def encoder_attention(self, rows: int, heads: int, head_dim: int) -> EncoderAttention:
        return SdpaAttention(rows, heads, head_dim, self.device, self.dtype)


def split_heads(
    qkv: Tensor, spec: AttentionSpec, rotation: Rotation
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values `[rows, heads, head_dim]`, normed and rotated."""
    heads = qkv.unflatten(1, (-1, spec.head_dim))
    queries, keys, values = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
    queries = rotated(_normed(queries, spec.query_norm), rotation)
    return queries, rotated(_normed(keys, spec.key_norm), rotation), values


def visible_slots(step: Step, row: int, window: int | None) -> Tensor:
    """The visibility rule: the slots `[keys]` that one row attends to, in logical order."""
    position, prefix_end = int(step.logical_positions[row]), int(step.prefix_ends[row])
    prefix = torch.arange(prefix_end)
    pages = step.page_table[step.owners[row], prefix // step.page_size]
    branch = step.branch_slots[row, : max(0, position + 1 - prefix_end)]
    slots = torch.cat([pages * step.page_size + prefix % step.page_size, branch])
    first = step.prefix_start if window is None else max(step.prefix_start, position + 1 - window)
    return slots[first:]


def _attend(
    step: Step,
    cache: KVCache,
    query_rows: Tensor,
    qkv: Tensor,
    layer: int,
    spec: AttentionSpec,
    rotation: Rotation,
) -> Tensor:
    queries, keys, values = split_heads(qkv, spec, rotation)
    cache.write(layer, step.slots, keys, values)

    attended = queries.new_empty(len(query_rows), spec.heads, spec.head_dim)
    owners = step.owners[query_rows]
    for owner in owners.unique():
        rows = query_rows[owners == owner]
        seen = [visible_slots(step, row, spec.window) for row in rows.tolist()]
        mask = torch.zeros(len(rows), 1 + max(int(slots.max()) for slots in seen), dtype=torch.bool)
        for row_mask, slots in zip(mask, seen, strict=True):
            row_mask[slots] = True
        # Slots that no row sees may hold anything, and a masked NaN would still spread.
        used = mask.any(dim=0).nonzero().flatten()
        attended[owners == owner] = functional.scaled_dot_product_attention(
            queries[rows].transpose(0, 1),
            *cache.read(layer, used, queries.dtype),
            attn_mask=mask[:, used],
            scale=spec.scale,
            enable_gqa=True,
        ).transpose(0, 1)
    return attended.flatten(1)


def _normed(rows: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return rows
    rows = rows.float()
    if norm.bias is not None:
        return functional.layer_norm(rows, norm.weight.shape, norm.weight, norm.bias, norm.eps)
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def affine(matrix: Tensor, projection: Projection) -> Product:
    """The projection's product, given its weight as a matrix of the type and device to use."""
    bias = None if projection.bias is None else projection.bias.to(matrix)
    lora_up = None if projection.lora_up is None else projection.lora_up.to(matrix)

    def product(rows: Tensor, lora_rows: Tensor | None) -> Tensor:
        result = functional.linear(rows, matrix, bias)
        if lora_rows is None:
            return result
        assert lora_up is not None
        return torch.addmm(result, lora_rows, lora_up.T)

    return product


def activated(product: Product, activation: Activation | None) -> Product:
    if activation is None:
        return product
    return lambda rows, lora_rows: _ACTIVATIONS[activation](product(rows, lora_rows))


def gated(gate_up: Product, activation: Activation) -> Product:
    def product(rows: Tensor, lora_rows: Tensor | None) -> Tensor:
        gates, values = gate_up(rows, lora_rows).chunk(2, dim=1)
        return _ACTIVATIONS[activation](gates) * values

    return product


def with_norm_and_residual(product: Product) -> Linear:
    def apply(
        rows: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        lora_rows: Tensor | None = None,
    ) -> Tensor:
        result = product(_normed(rows, norm), lora_rows)
        return result if residual is None else residual + result

    return apply
