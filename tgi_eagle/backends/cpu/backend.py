"""The backend that runs on the compiled kernels.

To add an operation: write its kernel, list it in api.cpp and in library.py, and `launch` it from a
method here. That method then serves both plain calls and recorded passes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.backends.base import (
    Activation,
    Attention,
    Backend,
    EncoderAttention,
    Linear,
    Norm,
    Pass,
    Projection,
    Result,
)
from tgi_eagle.backends.cpu import library
from tgi_eagle.backends.cpu.encoder_attention import BlockedAttention
from tgi_eagle.backends.cpu.library import Storage
from tgi_eagle.backends.cpu.operations import PackedLinear, PagedAttention, ScaledLinear, plan_step
from tgi_eagle.backends.cpu.packing import WeightArena
from tgi_eagle.backends.cpu.ranking import CpuLogitsOps
from tgi_eagle.backends.cpu.recording import Break, Symbol, launch, new_rows, operand, sizes
from tgi_eagle.backends.cpu.replay import RecordedPass
from tgi_eagle.backends.scaled_weights import ScaledWeight
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step

_TABLE_STORAGE = {torch.float32: Storage.FLOAT32, torch.bfloat16: Storage.BFLOAT16}
_PEAK_TASKS = 512


class CpuBackend(Backend):
    name = "cpu"
    batch_invariant = True
    has_integer_kernels = True

    def __init__(
        self,
        instruction_set: str | None = None,
        threads: int | None = None,
        rounds_rows: bool = True,
    ) -> None:
        """Without `rounds_rows`, scaled integer weights multiply float32 rows and not int16."""
        self.threads = threads or torch.get_num_threads()
        self.instruction_set = library.choose_instruction_set(instruction_set)
        self.prefers_int16 = self.instruction_set != "baseline"
        self._kernels = library.load_kernels(self.instruction_set, self.threads)
        self.logits_ops = CpuLogitsOps(self._kernels)
        self._arena = WeightArena()
        self._rounds_rows = rounds_rows

    def __str__(self) -> str:
        return f"{super().__str__()} ({self.instruction_set}, {self.threads} threads)"

    @property
    def packed_bytes(self) -> int:
        """What the matrices of all the linear layers that it has prepared take."""
        return self._arena.used_bytes

    def linear(self, projection: Projection, activation: Activation | None = None) -> Linear:
        kind = ScaledLinear if isinstance(projection.weight, ScaledWeight) else PackedLinear
        return kind(
            self._kernels,
            self._arena,
            projection,
            activation,
            is_gated=False,
            rounds_rows=self._rounds_rows,
        )

    def gated_linear(self, gate_up: Projection, activation: Activation) -> Linear:
        return PackedLinear(
            self._kernels,
            self._arena,
            gate_up,
            activation,
            is_gated=True,
            rounds_rows=self._rounds_rows,
        )

    def norm(self, rows: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        count, width = sizes(rows)
        return launch(
            self._kernels,
            "norm",
            operand(rows, count, width),
            count,
            width,
            operand(norm.weight, width),
            operand(norm.bias, width),
            norm.eps,
            operand(residual, count, width),
            new_rows(count, width),
            reuses=rows if residual is None else residual,
        )

    def attention(self, step: Step, cache: KVCache, query_rows: Tensor | None = None) -> Attention:
        if query_rows is None:
            plan = self.eager(plan_step, step, cache)
        else:
            plan = self.eager(plan_step, step, cache, query_rows)
        return PagedAttention(self._kernels, plan, query_rows)

    def encoder_attention(self, rows: int, heads: int, head_dim: int) -> EncoderAttention:
        return BlockedAttention(self._kernels, rows, heads, head_dim)

    def embed(self, table: Tensor, tokens: Tensor) -> Tensor:
        if table.dtype not in _TABLE_STORAGE or not table.is_contiguous():
            return self.eager(partial(super().embed, table), tokens)
        return self._take(table, _TABLE_STORAGE[table.dtype], tokens)

    def take(self, rows: Tensor, indices: Tensor) -> Tensor:
        return self._take(operand(rows, *sizes(rows)), Storage.FLOAT32, indices)

    def _take(self, table: Tensor, storage: Storage, indices: Tensor) -> Tensor:
        (length, width), count = sizes(table), sizes(indices)[0]
        operand(indices, count, dtype=torch.int64)
        out = new_rows(count, width)
        return launch(
            self._kernels, "take", table, int(storage), length, width, indices, count, out
        )

    def columns(self, rows: Tensor, start: int, stop: int) -> Tensor:
        count, width = sizes(rows)
        if not 0 <= start <= stop <= width:
            raise IndexError(f"the columns from {start} to {stop} are not among {width}")
        out = new_rows(count, stop - start)
        return self._copy_columns(rows, range(start, stop), out, 0)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [sizes(part)[1] for part in parts]
        out = new_rows(sizes(parts[0])[0], sum(widths))
        for index, part in enumerate(parts):
            # Copying a part as soon as it is there frees its buffer for the layers after it.
            self._copy_columns(part, range(widths[index]), out, sum(widths[:index]), after=part)
        return out

    def _copy_columns(
        self, rows: Tensor, columns: range, out: Tensor, out_start: int, after: Tensor | None = None
    ) -> Tensor:
        (count, out_width), width = sizes(out), sizes(rows)[1]
        return launch(
            self._kernels,
            "copy_columns",
            operand(rows, count, width),
            count,
            width,
            columns.start,
            len(columns),
            out_width,
            out_start,
            out,
            after=after,
        )

    def add(self, rows: Tensor, others: Tensor) -> Tensor:
        count, width = sizes(rows)
        operand(rows, count, width)
        operand(others, count, width)
        out = new_rows(count, width)
        return launch(self._kernels, "add", rows, others, count, width, out, reuses=rows)

    def scale(self, rows: Tensor, factor: float) -> Tensor:
        count, width = sizes(rows)
        operand(rows, count, width)
        out = new_rows(count, width)
        return launch(self._kernels, "scale", rows, float(factor), count, width, out, reuses=rows)

    def mask_columns(self, rows: Tensor, row_ids: Tensor, column_ids: Tensor) -> Tensor:
        count, width = sizes(rows)
        return launch(
            self._kernels,
            "mask_columns",
            operand(rows, count, width),
            operand(row_ids, count, dtype=torch.int64),
            operand(column_ids, width, dtype=torch.int64),
            count,
            width,
            new_rows(count, width),
            reuses=rows,
        )

    def all_reduce(self, rows: Tensor, group: ProcessGroup) -> Tensor:
        symbol: Any = rows
        if not isinstance(symbol, Symbol):
            return _all_reduce_in_rank_order(group, rows)
        symbol.recording.calls.append(Break(partial(_all_reduce_in_rank_order, group), symbol))
        return rows

    def record(self, work: Pass) -> Pass:
        return RecordedPass(self._kernels, work)

    def eager(self, function: Callable[..., Result], *arguments: Any) -> Result:
        if not isinstance(arguments[0], Symbol):
            return function(*arguments)
        result: Result = arguments[0].recording.add_eager_call(function, arguments)
        return result

    def multiply_at_peak(self, storage: Storage, count: int) -> None:
        """For benchmarks: this many multiply-adds, on registers."""
        launch(self._kernels, "multiply_at_peak", int(storage), _PEAK_TASKS, count // _PEAK_TASKS)

    def prepare_read_at_peak(self, size: int) -> Callable[[], object]:
        """For benchmarks: a pass over this many bytes, placed as weights are."""
        memory = self._arena.copy(torch.ones(size, dtype=torch.uint8))
        each = size // _PEAK_TASKS // 4096 * 4096
        return partial(launch, self._kernels, "read_at_peak", memory, _PEAK_TASKS, each)

    @contextmanager
    def stepping(self) -> Iterator[None]:
        # PyTorch's threads spin long after their last task, on the cores that ours need.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)


def _all_reduce_in_rank_order(group: ProcessGroup, rows: Tensor) -> Tensor:
    """A library's all-reduce adds in an order that depends on a row's place in the batch."""
    return rows.copy_(reduce(torch.add, group.all_gather(rows)))
