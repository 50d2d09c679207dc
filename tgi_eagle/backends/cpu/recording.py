"""Tracing: runs a pass once on symbols, and lists the kernel calls that it makes.

A symbol stands for a tensor with any number of rows. Only the backend's operations accept one, so
a pass that does anything else with its arguments fails, and cannot bake a value in. `operand`,
`new_rows` and `launch` take tensors and symbols alike, so each operation is written once.
"""

from collections.abc import Callable, Sequence
from ctypes import addressof
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, cast

import torch
from torch import Tensor

from tgi_eagle.backends.cpu.library import Kernels, check_dense


class RecordingError(TypeError):
    """A pass did something that a replay could not repeat."""


@dataclass(eq=False)
class RowCount:
    recording: "Recording"
    source: int  # the argument whose length it is


@dataclass(eq=False, repr=False)
class Symbol:
    recording: "Recording"
    sizes: tuple[Any, ...]  # a RowCount, then ints. Empty if it is not a tensor
    element: torch.dtype | None
    source: int | None  # its place among the arguments, or None if kernels compute it

    def _refuse(self, *_: object) -> NoReturn:
        raise RecordingError("a recorded pass may only give its values to the backend's operations")

    __getattr__ = __bool__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


class KernelCall(NamedTuple):
    kernel: str
    arguments: tuple[Any, ...]
    out: Symbol | None
    reuses: Symbol | None  # an operand that `out` may overwrite, if nothing reads it later


class Break(NamedTuple):
    """A Python function, such as a collective, that changes a tensor in place between kernels."""

    function: Callable[[Tensor], object]
    out: Symbol


class EagerCall(NamedTuple):
    """A Python function of the arguments. What it returns is appended to them."""

    function: Callable[..., Any]
    sources: list[int]
    returns_tuple: bool


class Recording:
    def __init__(self) -> None:
        self.eager_calls: list[EagerCall] = []
        self.calls: list[KernelCall | Break] = []
        self._examples: list[Any] = []  # the arguments of the pass that is being recorded
        self._counts: list[RowCount] = []

    def add_argument(self, example: Any) -> Symbol:
        source = len(self._examples)
        self._examples.append(example)
        if not isinstance(example, Tensor):
            return Symbol(self, (), None, source)
        self._counts.append(RowCount(self, source))
        return Symbol(self, (self._counts[-1], *example.shape[1:]), example.dtype, source)

    def add_eager_call(self, function: Callable[..., Any], symbols: Sequence[Any]) -> Any:
        if not all(isinstance(each, Symbol) and each.source is not None for each in symbols):
            raise RecordingError("an eager call takes only the arguments of the pass")
        sources = [symbol.source for symbol in symbols]
        result = function(*[self._examples[source] for source in sources])
        self.eager_calls.append(EagerCall(function, sources, isinstance(result, tuple)))
        if not isinstance(result, tuple):
            return self.add_argument(result)
        named_tuple: Any = type(result)
        return named_tuple._make(map(self.add_argument, result))

    def equate(self, first: RowCount, second: RowCount) -> None:
        """From now on both are one argument's length, and a replay checks the other's."""
        replaced = second.source
        for count in self._counts:
            if count.source == replaced:
                count.source = first.source

    def after_last_write(self, symbol: Symbol) -> int:
        """The first place in `calls` where the symbol's value is complete."""
        return max((i + 1 for i, call in enumerate(self.calls) if call.out is symbol), default=0)

    def finish(self) -> None:
        self._examples.clear()


def sizes(tensor: Any) -> Any:
    """The shape of a tensor or a symbol."""
    return tensor.sizes if type(tensor) is Symbol else tensor.shape


def operand(tensor: Any, *shape: Any, dtype: torch.dtype = torch.float32) -> Any:
    """Returns a tensor, a symbol or None, once it is known to be what a kernel takes on trust."""
    if tensor is None:
        return None
    if (type(tensor) is Symbol) != (type(shape[0]) is RowCount):
        raise RecordingError("in a recorded pass, rows come from its arguments and weights do not")
    if type(tensor) is not Symbol:
        check_dense(tensor, shape, dtype)
    elif tensor.sizes[1:] == shape[1:] and tensor.element is dtype:
        tensor.recording.equate(shape[0], tensor.sizes[0])
    else:
        raise ValueError(
            f"the kernels need {dtype} rows of {list(shape[1:])}, "
            f"not {tensor.element} rows of {list(tensor.sizes[1:])}"
        )
    return tensor


def new_rows(count: int | RowCount, width: int) -> Tensor:
    """An unfilled float32 `[count, width]`, or a symbol for one."""
    if isinstance(count, RowCount):
        return cast(Tensor, Symbol(count.recording, (count, width), torch.float32, None))
    return torch.empty(count, width, dtype=torch.float32)


def launch(
    kernels: Kernels, kernel: str, *arguments: Any, reuses: Any = None, after: Any = None
) -> Tensor:
    """Calls a kernel, or records the call if its last argument is a symbol. Returns that argument.

    In a replay, the output may overwrite the operand `reuses`. With `after`, the call is recorded
    right after the one that computes that operand.
    """
    last = arguments[-1]
    if isinstance(last, Symbol):
        calls = last.recording.calls
        place = len(calls) if after is None else last.recording.after_last_write(after)
        out = last if last.source is None else None
        calls.insert(place, KernelCall(kernel, arguments, out, reuses))
    else:
        kernels.call(kernel, words(arguments))
    out_tensor: Tensor = arguments[-1]
    return out_tensor


def words(arguments: Sequence[Any]) -> list[int | float]:
    """What a kernel is given for each argument. What a replay fills in is zero, as None is."""
    result = []
    for argument in arguments:
        kind = type(argument)
        if kind is int or kind is float:
            result.append(argument)
        elif argument is None or kind is Symbol or kind is RowCount:
            result.append(0)
        elif issubclass(kind, Tensor):
            result.append(argument.data_ptr())
        else:
            result.append(addressof(argument))
    return result
