"""Replay: runs a recorded pass in one call of the kernels, or in one between two breaks.

No Python runs between the kernels, so the pool's threads never wait for it.
"""

import struct
import threading
from collections.abc import Iterator, Sequence
from ctypes import addressof, c_float, sizeof
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.base import Pass
from tgi_eagle.backends.cpu.library import Kernels, RecordedCall, check_dense
from tgi_eagle.backends.cpu.recording import (
    Break,
    KernelCall,
    Recording,
    RecordingError,
    RowCount,
    Symbol,
    words,
)

_CACHE_LINE = 64


class _Scratch(threading.local):
    """The memory that all of a thread's replays share."""

    size = start = 0

    def reserve(self, size: int) -> int:
        if size > self.size:
            self._memory = torch.empty(size, dtype=torch.uint8)
            self.size, self.start = size, self._memory.data_ptr()
        return self.start


_scratch = _Scratch()


class RecordedPass:
    """Records `work` when it is first called, for any number of rows."""

    def __init__(self, kernels: Kernels, work: Pass) -> None:
        self._kernels, self._work = kernels, work
        self._program: Program | None = None

    def __call__(self, *arguments: Any) -> tuple[Tensor, ...]:
        if self._program is None:
            recording = Recording()
            outputs = self._work(*map(recording.add_argument, arguments))
            recording.finish()
            self._program = Program(self._kernels, recording, outputs)
        return self._program.replay(list(arguments))


class _Segment(NamedTuple):
    calls: int  # the address of the first
    length: int
    then: Break | None


class Program:
    """A recording, with a variable for each row count and address that changes between replays.

    The variables are, in order: zero, the row counts, and the addresses of the tensors and the
    structures among the arguments, of the outputs, and of the scratch buffers.
    """

    def __init__(self, kernels: Kernels, recording: Recording, outputs: Sequence[Any]) -> None:
        computed = {each for each in outputs if isinstance(each, Symbol) and each.source is None}
        if len(computed) != len(outputs):
            raise RecordingError("each output of a recorded pass must be a result of its own")
        self._kernels = kernels
        self._recording = recording  # it holds the constants whose addresses the calls have
        symbols = dict.fromkeys(symbol for call in recording.calls for symbol in _symbols(call))
        tensors = [symbol for symbol in symbols if symbol.source is not None and symbol.sizes]
        structures = [symbol for symbol in symbols if not symbol.sizes]
        buffers = _plan_buffers(recording.calls, outputs)
        scratch = [buffer for buffer in dict.fromkeys(buffers.values()) if not buffer.is_output]

        self._counted = sorted({symbol.sizes[0].source for symbol in symbols if symbol.sizes})
        self._tensors: list[tuple[Any, ...]] = [
            (each.source, self._count_of(each), each.sizes[1:], each.element) for each in tensors
        ]
        self._structures: list[Any] = [symbol.source for symbol in structures]
        self._outputs = [(self._count_of(symbol), symbol.sizes[1]) for symbol in outputs]
        self._offsets: list[int] = []  # of the scratch buffers, in bytes a row
        self.row_bytes = 0
        for buffer in scratch:
            self._offsets.append(self.row_bytes)
            self.row_bytes += 4 * buffer.width + -4 * buffer.width % _CACHE_LINE

        addressed = [*tensors, *structures, *(buffers[symbol] for symbol in outputs), *scratch]
        ids = {each: i for i, each in enumerate(addressed, 1 + len(self._counted))}
        self._address_ids = {symbol: ids[buffers.get(symbol, symbol)] for symbol in symbols}
        self._pack = struct.Struct(f"{1 + len(self._counted) + len(addressed)}q").pack
        encoded = [self._encode(call) for call in recording.calls if isinstance(call, KernelCall)]
        self._calls = (RecordedCall * len(encoded))(*encoded)
        self._segments = list(_segments(recording.calls, addressof(self._calls)))

    def replay(self, arguments: list[Any]) -> tuple[Tensor, ...]:
        for function, sources, returns_tuple in self._recording.eager_calls:
            result = function(*map(arguments.__getitem__, sources))
            arguments += result if returns_tuple else (result,)
        counts = [arguments[source].shape[0] for source in self._counted]
        variables = [0, *counts]
        for source, count, rest, dtype in self._tensors:
            check_dense(arguments[source], (counts[count], *rest), dtype)
            variables.append(arguments[source].data_ptr())
        for source in self._structures:
            variables.append(addressof(arguments[source]))
        outputs = []
        for count, width in self._outputs:
            outputs.append(torch.empty(counts[count], width, dtype=torch.float32))
            variables.append(outputs[-1].data_ptr())
        rows = max(counts)
        start = _scratch.reserve(rows * self.row_bytes)
        for offset in self._offsets:
            variables.append(start + rows * offset)

        packed = self._pack(*variables)
        for calls, length, then in self._segments:
            self._kernels.replay(calls, length, packed)
            if then is not None:
                count, width = counts[self._count_of(then.out)], then.out.sizes[1]
                then.function(_view(variables[self._address_ids[then.out]], count, width))
        return tuple(outputs)

    def _count_of(self, symbol: Symbol) -> int:
        return self._counted.index(symbol.sizes[0].source)

    def _encode(self, call: KernelCall) -> RecordedCall:
        variable_ids = [0] * len(call.arguments)
        for index, argument in enumerate(call.arguments):
            if isinstance(argument, Symbol):
                variable_ids[index] = self._address_ids[argument]
            elif isinstance(argument, RowCount):
                variable_ids[index] = 1 + self._counted.index(argument.source)
        return self._kernels.encode(call.kernel, words(call.arguments), variable_ids)


