"""The backend that runs on the compiled kernels."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from tgi_eagle.backends.base import (
    Activation,
    Attention,
    Backend,
    BlockParts,
    DraftParts,
    Fused,
    FusedDraft,
    Linear,
    Norm,
    Projection,
)
from tgi_eagle.backends.cpu import library
from tgi_eagle.backends.cpu.fused import FusedBlocks, FusedEagle
from tgi_eagle.backends.cpu.library import address
from tgi_eagle.backends.cpu.operations import STORAGE, PackedLinear, PagedAttention
from tgi_eagle.backends.cpu.packing import WeightArena
from tgi_eagle.backends.cpu.ranking import CpuLogitsOps
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step


class CpuBackend(Backend):
    name = "cpu"
    batch_invariant = True

    def __init__(self, instruction_set: str | None = None, threads: int | None = None) -> None:
        self.threads = threads or torch.get_num_threads()
        self._kernels = library.load_kernels(
            instruction_set or library.instruction_sets()[0], self.threads
        )
        self.logits_ops = CpuLogitsOps(self._kernels)
        self._arena = WeightArena()
        self._quantize = False

    def for_drafts(self) -> Backend:
        coarse = copy.copy(self)
        coarse._quantize = True
        return coarse

    def linear(self, projection: Projection) -> Linear:
        return PackedLinear(self._kernels, self._arena, [projection], None, self._quantize)

    def gated_linear(self, gate: Projection, up: Projection, activation: Activation) -> Linear:
        return PackedLinear(self._kernels, self._arena, [gate, up], activation, self._quantize)

    def rms_norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        count, width = rows.shape
        out = rows.new_empty(count, width)
        self._kernels.rms_norm(
            self._kernels.pool,
            address(rows, count, width),
            count,
            width,
            address(norm.weight, width),
            norm.eps,
            None if residual is None else address(residual, count, width),
            out.data_ptr(),
        )
        return out

    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        return PagedAttention(self._kernels, step, cache, query_rows)

    def take(self, table: Tensor, rows: Tensor) -> Tensor:
        if table.dtype not in (torch.float32, torch.bfloat16) or not table.is_contiguous():
            return super().take(table, rows)
        (length, width), count = table.shape, rows.shape[0]
        out = torch.empty(count, width, dtype=torch.float32)
        source = (table.data_ptr(), STORAGE[table.dtype], length, width)
        wanted = address(rows, count, dtype=torch.int64)
        if not self._kernels.take(*source, wanted, count, out.data_ptr()):
            raise IndexError(f"a row is outside the table of {length}")
        return out

    def fuse(self, blocks: Sequence[BlockParts]) -> Fused:
        return FusedBlocks(self._kernels, blocks)

    def fuse_draft(self, parts: DraftParts) -> FusedDraft:
        return FusedEagle(self._kernels, parts)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        # PyTorch's threads spin long after their last task, on the cores that ours need.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)
