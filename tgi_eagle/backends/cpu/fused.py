"""Whole networks in one call of the kernels, so that a pass has no Python in it."""

from collections.abc import Sequence
from ctypes import Structure, addressof, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.backends.base import Attention, BlockParts, DraftParts, Norm, Rotation
from tgi_eagle.backends.cpu import library
from tgi_eagle.backends.cpu.library import address
from tgi_eagle.backends.cpu.operations import PackedLinear, PagedAttention, attention_layer


def _point_at(structure: Structure, parts: dict[str, Any], width: int) -> None:
    """The structure holds only addresses, so the caller must keep the parts."""
    for name, part in parts.items():
        if isinstance(part, PackedLinear):
            setattr(structure, name, addressof(part.layer))
        elif isinstance(part, Norm):
            setattr(structure, name, address(part.weight, width))


def _describe(block: library.Block, parts: BlockParts) -> None:
    _point_at(block, parts._asdict(), len(parts.mlp_norm.weight))
    block.attention = addressof(attention_layer(parts.attention))
    block.rotation, block.eps = parts.rotation, parts.mlp_norm.eps


class FusedBlocks:
    def __init__(self, kernels: library.Kernels, blocks: Sequence[BlockParts]) -> None:
        self._kernels = kernels
        self._parts = blocks
        self._width = len(blocks[0].mlp_norm.weight)
        self._rotations = 1 + max(parts.rotation for parts in blocks)
        self._blocks = (library.Block * len(blocks))()
        for block, parts in zip(self._blocks, blocks, strict=True):
            _describe(block, parts)

    def __call__(
        self,
        embeddings: Tensor,
        attention: Attention,
        rotations: Sequence[Rotation],
        aux_layer_ids: Sequence[int],
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(attention, PagedAttention) and not attention.plan.query_rows
        spec, rows, layers = self._parts[0].attention, attention.plan.rows, len(self._parts)
        attention.check(layers - 1, spec)
        if len(rotations) != self._rotations or not all(0 <= b <= layers for b in aux_layer_ids):
            raise ValueError("the rotations or the boundaries are not this network's")
        angles = [address(table, rows, spec.head_dim // 2) for each in rotations for table in each]
        taps = len(aux_layer_ids)
        hidden = embeddings.new_empty(rows, self._width)
        aux = embeddings.new_empty(rows, taps * self._width)
        self._kernels.blocks(
            self._kernels.pool,
            addressof(attention.plan),
            self._blocks,
            layers,
            (c_void_p * len(angles))(*angles),
            (c_int64 * taps)(*aux_layer_ids),
            taps,
            address(embeddings, rows, self._width),
            hidden.data_ptr(),
            aux.data_ptr(),
        )
        return hidden, aux


class FusedEagle:
    def __init__(self, kernels: library.Kernels, parts: DraftParts) -> None:
        assert isinstance(parts.fc, PackedLinear) and isinstance(parts.head, PackedLinear)
        self._kernels = kernels
        self._parts = parts
        self._width = len(parts.state_norm.weight)
        self._aux_width, self._vocab_size = parts.fc.layer.inputs, parts.head.layer.outputs
        self._network = library.DraftNetwork(
            taps=len(parts.aux_norms),
            norm_before_residual=parts.norm_before_residual,
            norm_output=parts.norm_output,
        )
        _describe(self._network.layer, parts.layer)
        _point_at(self._network, parts._asdict(), self._width)
        if parts.aux_norms:
            self._aux_norms = torch.cat([norm.weight for norm in parts.aux_norms])
            self._network.aux_norms = address(self._aux_norms, self._aux_width)

    def __call__(
        self,
        embeddings: Tensor,
        states: Tensor,
        attention: Attention,
        rotation: Rotation,
        are_aux: bool,
    ) -> tuple[Tensor, Tensor]:
        assert isinstance(attention, PagedAttention)
        spec, plan = self._parts.layer.attention, attention.plan
        attention.check(0, spec)
        state = embeddings.new_empty(plan.queries, self._width)
        logits = embeddings.new_empty(plan.queries, self._vocab_size)
        self._kernels.draft(
            self._kernels.pool,
            addressof(plan),
            addressof(self._network),
            address(rotation.cos, plan.rows, spec.head_dim // 2),
            address(rotation.sin, plan.rows, spec.head_dim // 2),
            address(embeddings, plan.rows, self._width),
            address(states, plan.rows, self._aux_width if are_aux else self._width),
            are_aux,
            state.data_ptr(),
            logits.data_ptr(),
        )
        return state, logits