@dataclass(eq=False)
class _Buffer:
    width: int
    is_output: bool
    busy_until: int  # the last call that uses it so far


def _plan_buffers(
    calls: Sequence[KernelCall | Break], outputs: Sequence[Symbol]
) -> dict[Symbol, _Buffer]:
    """A buffer for each computed symbol. Those that are never alive together share one."""
    last_use = {symbol: index for index, call in enumerate(calls) for symbol in _symbols(call)}
    last_use |= dict.fromkeys(outputs, len(calls))

    # Results that overwrite one another in place, as the residual stream's do, form a chain.
    chains: list[tuple[int, list[Symbol]]] = []  # with the call that starts each
    chain_of: dict[Symbol, list[Symbol]] = {}
    for index, call in enumerate(calls):
        if isinstance(call, Break) or call.out is None or call.out in chain_of:
            continue
        reads = sum(symbol is call.reuses for symbol in _symbols(call))
        if call.reuses in chain_of and last_use[call.reuses] == index and reads == 1:
            chain_of[call.out] = chain_of[call.reuses]
        else:
            chain_of[call.out] = []
            chains.append((index, chain_of[call.out]))
        chain_of[call.out].append(call.out)

    buffers: dict[Symbol, _Buffer] = {}
    scratch: list[_Buffer] = []
    for start, chain in chains:
        width, end = chain[-1].sizes[1], last_use[chain[-1]]
        free = [buffer for buffer in scratch if buffer.busy_until < start]
        if end == len(calls):
            buffer = _Buffer(width, is_output=True, busy_until=end)
        elif free:
            buffer = min(free, key=lambda each: (each.width < width, abs(each.width - width)))
            buffer.width, buffer.busy_until = max(buffer.width, width), end
        else:
            buffer = _Buffer(width, is_output=False, busy_until=end)
            scratch.append(buffer)
        buffers |= dict.fromkeys(chain, buffer)
    return buffers


def _symbols(call: KernelCall | Break) -> list[Symbol]:
    if isinstance(call, Break):
        return [call.out]
    return [argument for argument in call.arguments if isinstance(argument, Symbol)]


def _segments(calls: Sequence[KernelCall | Break], first: int) -> Iterator[_Segment]:
    length = 0
    for call in calls:
        if isinstance(call, Break):
            yield _Segment(first, length, call)
            first, length = first + length * sizeof(RecordedCall), 0
        else:
            length += 1
    yield _Segment(first, length, None)


def _view(start: int, count: int, width: int) -> Tensor:
    floats = (c_float * (count * width)).from_address(start)
    return torch.frombuffer(floats, dtype=torch.float32).view(count, width)
